"""What a rule notes about its result, so that a later rule can recognise a pattern of several operations."""

import dataclasses
from typing import Any

from jaxvae.translation._tensor import Group, Tensor, solid


@dataclasses.dataclass(frozen=True)
class Broadcast:
    """The array is `small`, expanded to the dimensions `dims`."""

    small: Tensor
    dims: tuple[Group, ...]

    @staticmethod
    def source(x: Tensor) -> Tensor:
        origin = x.array.origin
        return origin.small if isinstance(origin, Broadcast) and origin.dims == x.dims else x


@dataclasses.dataclass(frozen=True)
class Mask:
    """The array is a square matrix that marks the "past" or the "future" of each row, or holds "-inf" in its future."""

    kind: str

    @staticmethod
    def of(x: Any) -> "Mask | None":
        is_mask = isinstance(x, Tensor) and isinstance(x.array.origin, Mask)
        return x.array.origin if is_mask and list(map(solid, x.dims[-2:])) == list(map(solid, x.axes)) else None


@dataclasses.dataclass(frozen=True)
class Scores:
    """The array is `scale * left @ right.T`, with both operands as (*batch, tokens, channels), or a softmax of that.

    Its axes are (*batch, left's tokens, right's tokens).
    """

    left: Tensor
    right: Tensor
    scale: float = 1.0
    causal: tuple[int | None, int | None] | None = None
    """The axes of the queries and of the keys, if later keys are masked."""
    keys: int | None = None
    """The axis along which the softmax was taken."""

    @staticmethod
    def of(x: Any) -> "Scores | None":
        return x.array.origin if isinstance(x, Tensor) and isinstance(x.array.origin, Scores) else None


@dataclasses.dataclass(frozen=True)
class Distances:
    """The array holds the distance from each of `vectors` to each row of `codebook`."""

    vectors: Tensor
    codebook: Tensor
