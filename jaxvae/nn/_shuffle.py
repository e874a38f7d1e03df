"""Pixel shuffle and its inverse, in space and in time."""

import math
import numbers
from collections.abc import Sequence

from jaxvae.nn._geometry import Ints
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video
from jaxvae.nn._resample import fold, unfold
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import delay, held_frames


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
    """Spreads channels over a cell of pixels, as `torch.nn.PixelShuffle`.

    `factors` is one number for height and width, (height, width), or (time, height, width). The input's channels are
    ordered (channel, frame, row, column).

    >>> nn.PixelShuffle((2, 2, 2))(jnp.ones((1, 3, 5, 4, 16))).shape
    (1, 6, 10, 8, 2)
    """

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        if x.shape[-1] % (cell := math.prod(self.factors)):
            raise ValueError(f"PixelShuffle needs a multiple of {cell} channels in the last axis, but got {x.shape}.")
        return unfold(x, self.factors, "cthw"), None


class PixelUnshuffle(_Shuffle):
    """The inverse of `PixelShuffle`, as `torch.nn.PixelUnshuffle`.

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
