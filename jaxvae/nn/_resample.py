"""Weightless changes of size. They run per device, because XLA would gather a split axis to differentiate them."""

import math
from collections.abc import Sequence

import jax

from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import Window, map_windows, take


class Upsample(Layer):
    """Nearest-neighbour upsampling by whole factors for (height, width) or (time, height, width).

    >>> nn.Upsample((1, 2))(jnp.arange(2).reshape(1, 1, 2, 1)).ravel().tolist()
    [0, 0, 1, 1]
    """

    def __init__(self, factors: Sequence[int] = (2, 2)) -> None:
        if not isinstance(factors, Sequence) or len(factors) not in (2, 3) or min(factors) < 1:
            raise ValueError(f"factors={factors!r} must be two or three whole numbers, like (2, 2).")
        self.factors = (1,) * (3 - len(factors)) + tuple(factors)

    @property
    def _lag(self) -> int | None:
        return 0 if self.factors[0] == 1 else None

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        def repeat(block: jax.Array) -> jax.Array:
            for axis, factor in enumerate(self.factors, 1):
                block = block.repeat(factor, axis)
            return block

        return map_windows(repeat, x, scale=self.factors), None


def fold(x: jax.Array, factors: Sequence[int], order: str) -> jax.Array:
    """Moves each cell of (time, height, width) `factors` into the channels.

    `order` spells the new channel index from slowest to fastest: "cthw" is channel, time, row, column.
    """

    def local(block: jax.Array) -> jax.Array:
        cells = [size // factor for size, factor in zip(block.shape[1:4], factors, strict=True)]
        pairs = [n for pair in zip(cells, factors, strict=True) for n in pair]
        block = block.reshape(len(block), *pairs, block.shape[4])
        block = block.transpose([*map("bTtHhWwc".index, "bTHW" + order)])
        return block.reshape(len(block), *cells, x.shape[4] * math.prod(factors))

    return map_windows(local, x, [Window(factor, stride=factor) for factor in factors])


def unfold(x: jax.Array, factors: Sequence[int], order: str) -> jax.Array:
    """The inverse of `fold`."""
    sizes = dict(zip("thw", factors, strict=True), c=x.shape[4] // math.prod(factors))

    def local(block: jax.Array) -> jax.Array:
        shape = [size * factor for size, factor in zip(block.shape[1:4], factors, strict=True)]
        block = block.reshape(*block.shape[:4], *(sizes[letter] for letter in order))
        return block.transpose([*map(("bTHW" + order).index, "bTtHhWwc")]).reshape(len(block), *shape, sizes["c"])

    return map_windows(local, x, scale=factors)


def drop_frames(x: jax.Array, count: int) -> jax.Array:
    """`x[:, count:]`, whatever the split."""
    return take(x, TIME, range(count, x.shape[TIME])) if count else x


def first_frame_only(x: jax.Array) -> jax.Array:
    """Guards a layer that treats a clip's first frame apart, and takes it in a step of its own."""
    if x.shape[TIME] != 1:
        raise ValueError(f"This network's first step takes one frame, not {x.shape[1]}. Use vae.encode or vae.decode.")
    return x


class Fold(Layer):
    """`fold` as a layer."""

    def __init__(self, factors: Sequence[int], order: str) -> None:
        self.factors, self.order = tuple(factors), order

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return fold(x, self.factors, self.order), None


class Unfold(Fold):
    """`unfold` as a layer. Of the frames made from a clip's first, only the last is kept."""

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return drop_frames(unfold(x, self.factors, self.order), self.factors[0] - 1 if step.first else 0), None


class RepeatFrames(Layer):
    """Doubles time by repeats. The first frame stays single, unless `even_doubles_all` and the count is even."""

    def __init__(self, *, even_doubles_all: bool = False) -> None:
        self.even_doubles_all = even_doubles_all

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        frames = x.shape[TIME]
        lone = frames % 2 if self.even_doubles_all else step.first
        return take(x, TIME, [i // 2 for i in range(lone, 2 * frames)]), None


class AverageFrames(Layer):
    """Halves time by averaging pairs of frames. Of an odd count, the first stays alone."""

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        def average(block: jax.Array) -> jax.Array:
            return block.reshape(len(block), -1, 2, *block.shape[2:]).mean(2)

        pairs = Window(2, stride=2, padding=(x.shape[TIME] % 2, 0), mode="replicate")
        return map_windows(average, x, (pairs, Window(), Window())), None


class Patchify(Layer):
    """Folds patches of pixels into channels, ordered (colour, column, row), or back if `inverse`."""

    def __init__(self, size: int, *, inverse: bool = False) -> None:
        self.size, self.inverse = size, inverse

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return (unfold if self.inverse else fold)(x, (1, self.size, self.size), "ctwh"), None
