"""Padding and cropping."""

from collections.abc import Sequence

import jax

from jaxvae.nn._geometry import check_streams, window_refusal
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video, is_whole
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import Window, delay, map_windows, take


class Pad(Layer):
    """Pads or crops a video, at its true edges however it is split.

    Args:
        padding: Pairs (before, after) for (height, width) or (time, height, width). A negative number crops, which,
            unlike a slice, can be streamed.
        mode: "zeros", "replicate", "reflect" or "circular".

    Examples:
        >>> nn.Pad(((0, 0), (2, -1)), "circular")(jnp.arange(1, 4).reshape(1, 1, 3, 1)).ravel().tolist()
        [2, 3, 1, 2]
    """

    def __init__(self, padding: Sequence[Sequence[int]], mode: str = "zeros") -> None:
        if len(padding) not in (2, 3) or any(not isinstance(p, Sequence) or len(p) != 2 for p in padding):
            raise ValueError(f"padding={padding!r} must be two or three pairs, like ((0, 1), (0, 1)).")
        pairs = [(0, 0)] * (3 - len(padding)) + list(padding)
        self._windows = tuple(Window(padding=(max(a, 0), max(b, 0)), mode=mode) for a, b in pairs)
        self._crops = tuple((max(-a, 0), max(-b, 0)) for a, b in pairs)

    @property
    def _lag(self) -> int | None:
        return None if any(self._crops[0]) else self._windows[0].padding[1]

    def _stream_refusal(self) -> str | None:
        return window_refusal(self._windows[0]) if self._windows[0].mode == "circular" else None

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        check_streams(self, step)
        time, (front_crop, back_crop) = self._windows[0], self._crops[0]
        edge, trimming, held = state or (None, None, None)
        front, back = time.padding[0] if step.first else 0, time.padding[1] if step.last else 0
        if edge is not None and step.last and not x.shape[TIME]:
            x, back = delay(x, edge, 0)[0], back - 1
        if time.mode == "replicate" and time.padding[1] and not step.last:
            edge = delay(x, edge, 1)[1]  # The chunk that ends the clip may have no frame to copy.

        y = map_windows(lambda block: block, x, (Window(padding=(front, back), mode=time.mode), *self._windows[1:]))
        y, held = delay(crop(y, ((0, 0), *self._crops[1:])), held, back_crop)
        y, trimming = trim_front(y, front_crop, trimming)
        if is_whole(step) and x.shape[TIME] and not y.shape[TIME]:
            raise ValueError(f"Cropping {self._crops[0]} leaves nothing of {x.shape[TIME]} frames. Use a longer clip.")
        return y, (edge, trimming, held)


def crop(x: jax.Array, amounts: Sequence[tuple[int, int]]) -> jax.Array:
    """Cuts (before, after) off time, height and width, whatever the split."""
    for dimension, (before, after) in enumerate(amounts, TIME):
        size = x.shape[dimension]
        if dimension != TIME and before + after >= size:
            raise ValueError(f"Cropping {before} and {after} leaves nothing of {size} rows or columns. Use more.")
        if before or after:
            x = take(x, dimension, range(before, size - after))
    return x


def trim_front(x: jax.Array, count: int, state: State) -> tuple[jax.Array, State]:
    """Drops a clip's first `count` frames. The state has a None for each that is yet to come, which keeps it static."""
    left = count if state is None else len(state)
    return crop(x, [(left, 0)]), (None,) * (left - x.shape[TIME])


def drop_frames(x: jax.Array, count: int) -> jax.Array:
    """Returns `x[:, count:]`, without gathering a video that is split in time."""
    return take(x, TIME, range(count, x.shape[TIME])) if count else x
