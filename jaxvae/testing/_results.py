"""Runs both models on a trial, and lines up their outputs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints import listing
from jaxvae.testing._arrays import largest, nearest_layout
from jaxvae.testing._outputs import OutputPairs
from jaxvae.testing._precision import TorchModel, dtype_name
from jaxvae.testing._rounding import Measurement, Score
from jaxvae.testing._trials import Trial


@dataclasses.dataclass(frozen=True)
class SharedOutput:
    """An output that both models give. Its arrays are in float64 and in the Flax model's layout."""

    torch_name: str
    axes: tuple[int, ...]
    """This order of axes takes PyTorch's tensor to the Flax model's layout."""
    dtype: str
    """This is the dtype in which the Flax model gives it."""
    actual: np.ndarray
    expected: np.ndarray

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))


class TrialResults:
    """Holds the outputs of both models for one trial.

    Attributes:
        called: The copy of the Flax model that was called, with whatever the call changed in it.
        shared: The outputs that both models give, by the Flax model's names.
    """

    def __init__(self, model: nnx.Module, torch_model: TorchModel, trial: Trial) -> None:
        self._model, self._torch_model, self._trial = model, torch_model, trial
        self.called = nnx.clone(model)
        ours = trial.run_flax(self.called)  # It runs first, since it checks the input.
        with torch_model.running_in() as module:
            theirs = trial.run_torch(module)
        self._pairs = OutputPairs.of(ours, theirs)
        self.shared: dict[str, SharedOutput] = {}
        for name, torch_name in self._pairs.shared.items():
            actual, tensor = _as_float64(ours[name]), _as_float64(theirs[torch_name])
            axes = nearest_layout(tensor, actual, trial.output_layouts(tensor.ndim))
            self.shared[name] = SharedOutput(torch_name, axes, dtype_name(ours[name]), actual, tensor.transpose(axes))

    def measurement(self) -> Measurement:
        actual = {name: output.actual for name, output in self.shared.items()}
        expected = {name: output.expected for name, output in self.shared.items()}
        return Measurement(
            actual, expected, {name: largest(y) for name, y in expected.items()}, self._ours, self._theirs
        )

    def unpaired_scores(self, limit: float) -> dict[str, Score]:
        """Returns an infinite error for each output that only one of the models gives."""
        missing = (f"PyTorch's {name}" if name in self.shared else name for name in self._pairs.missing)
        return dict.fromkeys((*self._pairs.extra, *missing), Score(math.inf, limit))

    def faults(self) -> Iterator[str]:
        """Yields a sentence for outputs that are missing, for those that are extra, and for each misshapen one."""
        if self._pairs.missing:
            yield (
                f"PyTorch gives {listing(self._pairs.missing)}, which the Flax model does not. To leave it out, drop "
                "it in PyTorch, as with module.register_forward_hook(lambda _, inputs, outputs: outputs[0])."
            )
        if self._pairs.extra:
            yield f"The Flax model gives {listing(self._pairs.extra)}, which PyTorch does not."
        for name, output in self.shared.items():
            if output.actual.shape != output.expected.shape:
                torch_shape = output.expected.transpose(np.argsort(output.axes)).shape
                yield f"The shape of {name} is {output.actual.shape} in Flax, but {torch_shape} in PyTorch."

    def _ours(self, factor: float) -> dict[str, np.ndarray]:
        outputs = self._trial.scaled(factor).run_flax(nnx.clone(self._model))
        return {name: _as_float64(outputs[name]) for name in self.shared}

    def _theirs(self, dtype: str | None, factor: float) -> dict[str, np.ndarray]:
        with self._torch_model.running_in(dtype) as module:
            outputs = self._trial.scaled(factor).run_torch(module)
        return {name: _as_float64(outputs[each.torch_name]).transpose(each.axes) for name, each in self.shared.items()}


def _as_float64(value: Any) -> np.ndarray:
    return np.array(value.detach().cpu().double().numpy() if hasattr(value, "detach") else value, np.float64)
