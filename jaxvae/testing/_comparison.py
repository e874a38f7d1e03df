"""Compares two models: their outputs first, and layer by layer where those differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.checkpoints import CheckpointError
from jaxvae.checkpoints.errors import listing
from jaxvae.checkpoints.mapping import modules
from jaxvae.models import VAE
from jaxvae.testing import _pairs, _why, _why_settings
from jaxvae.testing._arrays import as_output, error_of
from jaxvae.testing._gradients import gradient_errors
from jaxvae.testing._layers import Measured, measure
from jaxvae.testing._report import Report
from jaxvae.testing._torch_side import copied, first_weight, to_numpy
from jaxvae.testing._trials import Trial
from jaxvae.testing._weights import Weights

_EXACT = 1e-4
_COARSE = {"float16": 2e-2, "bfloat16": 1e-1}
"""These catch a wrong model, not a slightly less accurate one."""

_BACKWARD_ONLY = (
    "The outputs agree, so look for a stop_gradient, a detach() or a custom derivative between that layer and the "
    "next whose gradients agree."
)


class Comparison:
    """Gathers what trials show about a pair of models."""

    def __init__(self, model: nnx.Module, module: Any, rules: Mapping[str, Any], tolerance: float | None) -> None:
        self.model, self.module, self.given_tolerance = nnx.clone(model), module, tolerance
        self.outputs: dict[str, float] = {}
        self.gradients: dict[str, float] = {}
        self.layers: list[Measured] = []
        self.dtypes = {str(first_weight(module).dtype).removeprefix("torch.")}
        self.remarks = list(_training_mode(self.model))
        self.model.eval()

        self.rules: Mapping[str, Any] | None = rules
        try:
            self.weights = Weights.of(self.model, module, **rules)
        except CheckpointError as error:
            if isinstance(model, VAE):
                raise
            self.weights, self.rules = Weights({}, {}), None
            self.remarks.append(f"The weights were not compared, and layers were paired by name alone. {error}")

        theirs = dict(module.named_modules())
        if isinstance(model, VAE):
            self.pairs = _pairs.of_autoencoder(self.model, theirs)
        else:
            self.pairs = _pairs.of_any_model(self.model, theirs, self.weights)

    @property
    def tolerance(self) -> float:
        by_dtype = max(_COARSE.get(dtype, _EXACT) for dtype in self.dtypes)
        return by_dtype if self.given_tolerance is None else self.given_tolerance

    def run(self, trial: Trial, *, gradients: bool, every_block: bool) -> None:
        actual = trial.ours(nnx.clone(self.model), *trial.inputs, **trial.options)  # First, since it checks the input.
        expected = trial.theirs(*copied(trial.torch_inputs))
        self.dtypes |= {output.dtype.name for output in actual.values()}

        names = self._paired_outputs(list(actual), list(expected))
        values = {name: (their_name, np.asarray(actual[name], np.float32)) for name, their_name in names.items()}
        errors = {name: error_of(y, as_output(to_numpy(expected[theirs]), y)) for name, (theirs, y) in values.items()}
        self.outputs |= errors
        if gradients and self._within(errors):
            errors = gradient_errors(self.model, self.module, trial, values, self.rules)
            self.gradients |= {name: max(error, self.gradients.get(name, 0.0)) for name, error in errors.items()}
        if every_block or not self._within(errors):
            self.layers += measure(self.model, self.module, trial, self.pairs, self.tolerance)

    def report(self) -> Report:
        causes = []
        if not self._within(self.outputs):
            causes = list(_why.explain(self.layers, self.weights, self.tolerance))
        elif not self._within(self.gradients):
            causes = [_BACKWARD_ONLY]
        blocks = {layer.label: layer.error for layer in self.layers if layer.name}
        hints = (*causes, *self._epsilons(), *self.remarks)
        return Report(self.outputs, blocks, self.weights.differing, self.tolerance, self._gradients_backwards(), hints)

    def _within(self, errors: Mapping[str, float]) -> bool:
        return all(error <= self.tolerance for error in errors.values())

    def _paired_outputs(self, ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
        """By name if PyTorch has all our names, and otherwise in order."""
        if not ours or not theirs:
            raise ValueError(f"The {'PyTorch' if ours else 'Flax'} model gives no array, alone or in a tuple or dict.")
        pairs = {name: name for name in ours} if set(ours) <= set(theirs) else dict(zip(ours, theirs, strict=False))
        if rest := [name for name in ours if name not in pairs] + [n for n in theirs if n not in pairs.values()]:
            self.remarks.append(f"Only one of the models gives {listing(rest)}, which was not compared.")
        return pairs

    def _epsilons(self) -> list[str]:
        ours = modules(self.model)
        pairs = ((name, ours[name][1], self.module.get_submodule(theirs[0])) for name, theirs in self.pairs.items())
        found = [sentence for pair in pairs if (sentence := _why_settings.epsilon(*pair))]
        return found[:1] + [f"So have {len(found) - 1} more layers."] * (len(found) > 1)

    def _gradients_backwards(self) -> dict[str, float]:
        """From the layer that finishes last to the first, and then those of the inputs."""
        finished = {layer.name: i for i, layer in reversed(list(enumerate(self.layers))) if layer.name}

        def position(tensor: str) -> int:
            inside = (finished[name] for name in _pairs.ancestors(tensor) if name in finished)
            return next(inside, 0) if tensor in self.weights.ours else -1

        return {name: self.gradients[name] for name in sorted(self.gradients, key=position, reverse=True)}


def _training_mode(model: nnx.Module) -> Iterator[str]:
    """Flax's layers start in training mode, and it is easy to leave them there."""
    switches = ("deterministic", "use_running_average")
    training = [
        name or type(module).__name__
        for name, (_, module) in modules(model).items()
        if any(getattr(module, switch, None) is False for switch in switches)
    ]
    if training:
        yield (
            f"The Flax model is in training mode ({listing(training, 3)}), and was compared as in evaluation. Call "
            "model.eval() to get these results from it."
        )
