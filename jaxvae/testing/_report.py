"""The outcome of a comparison."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxvae.checkpoints.errors import listing


@dataclasses.dataclass(frozen=True)
class Report:
    """How far a jaxvae model is from a PyTorch one. An error is the largest difference over the largest value.

    Attributes:
        outputs: The errors of "encode.mean", "encode.logvar" and "decode".
        blocks: The error after each block, by diffusers' name, in the order in which they finish.
        weights: The names of the tensors that the two models do not hold alike.
        tolerance: The largest error that passes.
    """

    outputs: Mapping[str, float]
    blocks: Mapping[str, float]
    weights: tuple[str, ...]
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether every output is within the tolerance."""
        return all(error <= self.tolerance for error in self.outputs.values())

    @property
    def first_difference(self) -> str | None:
        """None if `ok`. Else the first block over the tolerance, or the output if all the blocks agree."""
        if self.ok:
            return None
        return next(name for name, error in {**self.blocks, **self.outputs}.items() if error > self.tolerance)

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.outputs.items())
        lines = [f"The models {'agree' if self.ok else 'differ'}: {errors} (tolerance {self.tolerance:.0e})."]
        first = self.first_difference
        if first is not None and first in self.blocks:
            lines.append(f"The first block that differs is {first}, by {self.blocks[first]:.1e}.")
        elif first is not None:
            lines.append(
                "All blocks agree when run unfused on one device, so the cause lies after the last of them, or in a "
                "mesh or a fused kernel."
            )
        if self.weights:
            lines.append(f"Their weights differ: {listing(self.weights, 5)}.")
        return "\n".join(lines)


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value. Other shapes, NaN and infinity give infinity."""
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    return float(np.abs(actual - expected).max()) / max(float(np.abs(expected).max()), 1e-30)
