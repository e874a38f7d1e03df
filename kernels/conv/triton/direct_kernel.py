"""A convolution of pictures as an implicit matrix product, for tensor cores of compute capability 8.0 and later."""

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import frame_at


@triton.jit
def convolve_pictures(
    x: tl.tensor, filters: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    height: tl.int32, width: tl.int32, octets: tl.int32, top: tl.int32, left: tl.int32,
    out_height: tl.int32, out_width: tl.int32, out_octets: tl.int32, residual_octets: tl.int32,
    row_taps: tl.int32, column_taps: tl.int32, banked: tl.int32,
    out: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of pixels and channels, picture, phase). Channels are counted in eights, to be aligned.

    There is one phase, or else the four of a folded upsampling, whose results are interleaved. Each phase has filters
    of its own, and so has each picture if they are `banked`.
    """
    channels, out_channels = 8 * octets, 8 * out_octets
    picture, phase, factor = tl.program_id(1), tl.program_id(2), tl.where(tl.num_programs(2) > 1, 2, 1)
    slices, parts = tl.cdiv(out_channels, form.block_channels), tl.cdiv(channels, form.depth)
    pixel = tl.program_id(0) // slices * form.block_pixels + tl.arange(0, form.block_pixels)[:, None]
    out_channel = tl.program_id(0) % slices * form.block_channels + tl.arange(0, form.block_channels)[None, :]
    out_row, out_column, depth = pixel // out_width, pixel % out_width, tl.arange(0, form.depth)
    row, column = out_row + phase // 2 - top, out_column + phase % 2 - left
    x = frame_at(x, picture, height * width * channels) + (row * width + column) * channels + depth[None, :]
    filters = frame_at(filters, picture * banked + phase, row_taps * column_taps * channels * out_channels)
    filters += depth[:, None] * out_channels + out_channel

    total = tl.zeros((form.block_pixels, form.block_channels), tl.float32)
    for step in tl.range(row_taps * column_taps * ((8 * octets - 1) // form.depth + 1), num_stages=form.stages):
        tap, first = step // parts, step % parts * form.depth
        down, right = tap // column_taps, tap % column_taps
        inside = (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
        is_channel = first + depth < channels
        pixels = tl.load(x + ((down * width + right) * channels + first), inside & is_channel[None, :], other=0)
        wanted = is_channel[:, None] & (out_channel < out_channels)
        total = tl.dot(pixels, tl.load(filters + (tap * channels + first) * out_channels, wanted, other=0), total)

    out_pixel = (out_row * factor + phase // 2) * out_width * factor + out_column * factor + phase % 2
    size, offsets = out_height * out_width * factor * factor * out_channels, out_pixel * out_channels + out_channel
    total += tl.load(bias + out_channel, out_channel < out_channels, other=0)
    has_skip = (out_row < out_height) & (out_channel < 8 * residual_octets)
    total += tl.load(frame_at(residual, picture, size) + offsets, has_skip, other=0).to(tl.float32)
    if form.rectifies:
        total = tl.maximum(total, 0, tl.PropagateNan.ALL)
    tl.store(frame_at(out, picture, size) + offsets, total, (out_row < out_height) & (out_channel < out_channels))
