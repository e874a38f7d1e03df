"""Compares the weights of two models, and says in what way one that differs was spoilt."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.checkpoints.mapping import matched, slots
from jaxvae.testing._arrays import error_of
from jaxvae.testing._why_values import scaled

_ROUNDING = 1e-6
"""What may part a weight that PyTorch folded in float32 from the same one folded here."""


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors of both models, under the Flax model's names and in PyTorch's layouts."""

    ours: Mapping[str, Any]
    theirs: Mapping[str, Any]

    @classmethod
    def of(cls, model: nnx.Module, module: Any, **rules: Any) -> "Weights":
        ours, theirs = slots(model), matched(model, module, **rules)
        return cls(ours, {name: theirs[name] for name in ours})

    @functools.cached_property
    def differing(self) -> tuple[str, ...]:
        return tuple(name for name in self.theirs if not _equal(*self._values(name, name)))

    def _values(self, ours: str, theirs: str) -> tuple[np.ndarray, np.ndarray]:
        """PyTorch's tensor is first rounded to the dtype in which ours is stored."""
        value = self.ours[ours].read()
        other = np.asarray(self.theirs[theirs]).astype(value.dtype).reshape(value.shape)
        return value.astype(np.float32), other.astype(np.float32)

    def explain(self, name: str) -> str:
        """What is wrong with a tensor that differs."""
        return f"{name} {next(self._guesses(name))}"

    def _guesses(self, name: str) -> Iterator[str]:
        ours, theirs = self._values(name, name)
        space = tuple(range(2, ours.ndim))
        arrangements = {}
        if ours.ndim >= 2:
            arrangements["is transposed: its input and output channels are swapped."] = ours.swapaxes(0, 1)
        if space:
            arrangements["is flipped along the axes of its kernel."] = np.flip(ours, space)
            arrangements["is both transposed and flipped."] = np.flip(ours, space).swapaxes(0, 1)
        if len(space) > 1:
            arrangements |= {f"is flipped along axis {axis - 2} of its kernel.": np.flip(ours, axis) for axis in space}
            arrangements["has its rows and columns swapped."] = ours.swapaxes(-1, -2)
        yield from (fault for fault, arranged in arrangements.items() if _equal(arranged, theirs))
        if _equal(np.sort(ours, None), np.sort(theirs, None)):
            yield "has the right values in another order, as after a reshape in place of a transpose."
        for other in self.theirs:
            if self.ours[other].torch_shape == ours.shape and _equal(*self._values(name, other)) and np.ptp(ours):
                yield f"holds the values that belong in {other}."
        if not np.ptp(ours) and ours.flat[0] in (0, 1):
            yield f"is all {ours.flat[0]:g}, as when it was made: it seems not to have been loaded."
        yield from (f"differs. {sentence}" for sentence in scaled(ours, theirs, 10 * _ROUNDING))
        yield f"has other values, by {error_of(ours, theirs):.1e}."


def _equal(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return error_of(ours, theirs) <= _ROUNDING or np.array_equal(ours, theirs)
