"""The two products of a convolution's backward pass, as matrix products whose operands are gathered as they load.

Neither has a size, a tap or a stride compiled in, so one compilation serves every layer of a model.
"""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import frame_at


@triton.jit
def transposed_conv(
    video: tl.tensor, kernel: tl.tensor,
    frames: tl.int32, height: tl.int32, width: tl.int32, octets: tl.int32,
    out_height: tl.int32, out_width: tl.int32, out_octets: tl.int32,
    time_taps: tl.int32, row_taps: tl.int32, column_taps: tl.int32,
    time_origin: tl.int32, row_origin: tl.int32, column_origin: tl.int32, stride: tl.int32, banks: tl.int32,
    time_shift: tl.int32, row_shift: tl.int32, column_shift: tl.int32,
    out: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """`out[p] = sum(kernel[tap] @ video[(stride * p + origin - tap) / 2**shift])`, over the taps where that is whole.

    The grid is (pixels and channels, sample, frame). Time has no stride, and a shift is 0 or 1.
    """
    channels, out_channels = 8 * octets, 8 * out_octets
    slices = tl.cdiv(out_channels, form.columns)
    pixel = tl.program_id(0) // slices * form.rows + tl.arange(0, form.rows)[:, None]
    first = tl.program_id(0) % slices * form.columns
    exists = pixel < out_height * out_width
    now = tl.program_id(2) + time_origin
    row, column = pixel // out_width * stride + row_origin, pixel % out_width * stride + column_origin

    # Time taps that miss the video are skipped: they would be half of the work for a history's gradient.
    time_tap = tl.maximum(now - ((frames - 1) << time_shift), now & time_shift)
    visited = tl.maximum(((tl.minimum(now, time_taps - 1) - time_tap) >> time_shift) + 1, 0)
    row_tap, column_tap, channel = 0, 0, 0
    kernel += tl.program_id(1) % banks * time_taps * row_taps * column_taps * out_channels * channels
    out_channel = _columns(first, form)
    sums = _zeros(form)
    for _ in tl.range(visited * row_taps * column_taps * tl.cdiv(channels, form.depth), num_stages=form.stages):
        source_row, has_row = _source(row - row_tap, row_shift, height)
        source_column, has_column = _source(column - column_tap, column_shift, width)
        frame = tl.program_id(1) * frames + ((now - time_tap) >> time_shift)
        depth = channel * form.depth + tl.arange(0, form.depth)
        offsets = (source_row * width + source_column) * channels + depth[None, :]
        inside = exists & has_row & has_column & (depth[None, :] < channels)
        block = tl.load(frame_at(video, frame, height * width * channels) + offsets, inside, other=0)

        tap = (time_tap * row_taps + row_tap) * column_taps + column_tap
        weights = kernel + (tap * out_channels * channels + depth[:, None])
        added = ()
        for i in tl.static_range(len(sums)):
            wanted = (depth[:, None] < channels) & (out_channel[i] < out_channels)
            added += (tl.dot(block, tl.load(weights + out_channel[i] * channels, wanted, other=0), sums[i]),)
        sums = added

        channel, carry = _count(channel, 1, tl.cdiv(channels, form.depth))
        column_tap, carry = _count(column_tap, carry, column_taps)
        row_tap, carry = _count(row_tap, carry, row_taps)
        time_tap += carry << time_shift

    image = tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)
    start = frame_at(out, image, out_height * out_width * out_channels)
    for i in tl.static_range(len(sums)):
        tl.store(start + pixel * out_channels + out_channel[i], sums[i], exists & (out_channel[i] < out_channels))


