"""Computes where tiles lie and how much each counts at every position, in plain NumPy. `tiling.py` runs them."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxvae.runtime.frames import Span
from jaxvae.runtime.options import Direction, is_count

Spans = Sequence[Span]
Triple = tuple[int, ...]
"""A number for each of time, height and width."""
WeightMaps = dict[tuple[int, int], np.ndarray]
"""For each row and column of tiles, how much each position of that tile counts."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Overlapping tiles that go through a model one by one and are blended, as diffusers' `enable_tiling` does it.

    The result is not the untiled one. All sizes are in pixels and frames, in both directions, and must be multiples of
    the model's ratios. A stride is by default three quarters of its size.

    Attributes:
        size: A tile's height and width, or one number for both. None leaves the picture whole.
        stride: The distance from one tile to the next. What is left of `size` is blended.
        frames: A tile's length, not counting the one frame more that it starts with. None leaves time whole.
        frame_stride: The distance from one tile to the next in time.
    """

    size: int | tuple[int, int] | None = None
    stride: int | tuple[int, int] | None = None
    frames: int | None = None
    frame_stride: int | None = None

    blends_blended: ClassVar[bool] = True
    """Whether a tile is blended with its neighbours as they are after their own blending, or as they were before."""
    spares_one_tile: ClassVar[bool] = True
    """Whether a picture that fits in one tile is left whole, although a second tile would start inside it."""

    def __post_init__(self) -> None:
        for name in ("size", "stride"):
            value = getattr(self, name)
            pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
            if value is not None and (len(pair) != 2 or not all(map(is_count, pair))):
                raise ValueError(f"Tiles got {name}={value!r}, but takes a number of pixels or a pair (height, width).")
            object.__setattr__(self, name, None if value is None else tuple(map(int, pair)))
        for name in ("frames", "frame_stride"):
            if (value := getattr(self, name)) is not None and not is_count(value):
                raise ValueError(f"Tiles got {name}={value!r}, but takes a whole number of frames, at least 1.")
        if self.size is None and self.frames is None:
            raise ValueError("Tiles needs a size, or frames, or both. For a model's own sizes, pass tiles=True.")
        for size, stride in self.axes:
            if stride is not None and (size is None or stride > size):
                raise ValueError(f"{self} has a stride of {stride} for tiles of {size}. It may be at most their size.")

    @property
    def axes(self) -> list[tuple[Any, Any]]:
        """The size and the stride along time, height and width."""
        sizes, strides = (pair if isinstance(pair, tuple) else (None, None) for pair in (self.size, self.stride))
        return [(self.frames, self.frame_stride), *zip(sizes, strides, strict=True)]

    def spans(self, length: int, size: int, stride: int) -> list[Span]:
        """Returns the tiles along height or width, in latents. What passes the picture's edge is cut off later."""
        return [(start, start + size) for start in range(0, length, stride)]

    def maps(self, rows: Spans, columns: Spans, overlaps: tuple[int, int]) -> WeightMaps:
        """Returns each tile's weights, from the spans in the output and the `overlaps` of tiles that no edge cuts."""
        return _weights(rows, columns, self.blends_blended)


