"""The pass after a convolution: it combines or interleaves the products, adds bias and residual, and takes moments."""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import combine, frame_at, per_channel, read, write_moments


@triton.jit
def finish_convolution(
    part0: tl.tensor, part1: tl.tensor, part2: tl.tensor, part3: tl.tensor, part4: tl.tensor, part5: tl.tensor,
    product_scale: tl.tensor, product_bias: tl.tensor, residual: tl.tensor,
    residual_frames: tl.int32, frames: tl.int32, height: tl.int32, width: tl.int32, blocks: tl.int32,
    out: tl.tensor, sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (pixels, sample, tile), and a program takes so many `blocks`. The sizes are the result's."""
    channels: tl.constexpr = form.channels
    count: tl.constexpr = form.m if form.m else 1
    sample, tile, tiles = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    parts, size = (part0, part1, part2, part3, part4, part5), height * width * channels
    channel = tl.arange(0, form.block_channels)[None, :]
    total = tl.zeros((form.block_pixels, form.block_channels), tl.float32)
    total_square, peak = total, total

    for step in range(blocks):
        pixel = (tl.program_id(0) * blocks + step) * form.block_pixels + tl.arange(0, form.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < height * width) & (channel < channels)
        part_offsets, part_size = offsets, size
        if form.upsample:  # The four kernels' results lie side by side in the channels, with a row and column to spare.
            row, column, part_width = pixel // width, pixel % width, width // 2 + 1
            part_pixel = (row + 1) // 2 * part_width + (column + 1) // 2
            part_offsets = (4 * part_pixel + 2 * (row % 2) + column % 2) * channels + channel
            part_size = (height // 2 + 1) * part_width * 4 * channels
        products, skips = (), ()
        for i in tl.static_range(form.parts):
            products += (read(parts[i], tile, tiles, part_size, part_offsets, inside),)
        for i in tl.static_range(count):
            skips += (read(residual, tile * count + i, residual_frames, size, offsets, inside),)
        scale, bias = per_channel(product_scale, channel, inside), per_channel(product_bias, channel, inside)
        for i in tl.static_range(count):
            frame = tile * count + i
            y = combine(form.output_transform, i, products) * scale + bias + skips[i]
            rounded, exists = y.to(out.dtype.element_ty), inside & (frame < frames)
            tl.store(frame_at(out, sample * frames + frame, size) + offsets, rounded, exists)
            if form.measures:
                y = tl.where(exists, rounded.to(tl.float32), 0)
                total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))

    if form.measures:
        program = (sample * tiles + tile) * tl.num_programs(0) + tl.program_id(0)
        place = program * channels + channel
        write_moments((sums, squares, peaks), (total, total_square, peak), place, channel < channels)


@triton.jit
def take_moments(
    x: tl.tensor, pixels: tl.int32, octets: tl.int32, steps: tl.int32,
    sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """For a result that another kernel has finished. The grid is (slice of channels, sample, group of pixels).

    The programs sweep it from its end, which is still in the L2 cache, and so leave its start there for the next pass.
    """
    channels, sample, group = 8 * octets, tl.program_id(1), tl.program_id(2)
    channel = tl.program_id(0) * form.block_channels + tl.arange(0, form.block_channels)[None, :]
    pixel = tl.arange(0, form.block_pixels)[:, None]
    x = frame_at(x, sample, tl.cast(pixels, tl.int64) * channels) + (pixel * channels + channel)
    total = tl.zeros((form.block_pixels, form.block_channels), tl.float32)
    total_square, peak = total, total

    for step in range(steps):
        blocks = ()  # type: tl.tuple
        for i in tl.static_range(form.loads):
            first = (((steps - 1 - step) * tl.num_programs(2) + group) * form.loads + i) * form.block_pixels
            blocks += (tl.load(frame_at(x, first, channels), (first + pixel < pixels) & (channel < channels), other=0),)
        for i in tl.static_range(form.loads):
            y = blocks[i].to(tl.float32)
            total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))

    place = (sample * tl.num_programs(2) + group) * channels + channel
    write_moments((sums, squares, peaks), (total, total_square, peak), place, channel < channels)
