"""Winograd's transforms over rows and columns, which turn a picture's 3x3 convolution into matrix products.

A program holds a few tiles and a slice of their channels. The grid is (tiles and channels, sample, frame), and the
transformed array is (product, sample, frame and tile, channel). These kernels take seconds to compile, so even the
number of slices is a run-time argument.
"""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import combine, frame_at, per_channel, read, silu, write_moments


@triton.jit
def transform_tiles(
    x: tl.tensor, scale: tl.tensor, shift: tl.tensor, range_scale: tl.tensor,
    height: tl.int32, width: tl.int32, top: tl.int32, left: tl.int32, tiles_down: tl.int32, tiles_across: tl.int32,
    slices: tl.int32,
    out: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    channels = slices * form.block_channels
    frame, frames, size = tl.program_id(2), tl.num_programs(2), height * width * channels
    tile, channel, wanted = _place(tiles_down * tiles_across, slices, form)
    first_row, first_column = tile // tiles_across * form.rows - top, tile % tiles_across * form.columns - left
    if form.shifts:
        gain = per_channel(scale, tl.program_id(1) * channels + channel, wanted)
        offset = per_channel(shift, tl.program_id(1) * channels + channel, wanted)
    window = ()
    for i in tl.static_range((form.rows + 2) * (form.columns + 2)):
        row, column = first_row + i // (form.columns + 2), first_column + i % (form.columns + 2)
        inside = wanted & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        y = read(x, frame, frames, size, (row * width + column) * channels + channel, inside)
        if form.shifts:
            y = tl.where(inside, y * gain + offset, 0)
        if form.silu:
            y = silu(y)
        window += (y,)
    mixed = _transform(window, form)
    shrink = tl.load(range_scale)
    for i in tl.static_range(len(mixed)):
        start = _product_at(out, i, tiles_down * tiles_across * channels)
        tl.store(start + tile * channels + channel, mixed[i] * shrink, wanted)


@triton.jit
def finish_tiles(
    products: tl.tensor, product_scale: tl.tensor, product_bias: tl.tensor, residual: tl.tensor,
    residual_frames: tl.int32, height: tl.int32, width: tl.int32, tiles_down: tl.int32, tiles_across: tl.int32,
    slices: tl.int32,
    out: tl.tensor, sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    channels = slices * form.block_channels
    frame, frames, size = tl.program_id(2), tl.num_programs(2), height * width * channels
    tile, channel, wanted = _place(tiles_down * tiles_across, slices, form)
    parts = ()
    for i in tl.static_range((form.rows + 2) * (form.columns + 2)):
        start = _product_at(products, i, tiles_down * tiles_across * channels)
        parts += (tl.load(start + tile * channels + channel, wanted, other=0).to(tl.float32),)
    places, skips = (), ()
    for i in tl.static_range(form.rows * form.columns):
        row = tile // tiles_across * form.rows + i // form.columns
        column = tile % tiles_across * form.columns + i % form.columns
        offsets, inside = (row * width + column) * channels + channel, wanted & (row < height) & (column < width)
        places += ((offsets, inside),)
        skips += (read(residual, frame, residual_frames, size, offsets, inside),)
    scale, bias = per_channel(product_scale, channel, wanted), per_channel(product_bias, channel, wanted)
    results = _transform(parts, form)
    total = tl.zeros(wanted.shape, tl.float32)
    total_square, peak = total, total
    for i in tl.static_range(len(results)):
        offsets, inside = places[i]
        rounded = (results[i] * scale + bias + skips[i]).to(out.dtype.element_ty)
        tl.store(frame_at(out, tl.program_id(1) * frames + frame, size) + offsets, rounded, inside)
        y = tl.where(inside, rounded.to(tl.float32), 0)
        total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))
    image = tl.program_id(1) * frames + frame
    place = (image * tl.num_programs(0) + tl.program_id(0)) // slices * channels + channel
    write_moments((sums, squares, peaks), (total, total_square, peak), place, channel < channels)


@triton.jit
def _place(tiles: tl.tensor, slices: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """This program's tiles and channels, and which of them exist."""
    tile = tl.program_id(0) // slices * form.block_tiles + tl.arange(0, form.block_tiles)[:, None]
    channel = tl.program_id(0) % slices * form.block_channels + tl.arange(0, form.block_channels)[None, :]
    return tile, channel, tl.broadcast_to(tile < tiles, (form.block_tiles, form.block_channels))


@triton.jit
def _product_at(ref: tl.tensor, product: tl.tensor, size: tl.tensor) -> tl.tensor:
    image = (product * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    return frame_at(ref, image, size)


@triton.jit
def _transform(square: tl.tuple, form: tl.constexpr) -> tl.tuple:
    """`row_transform @ square @ column_transform.T`, for blocks that are listed row by row."""
    result = ()
    for row in tl.static_range(form.transformed_rows):
        line = ()
        for column in tl.static_range(form.columns + 2):
            line += (combine(form.row_transform, row, square[column :: form.columns + 2]),)
        for column in tl.static_range(form.transformed_columns):
            result += (combine(form.column_transform, column, line),)
    return result
