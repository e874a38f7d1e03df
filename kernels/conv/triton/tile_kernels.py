"""Winograd's transforms over two axes: along a video's time or a picture's rows, and across the columns.

Both see their array as (sample, line, row, column, channel). A video's lines are its frames. A picture's lines are its
rows, and it has one `row`. Transformed, that is (product, row, sample, tile of lines, tile of columns, channel).

A program is one warp, and moves a whole tile at once as a block of (channels, columns, lines). Each thread holds all of
the tile for a few channels, so a transform only renames its registers. Blocks have eight columns or lines where six are
meant; the assembler drops the work on the other two. One load for each of them would compile ten times more slowly.
"""

import collections
import dataclasses

import numpy as np
import triton
import triton.language as tl

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.triton.blocks import WARP, Matrix, combine, silu_of_twice

_Place = collections.namedtuple("_Place", "sample row column channel length rows width channels")
"""A program's sample, row, first column and channels; and the array's sizes."""


def _factored(m: int) -> tuple[Matrix, Matrix]:
    """Returns the input and output transforms, each as a square factor that is applied first, above a second factor.

    Opposite points share their even and odd terms, so the factors need about half the operations of their product.
    """
    inputs, _, outputs = winograd.transforms(m)
    butterflies = np.eye(m + 2)
    butterflies[1:-1, 1:-1] = np.kron(np.eye(m // 2), [[1, 1], [1, -1]])
    inverse = np.linalg.inv(butterflies)
    shared = inverse @ inputs
    largest = shared[np.arange(m + 2), np.abs(shared).argmax(1)]

    def stack(first: np.ndarray, second: np.ndarray) -> Matrix:
        return tuple(map(tuple, np.vstack([first, second]).round(12).tolist()))

    return stack(shared / largest[:, None], butterflies * largest), stack(butterflies, outputs @ inverse)


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """The config of a program that holds a slice of the channels of one tile, of `m` lines and four columns."""

    m: int
    vector: int = 4
    """The channels that a thread holds."""
    warps: int = 1

    @property
    def block_channels(self) -> int:
        return self.vector * WARP * self.warps

    @property
    def along_inputs(self) -> Matrix:
        return _factored(self.m)[0]

    @property
    def along_outputs(self) -> Matrix:
        return _factored(self.m)[1]

    @property
    def across_inputs(self) -> Matrix:
        return _factored(4)[0]

    @property
    def across_outputs(self) -> Matrix:
        return _factored(4)[1]


@dataclasses.dataclass(frozen=True)
class TileInputConfig(TileConfig):
    norms: bool = False
    """Whether each position is multiplied by a factor of its own."""
    modulated: bool = False
    silu: bool = False

    @property
    def before_silu(self) -> float:
        """The factor that `silu_of_twice` needs of its input, which costs nothing as part of the gain."""
        return 0.5 if self.silu else 1.0


@triton.jit
def transform_tiles(
    x: tl.tensor, history: tl.tensor, factors: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    film_scale: tl.tensor, film_shift: tl.tensor, range_scale: tl.tensor,
    length: tl.int32, rows: tl.int32, width: tl.int32, vectors: tl.int32, film_rows: tl.int32, film_width: tl.int32,
    history_frames: tl.int32, front: tl.int32, left: tl.int32, tiles: tl.int32, across: tl.int32, stretch: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Transforms a `stretch` of tiles in each program, for one tile of columns and one slice of channels.

    The first tile starts `front` lines and `left` columns before `x`. Channels are counted in a thread's `vectors`, so
    the compiler knows of just that alignment. `factors` are the inverse root mean squares of the positions.
    """
    channels = config.vector * vectors
    slices = tl.cdiv(channels, config.block_channels)
    channel = tl.program_id(0) % slices * config.block_channels + tl.arange(0, config.block_channels)[:, None, None]
    column_tile, sample = tl.program_id(0) // slices, tl.program_id(2)
    row, first = tl.program_id(1) % rows, tl.program_id(1) // rows * stretch
    place = _Place(sample, row, 4 * column_tile - left, channel, length, rows, width, channels)
    gain = tl.load(scale + sample * channels + channel, channel < channels, other=0) * config.before_silu
    offset = tl.load(shift + sample * channels + channel, channel < channels, other=0) * config.before_silu
    shrink = tl.load(range_scale)
    video = (x, factors, gain, offset, (film_scale, film_shift, film_rows, film_width), shrink)

    start = first * config.m - front
    old_place = _Place(sample, row, place.column, channel, history_frames, rows, width, channels)
    pixels, exists = _pixels(old_place, start + history_frames, 2, 6)
    earlier = tl.load(_at(history, place, pixels), exists & (channel < channels), other=0) * shrink
    if start + 2 > 0:
        earlier += _activated(video, place, start, 2, config)
    window = unstack(_mix_columns(config.across_inputs, earlier))

    # Addresses that were hoisted would take too many registers.
    for tile in tl.range(first, tl.minimum(first + stretch, tiles), disable_licm=True):
        lines = _activated(video, place, tile * config.m + 2 - front, config.m, config)
        fresh = unstack(_mix_columns(config.across_inputs, lines))
        numbers, is_product = _products(place, tile, tiles, across, column_tile, tl.num_programs(2), config)
        tl.store(_at(out, place, numbers), _mix(config.along_inputs, window + fresh), is_product)
        window = (fresh[config.m - 2], fresh[config.m - 1])


@triton.jit
def _activated(
    video: tl.tuple, place: tl.tuple, first: tl.tensor, count: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Returns `count` lines of six columns, normed and scaled to float16's range, with zeros outside the video."""
    x, factors, gain, offset, modulation, shrink = video
    pixels, exists = _pixels(place, first, count, 6)
    inside = exists & (place.channel < place.channels)
    y = tl.load(_at(x, place, pixels), inside, other=0).to(tl.float32)
    if config.norms:
        y *= tl.load(factors + pixels[0] + pixels[1], exists, other=0)
    y = y * gain + offset
    if config.modulated:
        line = place.sample * place.length + first + tl.arange(0, count)[None, None, :]
        column = (place.column + tl.arange(0, 8)[None, :, None]) // (place.width // modulation[3])
        film_pixels = (line * modulation[2] + place.row // (place.rows // modulation[2])) * modulation[3] + column
        offsets = film_pixels * place.channels
        y *= tl.load(modulation[0] + place.channel + offsets, inside, other=0).to(tl.float32)
        y += tl.load(modulation[1] + place.channel + offsets, inside, other=0).to(tl.float32) * config.before_silu
    if config.silu:
        y = silu_of_twice(y)
    return y * (shrink if config.norms else tl.where(exists, shrink, 0))  # A norm keeps the zeros.


@triton.jit
def finish_tiles(
    products: tl.tensor, product_scale: tl.tensor, product_bias: tl.tensor, residual: tl.tensor,
    length: tl.int32, rows: tl.int32, width: tl.int32, vectors: tl.int32, tiles: tl.int32, across: tl.int32,
    count: tl.int32, adds: tl.int32, needs_moments: tl.int32, sums_squares: tl.int32,
    out: tl.tensor, sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor, position_squares: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes `count` tiles of one sample in each program, for one slice of channels.

    If asked, it adds the residual, and writes its share of the moments and of each position's sum of squares.
    """
    channels, sample = config.vector * vectors, tl.program_id(1)
    slices = tl.cdiv(channels, config.block_channels)
    part, group = tl.program_id(0) % slices, tl.program_id(0) // slices
    channel = part * config.block_channels + tl.arange(0, config.block_channels)[:, None, None]
    is_channel, zeros = channel < channels, tl.zeros(channel.shape, tl.float32)
    scale = tl.load(product_scale + channel, is_channel, other=0)
    bias = tl.load(product_bias + channel, is_channel, other=0)
    total, total_square, peak = zeros, zeros, zeros

    for step in tl.range(count, disable_licm=True):
        item = group * count + step
        row, tile, column_tile = item // (tiles * across), item // across % tiles, item % across
        place = _Place(sample, tl.minimum(row, rows - 1), 4 * column_tile, channel, length, rows, width, channels)
        numbers, is_product = _products(place, tile, tiles, across, column_tile, tl.num_programs(1), config)
        parts = tl.load(_at(products, place, numbers), is_product, other=0)
        pixels, exists = _pixels(place, tile * config.m, config.m, 4)
        inside = exists & is_channel
        skips = tl.load(_at(residual, place, pixels), inside & (adds != 0), other=0)
        # The loads precede this branch, or the assembler would spread them out and wait for memory several times.
        if row < rows:
            lines = _mix(config.along_outputs, unstack(parts.to(tl.float32)))
            y = _mix_columns(config.across_outputs, lines)
            rounded = (y * scale + bias + skips.to(tl.float32)).to(out.dtype.element_ty)
            tl.store(_at(out, place, pixels), rounded, inside)
            y = rounded.to(tl.float32)
            if sums_squares:
                slots = position_squares + ((pixels[0] + pixels[1]) * slices + part)
                tl.store(slots, tl.sum(y * y, 0, keep_dims=True), exists)
            if needs_moments:
                y = tl.where(exists, y, 0)
                total += tl.sum(tl.sum(y, 2, keep_dims=True), 1, keep_dims=True)
                total_square += tl.sum(tl.sum(y * y, 2, keep_dims=True), 1, keep_dims=True)
                peak = tl.maximum(peak, tl.max(tl.max(tl.abs(y), 2, keep_dims=True), 1, keep_dims=True))

    if needs_moments:
        slot = (sample * (tl.num_programs(0) // slices) + group) * channels + channel
        tl.store(sums + slot, total, is_channel)
        tl.store(squares + slot, total_square, is_channel)
        tl.store(peaks + slot, peak, is_channel)


@triton.jit
def _pixels(place: tl.tuple, first: tl.tensor, lines: tl.constexpr, columns: tl.constexpr) -> tl.tuple:
    """Returns the numbers of a block's positions, as terms for its lines and its columns, and which of them exist."""
    line, nth = first + tl.arange(0, lines)[None, None, :], tl.arange(0, 4 if columns == 4 else 8)[None, :, None]
    column = place.column + nth
    exists = (nth < columns) & (column >= 0) & (column < place.width) & ((line >= 0) & (line < place.length))
    return (((place.sample * place.length + line) * place.rows + place.row) * place.width, column), exists


@triton.jit
def _products(
    place: tl.tuple, tile: tl.tensor, tiles: tl.tensor, across: tl.tensor, column_tile: tl.tensor, samples: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns where a tile lies in a transformed array, and which of the block's elements belong to it."""
    line, column = tl.arange(0, 2 * config.m)[None, None, :], tl.arange(0, 8)[None, :, None]
    number = ((place.row * samples + place.sample) * tiles + tile) * across + column_tile
    in_a_product = place.rows * samples * tiles * across
    numbers = 6 * line * in_a_product + number, column * in_a_product
    return numbers, (line < config.m + 2) & (column < 6) & (place.channel < place.channels)


@triton.jit
def _at(ref: tl.tensor, place: tl.tuple, numbers: tl.tuple) -> tl.tensor:
    """Points to a block's elements. With its lines and columns kept apart, each address takes just one addition."""
    return ref + (place.channel + numbers[0] * place.channels) + numbers[1] * place.channels


@triton.jit
def _mix(transform: tl.constexpr, parts: tl.tuple) -> tl.tensor:
    """Applies a `_factored` transform, as the last axis of a block, padded to a power of two with the last result."""
    shared, mixed = (), ()
    for i in tl.static_range(len(transform[0])):
        shared += (combine(transform, i, parts),)
    for i in tl.static_range(len(shared), len(transform)):
        mixed += (combine(transform, i, shared),)
    if len(mixed) == 6:
        mixed += (mixed[5], mixed[5])
    for _ in tl.static_range(3):
        if len(mixed) > 1:
            pairs = ()
            for i in tl.static_range(len(mixed) // 2):
                pair = tl.join(mixed[i], mixed[i + len(mixed) // 2])
                pairs += (pair.reshape(pair.shape[0], pair.shape[1], 2 * pair.shape[2]),)
            mixed = pairs
    return mixed[0]


@triton.jit
def unstack(block: tl.tensor) -> tl.tuple:
    """Splits a block along its last axis, which has up to eight entries."""
    parts = (block,)
    for _ in tl.static_range(3):
        if len(parts) < block.shape[2]:
            evens, odds = (), ()
            for i in tl.static_range(len(parts)):
                even, odd = tl.split(parts[i].reshape(block.shape[0], block.shape[1], parts[i].shape[2] // 2, 2))
                evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005
            parts = evens + odds
    return parts


@triton.jit
def _mix_columns(transform: tl.constexpr, block: tl.tensor) -> tl.tensor:
    return _mix(transform, unstack(block.permute(0, 2, 1))).permute(0, 2, 1)