@triton.jit
def correlate(
    video: tl.tensor, other: tl.tensor,
    batch: tl.int32, frames: tl.int32, height: tl.int32, width: tl.int32, octets: tl.int32,
    other_frames: tl.int32, other_height: tl.int32, other_width: tl.int32, other_octets: tl.int32,
    time_taps: tl.int32, row_taps: tl.int32, column_taps: tl.int32,
    time_origin: tl.int32, row_origin: tl.int32, column_origin: tl.int32,
    time_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    span: tl.int32, other_taps: tl.int32, other_origin: tl.int32, steps: tl.int32,
    out: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """`sum(outer(video[stride * p + origin + tap], other[p + other_origin + other_tap]))`, for each pair of taps.

    `p` goes over the frames and rows of `other` and `span` columns, along which alone `other` has taps. Those are
    written in reverse order. The grid is (tile of the result, bank, share), and a share is so many `steps`, each over a
    patch of 8 columns.
    """
    channels, other_channels = 8 * octets, 8 * other_octets
    lines, banks, bank = time_taps * row_taps * column_taps * channels, tl.num_programs(1), tl.program_id(1)
    slices = tl.cdiv(other_taps * other_channels, form.columns)
    line = tl.program_id(0) // slices * form.rows + tl.arange(0, form.rows)[:, None]
    places = _columns(tl.program_id(0) % slices * form.columns, form)
    tap = line // channels
    # Lines past the last get a frame that no video has.
    time_tap = tl.where(line < lines, tap // (row_taps * column_taps) + time_origin, frames)
    row_tap, column_tap = tap // column_taps % row_taps + row_origin, tap % column_taps + column_origin
    tap_offsets = ((time_tap * height + row_tap) * width + column_tap) * channels + line % channels

    patch_rows: tl.constexpr = form.depth // 8
    rows, columns = tl.arange(0, form.depth) // 8, tl.arange(0, form.depth) % 8
    down, across = tl.cdiv(other_height, patch_rows), tl.cdiv(span, 8)
    step = tl.program_id(2) * steps
    patch_column, patch_row = step % across, step // across % down
    frame, sample = step // (across * down) % other_frames, step // (across * down * other_frames)
    sums = _zeros(form)
    for _ in tl.range(tl.minimum(steps, batch * other_frames * down * across - step), num_stages=form.stages):
        row, column = patch_row * patch_rows + rows, patch_column * 8 + columns
        source_row, source_column = row[None, :] * row_stride, column[None, :] * column_stride
        inside = _within(frame * time_stride + time_tap, frames)
        inside = inside & _within(source_row + row_tap, height) & _within(source_column + column_tap, width)
        start = frame_at(video, (sample * banks + bank) * frames + frame * time_stride, height * width * channels)
        block = tl.load(start + ((source_row * width + source_column) * channels + tap_offsets), inside, other=0)

        image = (sample * banks + bank) * other_frames + frame
        start = frame_at(other, image, other_height * other_width * other_channels)
        other_column = column[:, None] + other_origin
        pixels = (row[:, None] * other_width + other_column) * other_channels
        added = ()
        for i in tl.static_range(len(sums)):
            exists = (row[:, None] < other_height) & _within(other_column + places[i] // other_channels, other_width)
            added += (tl.dot(block, tl.load(start + (pixels + places[i]), exists, other=0), sums[i]),)
        sums = added

        patch_column, carry = _count(patch_column, 1, across)
        patch_row, carry = _count(patch_row, carry, down)
        frame, carry = _count(frame, carry, other_frames)
        sample += carry

    start = frame_at(out, tl.program_id(2) * banks + bank, lines * other_taps * other_channels)
    for i in tl.static_range(len(sums)):
        other_tap = places[i] // other_channels
        out_line = ((tap + 1) * other_taps - 1 - other_tap) * channels + line % channels
        offsets = out_line * other_channels + places[i] % other_channels
        tl.store(start + offsets, sums[i], (line < lines) & (other_tap < other_taps))


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= index < size` in one comparison."""
    return index.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def _source(index: tl.tensor, shift: tl.tensor, size: tl.tensor) -> tl.tuple:
    """`index / 2**shift`, and whether that is whole and below `size`."""
    return index >> shift, _within(index >> shift, size) & (index & shift == 0)


@triton.jit
def _count(digit: tl.tensor, carry: tl.tensor, base: tl.tensor) -> tl.tuple:
    """One digit of a loop's counter, and its carry. Dividing instead would take longer than the step's products."""
    wraps = tl.cast(digit + carry == base, tl.int32)
    return digit + carry - wraps * base, wraps


@triton.jit
def _zeros(form: tl.constexpr) -> tl.tuple:
    sums = (tl.zeros((form.rows, form.wide), tl.float32),)
    if form.narrow:
        sums += (tl.zeros((form.rows, form.narrow), tl.float32),)
    return sums


@triton.jit
def _columns(first: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Of the result, for each block of sums."""
    columns = (first + tl.arange(0, form.wide)[None, :],)
    if form.narrow:
        columns += (first + form.wide + tl.arange(0, form.narrow)[None, :],)
    return columns
