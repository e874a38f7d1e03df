"""Compares the weights of two models, and says in what way one that differs was spoilt."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints import CheckpointError, matched, slots
from jaxvae.testing._arrays import error_of
from jaxvae.testing._precision import HALF, coarsest, dtype_name
from jaxvae.testing._why_values import scaled

_ROUNDING = 1e-6
"""A weight that PyTorch folded in float32 may differ by this share from the same one folded here."""


@dataclasses.dataclass(frozen=True)
class WeightPairs:
    """Holds the tensors of both models, under the Flax model's names and in PyTorch's layouts.

    Attributes:
        rename, convert: The rules that lead from PyTorch's tensors to the Flax model's.
        mismatch: Why the tensors could not be paired, in which case `theirs` is empty.
        rounding: The share by which PyTorch's weights may have been rounded after the Flax model got its own.
    """

    ours: Mapping[str, Any]
    theirs: Mapping[str, Any]
    rename: Callable[[str], str | None] | None
    convert: Callable[[str, np.ndarray], Any] | None
    mismatch: str | None = None
    rounding: float = _ROUNDING

    @classmethod
    def of(cls, model: nnx.Module, module: Any, *, must_fit: bool, **rules: Any) -> "WeightPairs":
        ours = slots(model)
        try:
            theirs = matched(model, module, **rules)
        except CheckpointError as error:
            if must_fit:
                raise
            return cls(ours, {}, mismatch=str(error), **rules)
        dtype = coarsest(map(dtype_name, module.parameters()))
        rounding = 2 * float(jnp.finfo(dtype).eps) if dtype in HALF else _ROUNDING
        return cls(ours, {name: theirs[name] for name in ours}, rounding=rounding, **rules)

    @functools.cached_property
    def differing(self) -> tuple[str, ...]:
        return tuple(name for name in self.theirs if not _equal(*self._values(name, name), self.rounding))

    def _values(self, ours: str, theirs: str) -> tuple[np.ndarray, np.ndarray]:
        """PyTorch's tensor is first rounded to the dtype in which ours is stored."""
        value = self.ours[ours].read()
        other = np.asarray(self.theirs[theirs]).astype(value.dtype).reshape(value.shape)
        return value.astype(np.float32), other.astype(np.float32)

    def explain(self, name: str) -> str:
        """Returns a sentence on what is wrong with a tensor that differs."""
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


def _equal(ours: np.ndarray, theirs: np.ndarray, rounding: float = _ROUNDING) -> bool:
    return error_of(ours, theirs) <= rounding
