"""Compares a Flax model with a PyTorch one: their outputs first, and layer by layer where those differ."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, Unpack

import jax
import numpy as np
from flax import nnx
from jaxtyping import ArrayLike, Shaped

from jaxvae.checkpoints import Convert, Rename, TorchModule, flax_modules, is_torch_module, listing, load_state_dict
from jaxvae.families import family_of
from jaxvae.models import VAE
from jaxvae.runtime.options import Options
from jaxvae.testing._autoencoders import autoencoder_cases, torch_autoencoder
from jaxvae.testing._cases import CaseResults, ParityCase, is_float_array, module_case
from jaxvae.testing._diagnosis import epsilon_mismatch, explain
from jaxvae.testing._gradients import GradientRuns
from jaxvae.testing._layers import LayerCall, measure
from jaxvae.testing._pairs import WeightPairs, ancestors, pair_autoencoder_modules, pair_modules
from jaxvae.testing._report import Report
from jaxvae.testing._rounding import MOST_OWN_ROUNDING, Measurement, Score, judge, least_limit
from jaxvae.testing._torch_reference import HALF, TorchModel, as_reference, coarsest, dtype_name

Inputs = Shaped[ArrayLike, "batch ... channels"] | tuple[Any, ...] | None


def compare(
    vae: nnx.Module,
    torch_vae: TorchModule,
    x: Inputs = None,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    torch_x: Any = None,
    gradients: bool = False,
    tolerance: float | None = None,
    every_block: bool = False,
    **options: Unpack[Options],
) -> Report:
    """Runs a Flax model and a PyTorch one on `x`. If they differ, finds the first layer that does, and why.

    The Flax model runs as it is, and PyTorch runs as in evaluation, in true float32. Neither is changed. A `VAE` and
    PyTorch's autoencoder both encode `x` and both decode PyTorch's latents, with tiling off.

    A difference passes if it is rounding. To measure that, a copy of the PyTorch module runs in the Flax model's
    precision and in a higher one. Outputs that only one model gives, training mode, and weights or epsilons that
    differ all fail.

    Args:
        vae: Any Flax NNX module.
        torch_vae: The PyTorch module, on any device. For a `VAE` of your own networks, it has the methods `encode` and
            `decode` or the attributes `encoder` and `decoder`, or it is the pair `(encoder, decoder)`.
        x: The Flax model's input, channels-last, or a tuple of its arguments. For a `VAE` it is pixels in [-1, 1],
            by default a small random clip, or latents if there is no encoder. Comparing layers keeps all their outputs
            in host memory, so keep it small.
        rename: As for `load_state_dict`. Two layers that share their weights are taken for the same layer.
        convert: As for `load_state_dict`.
        torch_x: PyTorch's input or tuple of arguments, if moving the channels of `x` to the second axis is not it.
        gradients: Also compare the gradients of the weights and of `x`.
        tolerance: A fixed limit on the largest difference, as a share of the largest value, in place of the measured
            one. Weights and epsilons then count only through the differences that they cause.
        every_block: Compare the layers even if the outputs agree.
        **options: `mesh`, `split`, `implementation`, `remat` and `precision`, which is "highest" in float32 unless
            given. For an autoencoder also `chunk`, and a `timestep` for both decoders.
    """
    _check_arguments(vae, torch_vae, torch_x, tolerance)
    module = torch_autoencoder(vae, torch_vae) if isinstance(vae, VAE) else torch_vae
    with as_reference(module):
        torch_model = TorchModel(module)
        comparison = _Comparison(vae, torch_model, {"rename": rename, "convert": convert}, tolerance)
        if isinstance(vae, VAE):
            cases = autoencoder_cases(vae, torch_model, x, options)
        else:
            cases = [module_case(torch_model.module, x, torch_x, options)]
        for case in cases:
            comparison.run(case, gradients=gradients, every_block=every_block)
        return comparison.report()


class CompareOptions(Options, total=False):
    """The keywords of `compare`."""

    rename: Rename | None
    convert: Convert | None
    torch_x: Any
    gradients: bool
    tolerance: float | None
    every_block: bool


def assert_parity(vae: nnx.Module, torch_vae: TorchModule, x: Inputs = None, **options: Unpack[CompareOptions]) -> None:
    """Runs `compare`, and raises an `AssertionError` that names the first layer that differs, and why.

    Args:
        vae: Any Flax NNX module.
        torch_vae: The PyTorch module.
        x: The Flax model's input.
        **options: Any keywords of `compare`.
    """
    report = compare(vae, torch_vae, x, **options)
    if not report.ok:
        raise AssertionError(str(report))


def _check_arguments(model: object, module: object, torch_x: object, tolerance: object) -> None:
    is_pair = isinstance(model, VAE) and isinstance(module, tuple)
    if not isinstance(model, nnx.Module) or not (is_torch_module(module) or is_pair):
        raise ValueError(
            f"The Flax or jaxvae model comes first, as an nnx.Module, and the PyTorch module second, but got a "
            f"{type(model).__name__} and a {type(module).__name__}."
        )
    if isinstance(model, VAE) and torch_x is not None:
        raise ValueError("torch_x does not apply to a VAE, where PyTorch gets x with its channels first. Leave it out.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf):
        raise ValueError(
            f"tolerance={tolerance!r} must be a finite number, at least 0. Leave it out to have it measured."
        )


_BACKWARD_ONLY = (
    "The outputs agree, so look for a stop_gradient, a detach() or a custom derivative between that layer and the "
    "next whose gradients agree, or for a weight that is not an nnx.Param."
)

_TRAINING = (
    "The Flax model is in training mode ({}), so its calls are not those of PyTorch in evaluation. Call model.eval()."
)


class _Comparison:
    """Gathers what cases show about a pair of models. It calls only copies of the Flax model."""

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
        self.training, self.has_trained = _training_layers(self.model), False

        is_family = family_of(model) is not None
        self.weights = WeightPairs.of(self.model, torch_model.given, must_fit=is_family, **rules)
        if torch_model.given_dtype in HALF and not self.weights.mismatch and not self.weights.differing:
            # The Flax model may hold the weights as they were before PyTorch rounded them.
            load_state_dict(self.model, torch_model.given, **rules)

        theirs = dict(torch_model.module.named_modules())
        if is_family:
            self.pairs = pair_autoencoder_modules(self.model, theirs)
        else:
            self.pairs = pair_modules(self.model, theirs, self.weights)

    def run(self, case: ParityCase, *, gradients: bool, every_block: bool) -> None:
        results = CaseResults(self.model, self.torch_model, case)
        self.has_trained |= bool(self.training) and _has_trained(self.model, results.called)
        shared, measurement = results.shared, results.measurement()
        dtypes = {name: self._precision(case, output.dtype) for name, output in shared.items() if output.is_float}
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
            measurement = GradientRuns(results, self.weights).measurement()
            scores = self._judge(measurement, list(measurement.expected), dtype)
            for name, score in scores.items():  # Both of an autoencoder's cases give a gradient for every weight.
                self.gradients[name] = max(score, self.gradients.get(name, score), key=lambda each: each.severity)
        if every_block or not _all_pass(scores):
            self._compare_layers(case, self._layer_limit(scores, limit, dtype), finds_cause=not outputs_agree)

    def _precision(self, case: ParityCase, output_dtype: str) -> str:
        """Returns the dtype whose rounding is allowed in an output.

        A float32 output may have passed through half precision, but that is allowed only if PyTorch's has too.
        """
        inside: list[str] = []
        if self.torch_model.given_dtype in HALF:
            dtypes = (getattr(layer, "dtype", None) for layer in flax_modules(self.model).values())
            inside += [np.dtype(dtype).name for dtype in dtypes if dtype is not None]
            if any(dtype_name(weight) in HALF for weight in jax.tree.leaves(nnx.state(self.model, nnx.Param))):
                inside += [dtype_name(x) for x in case.inputs if is_float_array(x)]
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

    def _compare_layers(self, case: ParityCase, limit: float, *, finds_cause: bool) -> None:
        layers = measure(self.model, self.torch_model, case, self.pairs, limit)
        self.layers += layers
        self.blocks |= {layer.label: Score(layer.error, limit) for layer in layers if layer.name}
        if finds_cause and not self.causes:
            with self.torch_model.running_in():
                self.causes = list(explain(layers, self.weights, limit))

    def report(self) -> Report:
        hints = [*self.causes]
        if self.training and (self.has_trained or not _all_pass(self.outputs)):
            hints.insert(0, _TRAINING.format(listing(self.training, 3)))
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
        if mismatch := self.weights.mismatch:
            hints.append(f"The weights were not compared, and layers were paired by name alone. {mismatch}")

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
        ours, theirs = flax_modules(self.model), self.torch_model.module
        found = {
            name or type(self.model).__name__: epsilon_mismatch(name, ours[name], theirs.get_submodule(names[0]))
            for name, names in self.pairs.items()
        }
        return {name: sentence for name, sentence in found.items() if sentence}

    def _gradients_backwards(self) -> list[str]:
        """Returns the gradients' names, from the layer that finishes last to the first, and then the inputs'."""
        finished = {layer.name: i for i, layer in reversed(list(enumerate(self.layers))) if layer.name}

        def position(tensor: str) -> int:
            inside = (finished[name] for name in ancestors(tensor) if name in finished)
            return next(inside, 0) if tensor in self.weights.ours else -1

        return sorted(self.gradients, key=position, reverse=True)


def _all_pass(scores: Mapping[str, Score]) -> bool:
    return all(score.passes for score in scores.values())


def _training_layers(model: nnx.Module) -> list[str]:
    """Returns the names of the layers that `model.eval()` would switch, apart from those that drop nothing."""
    return [
        name or type(layer).__name__
        for name, layer in flax_modules(model).items()
        if any(getattr(layer, switch, None) is False for switch in ("deterministic", "use_running_average"))
        and getattr(layer, "rate", getattr(layer, "dropout_rate", None)) != 0
    ]


def _has_trained(before: nnx.Module, after: nnx.Module) -> bool:
    """Returns whether a call drew random numbers or updated batch statistics, even if its result does not show it."""
    old, new = (jax.tree.leaves(nnx.state(model, (nnx.RngCount, nnx.BatchStat))) for model in (before, after))
    return len(old) != len(new) or not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(old, new, strict=True))