class TileGroup(NamedTuple):
    """The tiles of one shape. A tile's result counts as its row of `ramps` times its row of `maps`."""

    size: tuple[int, ...]
    """The frames, height and width of a tile in the input."""
    tiles: np.ndarray
    """(tiles, 8): where each starts in the input, where in the output, and its rows of `ramps` and `maps`."""
    ramps: np.ndarray
    """(rows, frames), of which the last is zeros."""
    maps: np.ndarray
    """(rows, height, width)"""

    def rounds(self, count: int) -> np.ndarray:
        """Returns the tiles as (rounds, count, 8). The last round is padded with tiles that count for nothing."""
        tiles = np.pad(self.tiles, ((0, -len(self.tiles) % count), (0, 0)), mode="edge")
        tiles[len(self.tiles) :, 6] = len(self.ramps) - 1
        return tiles.reshape(-1, count, 8)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The tiles of one input: along time, height and width, their spans in the input and in the output."""

    inputs: tuple[tuple[Span, ...], ...]
    outputs: tuple[tuple[Span, ...], ...]
    tiles: Tiles
    overlaps: tuple[int, int] = (0, 0)
    """The overlaps along height and width in the output, of tiles that no edge cuts."""
    lead_in: int = 1
    """The frames at the start of a later tile in time that only give the others a past."""
    carried: int = 0
    """The first frames of the output, for which a stream's last call has left values that fade out."""

    @classmethod
    def of(
        cls,
        tiles: Tiles,
        direction: Direction,
        ratios: Triple,
        given: Triple,
        result: Triple,
        *,
        clips: tuple[list[Span], list[Span]] | None = None,
        carried: int = 0,
    ) -> "Grid | None":
        """Returns None if the input is no larger than one tile, unless the model has `clips` as its tiles in time.

        Args:
            given, result: The sizes of the input and of the output.
            clips: Their spans in latent frames, and in frames.
        """
        (frames, frame_stride), *space = (_in_latents(*axis, r) for axis, r in zip(tiles.axes, ratios, strict=True))
        pixels, latents = (given, result) if direction == "encode" else (result, given)
        in_time = frames is not None and latents[0] > frames
        limits = [size if tiles.spares_one_tile else stride for size, stride in space]
        in_space = any(limit is not None and length > limit for length, limit in zip(latents[1:], limits, strict=True))

        small, large = [[(0, length)] for length in latents], [[(0, length)] for length in pixels]
        if in_time:
            small[0] = [(start, start + frames + 1) for start in range(0, latents[0] - 1, frame_stride)]
            large[0] = [(start * ratios[0], (stop - 1) * ratios[0] + 1) for start, stop in small[0]]
        elif clips:
            small[0], large[0] = clips
        if not (in_time or in_space or clips):
            return None
        for axis in (1, 2) if in_space else ():
            small[axis] = tiles.spans(latents[axis], *space[axis - 1])
            large[axis] = [(start * ratios[axis], stop * ratios[axis]) for start, stop in small[axis]]
        sides = _clipped(large, pixels), _clipped(small, latents)
        scale = 1 if direction == "encode" else ratios[1]
        down, across = (scale * (size - stride) if in_space else 0 for size, stride in space)
        return cls(*(sides if direction == "encode" else sides[::-1]), tiles, (down, across), int(in_time), carried)

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(spans[-1][1] if spans else self.carried for spans in self.outputs)

    @property
    def fade_out(self) -> tuple[float, ...]:
        """How much each of the carried frames counts."""
        return tuple(self._ramps()[0].tolist()) if self.carried else ()

    def _ramps(self) -> list[np.ndarray]:
        """Returns the weights along time of the carried frames, if there are any, and then of each tile."""
        spans = [(0, self.carried)] * bool(self.carried)
        spans += [(start + self.lead_in * (start > 0), stop) for start, stop in self.outputs[0]]
        ramps = [weight[:, 0] for weight in _weights(spans, [(0, 1)], self.tiles.blends_blended).values()]
        return [np.pad(ramp, (self.lead_in * (i > 0), 0)) for i, ramp in enumerate(ramps)]

    def groups(self) -> list[TileGroup]:
        (_, rows, columns), ramps = self.outputs, self._ramps()[bool(self.carried) :]
        is_cut = len(rows) * len(columns) > 1
        maps = self.tiles.maps(rows, columns, self.overlaps) if is_cut else {(0, 0): np.ones((1, 1), np.float32)}

        members = defaultdict(list)
        for index in itertools.product(*(range(len(spans)) for spans in self.inputs)):
            spans = [along[i] for along, i in zip(self.inputs, index, strict=True)]
            members[tuple(stop - start for start, stop in spans)].append(index)
        return [self._group(size, indices, ramps, maps) for size, indices in members.items()]

    def _group(self, size: tuple[int, ...], indices: list[Any], ramps: list[np.ndarray], maps: WeightMaps) -> TileGroup:
        times, places = sorted({index[0] for index in indices}), sorted({index[1:] for index in indices})
        tiles = [
            [along[i][0] for side in (self.inputs, self.outputs) for along, i in zip(side, index, strict=True)]
            + [times.index(index[0]), places.index(index[1:])]
            for index in indices
        ]
        rows = [ramps[time] for time in times]
        return TileGroup(
            size, np.array(tiles, np.int32), np.stack([*rows, 0 * rows[0]]), np.stack([maps[at] for at in places])
        )


def _weights(rows: Spans, columns: Spans, blends_blended: bool) -> WeightMaps:
    """Returns how much each position of each tile adds to the result.

    diffusers takes the tiles row by row. It fades each in over the one above, then over the one to its left, and keeps
    what comes before the next tile. That is linear, so running it backwards from what is kept gives the weights. They
    are no product of two ramps: in a corner, the neighbours have been blended already.
    """
    indices = list(itertools.product(range(len(rows)), range(len(columns))))
    kept = {(i, j): np.outer(_kept(rows, i), _kept(columns, j)) for i, j in indices}
    weights = {index: np.zeros_like(kept[index]) for index in indices}
    neighbours = kept if blends_blended else weights
    for i, j in reversed(indices):
        if j:
            _unblend(kept[i, j].T, neighbours[i, j - 1].T, columns[j - 1][1] - columns[j][0])
        if i:
            _unblend(kept[i, j], neighbours[i - 1, j], rows[i - 1][1] - rows[i][0])
        weights[i, j] += kept[i, j]
    return weights


def _kept(spans: Spans, i: int) -> np.ndarray:
    start, stop = spans[i]
    return (np.arange(start, stop) < (spans[i + 1][0] if i + 1 < len(spans) else stop)).astype(np.float32)


def _unblend(tile: np.ndarray, before: np.ndarray, overlap: int) -> None:
    """Hands the tile `before` its share of the first rows of `tile`."""
    if overlap:
        fade_in = (np.arange(overlap, dtype=np.float32) / overlap)[:, None]
        before[-overlap:] += tile[:overlap] * (1 - fade_in)
        tile[:overlap] *= fade_in


def _in_latents(size: int | None, stride: int | None, ratio: int) -> tuple[Any, Any]:
    if size is None:
        return None, None
    if size % ratio or (stride or 0) % ratio:
        raise ValueError(
            f"These tiles do not fit this model: {size if size % ratio else stride} is not a multiple of {ratio}, its "
            "ratio along that axis. Pass Tiles with sizes and strides that are."
        )
    return size // ratio, stride // ratio if stride else max(3 * size // ratio // 4, 1)


def _clipped(spans: list[list[Span]], lengths: tuple[int, ...]) -> tuple[tuple[Span, ...], ...]:
    return tuple(
        tuple((start, min(stop, length)) for start, stop in along) for along, length in zip(spans, lengths, strict=True)
    )
