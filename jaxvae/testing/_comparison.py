"""Compares two models: their outputs first, and layer by layer where those differ."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import load_state_dict, modules
from jaxvae.families import family_of
from jaxvae.testing import _pairs, _training_mode, _why, _why_settings
from jaxvae.testing._gradients import GradientRuns
from jaxvae.testing._layers import LayerCall, measure
from jaxvae.testing._precision import HALF, TorchModel, coarsest, dtype_name
from jaxvae.testing._report import Report
from jaxvae.testing._results import TrialResults
from jaxvae.testing._rounding import MOST_OWN_ROUNDING, Measurement, Score, judge, least_limit
from jaxvae.testing._trials import Trial, is_float_array
from jaxvae.testing._weights import WeightPairs

_BACKWARD_ONLY = (
    "The outputs agree, so look for a stop_gradient, a detach() or a custom derivative between that layer and the "
    "next whose gradients agree, or for a weight that is not an nnx.Param."
)


class Comparison:
    """Gathers what trials show about a pair of models. It calls only copies of the Flax model."""

    def __init__(
        self, model: nnx.Module, torch_model: TorchModel, rules: Mapping[str, Any], tolerance: float | None
    ) -> None:
        self.model, self.torch_model, self.tolerance = nnx.clone(model), torch_model, tolerance
        self.outputs: dict[str, Score] = {}
        self.gradients: dict[str, Score] = {}
        self.blocks: dict[str, Score] = {}
        self.layers: list[LayerCall] = []
        self.causes: list[str] = []
        self.remarks: list[str] = []
        self.training, self.has_trained = _training_mode.training_layers(self.model), False

        is_family = family_of(model) is not None
        self.weights = WeightPairs.of(self.model, torch_model.given, must_fit=is_family, **rules)
        if torch_model.given_dtype in HALF and not self.weights.mismatch and not self.weights.differing:
            # The Flax model may hold the weights as they were before PyTorch rounded them.
            load_state_dict(self.model, torch_model.given, **rules)

        theirs = dict(torch_model.module.named_modules())
        if is_family:
            self.pairs = _pairs.of_autoencoder(self.model, theirs)
        else:
            self.pairs = _pairs.of_any_model(self.model, theirs, self.weights)

    def run(self, trial: Trial, *, gradients: bool, every_block: bool) -> None:
        results = TrialResults(self.model, self.torch_model, trial)
        self.has_trained |= bool(self.training) and _training_mode.has_trained(self.model, results.called)
        shared, measurement = results.shared, results.measurement()
        dtypes = {name: self._precision(trial, output.dtype) for name, output in shared.items() if output.is_float}
        scores = measurement.scores(shared, self.tolerance or 0.0)  # Integers and booleans are not rounded.
        for dtype in dict.fromkeys(dtypes.values()):
            scores |= self._judge(measurement, [name for name in dtypes if dtypes[name] == dtype], dtype)
        dtype = coarsest(dtypes.values())
        limit = max(score.limit for score in scores.values())
        unpaired = results.unpaired_scores(limit)
        self.outputs |= scores | unpaired
        self.remarks += results.faults()

        outputs_agree = _all_pass(scores)
        if gradients and outputs_agree and not unpaired and not self.has_trained:
            measurement = GradientRuns(self.model, self.torch_model, trial, shared, self.weights).measurement()
            scores = self._judge(measurement, list(measurement.expected), dtype)
            for name, score in scores.items():  # Both of an autoencoder's trials give a gradient for every weight.
                self.gradients[name] = max(score, self.gradients.get(name, score), key=lambda each: each.severity)
        if every_block or not _all_pass(scores):
            self._compare_layers(trial, self._layer_limit(scores, limit, dtype), explain=not outputs_agree)

    def _precision(self, trial: Trial, output_dtype: str) -> str:
        """Returns the dtype whose rounding is allowed in an output.

        A float32 output may have passed through half precision, but that is allowed only if PyTorch's has too.
        """
        inside: list[str] = []
        if self.torch_model.given_dtype in HALF:
            dtypes = (getattr(layer, "dtype", None) for _, layer in modules(self.model).values())
            inside += [np.dtype(dtype).name for dtype in dtypes if dtype is not None]
            if any(dtype_name(weight) in HALF for weight in jax.tree.leaves(nnx.state(self.model, nnx.Param))):
                inside += [dtype_name(x) for x in trial.inputs if is_float_array(x)]
        return coarsest(("float32", output_dtype, *inside))

    def _judge(self, measurement: Measurement, names: Collection[str], dtype: str) -> dict[str, Score]:
        if self.tolerance is not None:
            return measurement.scores(names, self.tolerance)
        scores, remarks = judge(measurement, names, dtype)
        self.remarks += remarks
        return scores

    def _layer_limit(self, scores: Mapping[str, Score], output_limit: float, dtype: str) -> float:
        """Returns the error over which a layer counts as differing.

        A layer may round more than the outputs do, so this is the highest limit that still shows their error.
        """
        if self.tolerance is not None:
            return self.tolerance
        worst = max((score.error for score in scores.values() if not score.passes), default=np.inf)
        return max(output_limit, least_limit(dtype), min(MOST_OWN_ROUNDING, worst / 10))

    def _compare_layers(self, trial: Trial, limit: float, *, explain: bool) -> None:
        layers = measure(self.model, self.torch_model, trial, self.pairs, limit)
        self.layers += layers
        self.blocks |= {layer.label: Score(layer.error, limit) for layer in layers if layer.name}
        if explain and not self.causes:
            with self.torch_model.running_in():
                self.causes = list(_why.explain(layers, self.weights, limit))

    def report(self) -> Report:
        hints = [*self.causes]
        if self.training and (self.has_trained or not _all_pass(self.outputs)):
            hints.insert(0, _training_mode.advice(self.training))
        if _all_pass(self.outputs) and not _all_pass(self.gradients):
            hints.append(_BACKWARD_ONLY)
        epsilons = self._epsilons()
        hints += [*epsilons.values()][:1] + [f"So have {len(epsilons) - 1} more layers."] * (len(epsilons) > 1)
        mismatches = self.training if self.has_trained else []
        if self.tolerance is None:
            mismatches = [*mismatches, *self.weights.differing, *epsilons]
        if self.weights.differing and _all_pass(self.outputs):
            hints.append(self.weights.explain(self.weights.differing[0]))
        hints += dict.fromkeys(self.remarks)
        if self.weights.mismatch:
            hints.append(
                f"The weights were not compared, and layers were paired by name alone. {self.weights.mismatch}"
            )

        return Report(
            outputs={name: score.error for name, score in self.outputs.items()},
            blocks={name: score.error for name, score in self.blocks.items()},
            weights=self.weights.differing,
            tolerance=max(score.limit for score in self.outputs.values()),
            gradients={name: self.gradients[name].error for name in self._gradients_backwards()},
            hints=tuple(hints),
            limits={name: score.limit for name, score in (self.blocks | self.gradients | self.outputs).items()},
            mismatches=tuple(mismatches),
        )

    def _epsilons(self) -> dict[str, str]:
        """Returns a sentence for each layer whose epsilon is not PyTorch's, by the layer's name."""
        ours, theirs = modules(self.model), self.torch_model.module
        found = {
            name or type(self.model).__name__: _why_settings.epsilon(
                name, ours[name][1], theirs.get_submodule(names[0])
            )
            for name, names in self.pairs.items()
        }
        return {name: sentence for name, sentence in found.items() if sentence}

    def _gradients_backwards(self) -> list[str]:
        """Returns the gradients' names, from the layer that finishes last to the first, and then the inputs'."""
        finished = {layer.name: i for i, layer in reversed(list(enumerate(self.layers))) if layer.name}

        def position(tensor: str) -> int:
            inside = (finished[name] for name in _pairs.ancestors(tensor) if name in finished)
            return next(inside, 0) if tensor in self.weights.ours else -1

        return sorted(self.gradients, key=position, reverse=True)


def _all_pass(scores: Mapping[str, Score]) -> bool:
    return all(score.passes for score in scores.values())
