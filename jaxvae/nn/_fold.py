"""Weightless layers that fold pixels into channels and back, or change the number of channels for a shortcut."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from einops.array_api import rearrange

from jaxvae.nn._geometry import Ints
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video
from jaxvae.nn._pad import drop_frames
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import Window, delay, held_frames, map_windows

_CELLS = "b (T t) (H h) (W w) c"


def fold(x: jax.Array, factors: Sequence[int], order: str) -> jax.Array:
    """Moves each cell of (time, height, width) `factors` into the channels.

    `order` spells the new channel index from slowest to fastest: "cthw" is channel, time, row, column.
    """
    pattern, sizes = f"{_CELLS} -> b T H W ({' '.join(order)})", dict(zip("thw", factors, strict=True))
    return map_windows(lambda block: rearrange(block, pattern, **sizes), x, [Window(n, stride=n) for n in factors])


def unfold(x: jax.Array, factors: Sequence[int], order: str) -> jax.Array:
    """Moves channels out into cells of pixels, which undoes `fold`."""
    pattern, sizes = f"b T H W ({' '.join(order)}) -> {_CELLS}", dict(zip("thw", factors, strict=True))
    return map_windows(lambda block: rearrange(block, pattern, **sizes), x, scale=factors)


def first_frame_only(x: jax.Array) -> jax.Array:
    """Returns `x` if it has one frame, for a layer that takes a clip's first frame in a step of its own."""
    if x.shape[TIME] != 1:
        raise ValueError(f"This network's first step takes one frame, not {x.shape[1]}. Use vae.encode or vae.decode.")
    return x


class Fold(Layer):
    """A layer that applies `fold`."""

    def __init__(self, factors: Sequence[int], order: str) -> None:
        self.factors, self.order = tuple(factors), order

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return fold(x, self.factors, self.order), None


class Unfold(Fold):
    """A layer that applies `unfold`. Of the frames made from a clip's first, only the last is kept."""

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return drop_frames(unfold(x, self.factors, self.order), self.factors[0] - 1 if step.first else 0), None


class Patchify(Layer):
    """Folds patches of pixels into channels, ordered (colour, column, row), or back if `inverse`."""

    def __init__(self, size: int, *, inverse: bool = False) -> None:
        self.size, self.inverse = size, inverse

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return (unfold if self.inverse else fold)(x, (1, self.size, self.size), "ctwh"), None


class _Shuffle(Layer):
    def __init__(self, factors: Ints) -> None:
        given = factors if isinstance(factors, Sequence) else (factors, factors)
        if len(given) not in (2, 3) or not all(isinstance(f, numbers.Integral) and f >= 1 for f in given):
            raise ValueError(f"factors={factors!r} must be one, two or three whole numbers, like 2 or (2, 2, 2).")
        self.factors = (1,) * (3 - len(given)) + tuple(given)

    @property
    def _lag(self) -> int | None:
        return 0 if self.factors[0] == 1 else None


class PixelShuffle(_Shuffle):
    """Spreads channels, ordered (channel, frame, row, column), over a cell of pixels, like `torch.nn.PixelShuffle`.

    Args:
        factors: One number for height and width, (height, width), or (time, height, width).

    Examples:
        >>> nn.PixelShuffle((2, 2, 2))(jnp.ones((1, 3, 5, 4, 16))).shape
        (1, 6, 10, 8, 2)
    """

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        if x.shape[-1] % (cell := math.prod(self.factors)):
            raise ValueError(f"PixelShuffle needs a multiple of {cell} channels in the last axis, but got {x.shape}.")
        return unfold(x, self.factors, "cthw"), None


class PixelUnshuffle(_Shuffle):
    """Moves each cell of pixels into the channels, like `torch.nn.PixelUnshuffle`, which undoes `PixelShuffle`.

    Args:
        factors: One number for height and width, (height, width), or (time, height, width).

    Examples:
        >>> nn.PixelUnshuffle(2)(jnp.arange(4).reshape(1, 2, 2, 1)).tolist()
        [[[[0, 1, 2, 3]]]]
    """

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        x, state = delay(x, state, 0 if step.last else (held_frames(state) + x.shape[TIME]) % self.factors[0])
        if any(size % factor for size, factor in zip(x.shape[1:4], self.factors, strict=True)):
            raise ValueError(
                f"PixelUnshuffle needs time, height and width to be multiples of {self.factors}, but got "
                f"{x.shape[1:4]}. Pad or crop the input."
            )
        return fold(x, self.factors, "cthw"), state


class _ToWidth(Layer):
    def __init__(self, out_features: int) -> None:
        self.out_features = out_features

    def _ratio(self, wide: int, narrow: int) -> int:
        if wide % narrow:
            raise ValueError(
                f"A weightless shortcut cannot join widths of {narrow} and {wide}: the first must divide the second. "
                "Check the widths in the model's config."
            )
        return wide // narrow


class AverageChannels(_ToWidth):
    """Averages neighbouring channels: `a b c d` becomes `(a+b)/2 (c+d)/2`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return x.reshape(*x.shape[:4], self.out_features, self._ratio(x.shape[4], self.out_features)).mean(5), None


class RepeatChannels(_ToWidth):
    """Repeats each channel: `a b` becomes `a a b b`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return x.repeat(self._ratio(self.out_features, x.shape[4]), 4), None


class TileChannels(_ToWidth):
    """Repeats all the channels, up to `out_features`: `a b` becomes `a b a b`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return jnp.tile(x, (1, 1, 1, 1, math.ceil(self.out_features / x.shape[4])))[..., : self.out_features], None
