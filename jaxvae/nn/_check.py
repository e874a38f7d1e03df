"""A layer that refuses the sizes for which a model is not known to be right."""

import sys
from collections.abc import Sequence

import jax

from jaxvae.nn._geometry import check_streams
from jaxvae.nn._layer import Layer, State, Step, is_whole
from jaxvae.parallel.mesh import TIME

Sizes = int | range | Sequence[int | range]


def at_least(start: int, step: int = 1) -> range:
    """Returns `start`, `start + step` and so on without end, for `CheckSize`.

    Examples:
        >>> 81 in nn.at_least(1, step=4)
        True
    """
    return range(start, sys.maxsize, step)


class CheckSize(Layer):
    """Returns its input if every axis has one of the given sizes. A stream's length is checked when it ends.

    Args:
        advice: What the error tells the caller to do.
        streams: False refuses a clip in chunks.
        **axes: For each axis in order, under any name: a size, a range of sizes, or a list of those.

    Examples:
        >>> check = nn.CheckSize(batch=nn.at_least(1), height=nn.at_least(8, step=8), width=[4, 6], channels=3)
        >>> check(jnp.ones((2, 16, 6, 3))).shape
        (2, 16, 6, 3)
    """

    def __init__(self, advice: str = "Pad or crop the input.", *, streams: bool = True, **axes: Sizes) -> None:
        self.advice, self.streams = advice, streams
        self.axes = tuple((name, _ranges(sizes)) for name, sizes in axes.items())

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        self._check_rank(x)
        check_streams(self, step)
        sizes: list[int | None] = list(x.shape)
        if not is_whole(step):
            # The state counts frames by its length, which is static. Counts that fare alike share one state.
            frames, endless = len(state or ()) + x.shape[TIME], self.axes[TIME][1][-1]
            frames = min(frames, endless.start + (frames - endless.start) % endless.step)
            sizes[TIME], state = frames if step.last else None, (None,) * frames
        for (name, ranges), size in zip(self.axes, sizes, strict=True):
            if size is not None and not any(size in each for each in ranges):
                got = f"the shape {x.shape}" if is_whole(step) else f"a stream that does not, in a chunk of {x.shape}"
                allowed = " or ".join(map(_in_words, ranges))
                raise ValueError(f"This model's input must have {name} = {allowed}, but got {got}. {self.advice}")
        return x, state

    @property
    def _takes_anything(self) -> bool:
        return True

    def _check_rank(self, x: jax.Array) -> None:
        if x.ndim != len(self.axes):
            raise ValueError(f"This model takes ({', '.join(name for name, _ in self.axes)}), but got {x.shape}.")

    def _stream_refusal(self) -> str | None:
        if len(self.axes) <= TIME or self.axes[TIME][1][-1].stop != sys.maxsize or not self.streams:
            return "the model takes clips of limited length only. Give it the whole clip"
        return None


def _ranges(sizes: Sizes) -> tuple[range, ...]:
    several = [sizes] if isinstance(sizes, int | range) else sizes
    return tuple(sorted((range(x, x + 1) if isinstance(x, int) else x for x in several), key=lambda x: x.stop))


def _in_words(sizes: range) -> str:
    if len(sizes) <= 3:
        return " or ".join(map(str, sizes))
    return f"{sizes[0]}, {sizes[1]}, {sizes[2]}, ..." + ("" if sizes.stop == sys.maxsize else f", {sizes[-1]}")
