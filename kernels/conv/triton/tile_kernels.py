"""Winograd's transforms over two axes: along a video's time or a picture's rows, and across the columns.

Both see their array as (sample, line, row, column, channel). A video's lines are its frames. A picture's lines are its
rows, and it has one `row`. Transformed, that is (product, row, sample, tile of lines, tile of columns, channel).

Only a tile's six columns are unrolled, and a loop takes the lines with their coefficients from a table. Triton's time
to compile grows with the cube of what is unrolled, and so one compilation serves every size and both heights of tile.
"""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import collections

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import combine, frame_at, silu

_Place = collections.namedtuple("_Place", "sample row column channel length rows width channels")
"""A program's sample, row, first column and channels; and the array's sizes."""


@triton.jit
def transform_tiles(
    x: tl.tensor, history: tl.tensor, factors: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    guide_scale: tl.tensor, guide_shift: tl.tensor, range_scale: tl.tensor, table: tl.tensor,
    length: tl.int32, rows: tl.int32, width: tl.int32, octets: tl.int32, guide_rows: tl.int32, guide_width: tl.int32,
    remembered: tl.int32, front: tl.int32, left: tl.int32, out_length: tl.int32, out_width: tl.int32,
    m: tl.int32, stretch: tl.int32,
    out: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks along `stretch` lines, for one tile of columns and one slice of channels.

    The first tile starts `front` lines and `left` columns before `x`. Channels are counted in eights, which tells the
    compiler that they are aligned. `factors` are the inverse root mean squares of the positions.
    """
    channels = 8 * octets
    slices, tiles, across = tl.cdiv(channels, form.block_channels), tl.cdiv(out_length, m), tl.cdiv(out_width, 4)
    channel = tl.program_id(0) % slices * form.block_channels + tl.arange(0, form.block_channels)
    column_tile, sample = tl.program_id(0) // slices, tl.program_id(2)
    row, first = tl.program_id(1) % rows, tl.program_id(1) // rows * stretch
    place = _Place(sample, row, 4 * column_tile - left, channel, length, rows, width, channels)
    gain = tl.load(scale + sample * channels + channel, channel < channels, other=0)
    offset = tl.load(shift + sample * channels + channel, channel < channels, other=0)
    guide = (guide_scale, guide_shift, guide_rows, guide_width)
    shrink = tl.load(range_scale)
    tiles_in_a_product = rows * tl.num_programs(2) * tiles * across
    out += channel

    window = ()
    for _ in tl.static_range(36):
        window += (tl.zeros(channel.shape, tl.float32),)
    ahead = _read_line(x, history, factors, remembered, place, first - front, True, form)
    for step in range(stretch + 2):
        line, raw = first - front + step, ahead
        ahead = _read_line(x, history, factors, remembered, place, line + 1, step <= stretch, form)
        values = ()
        for j in tl.static_range(6):
            values += (raw[0][j].to(tl.float32),)
        if (line >= 0) & (line < length):
            values = _activate(values, raw[1], gain, offset, guide, place, line, form)
        mixed = ()
        for j in tl.static_range(6):
            mixed += (combine(form.input_transform, j, values),)
        window = window[6:] + mixed

        tile = (first + step - 1) // m - 1
        if (step > m) & ((step - 1) % m == 0) & (tile < tiles):
            number = ((row * tl.num_programs(2) + sample) * tiles + tile) * across + column_tile
            for i in range(m + 2):
                weights = ()
                for k in tl.static_range(6):
                    weights += (tl.load(table + 6 * i + k) * shrink,)
                for j in tl.static_range(6):
                    total = weights[0] * window[j]
                    for k in tl.static_range(1, 6):
                        total += weights[k] * window[6 * k + j]
                    start = frame_at(out, (6 * i + j) * tiles_in_a_product + number, channels)
                    tl.store(start, total, channel < channels)


@triton.jit
def _read_line(
    x: tl.tensor, history: tl.tensor, factors: tl.tensor, remembered: tl.tensor, place: tl.tuple, line: tl.tensor,
    wanted: tl.tensor, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Six columns as they lie, with zeros outside the video; and their factors. Negative lines are the history's."""
    is_old = line < 0
    frame = tl.where(is_old, (place.sample + 1) * remembered, place.sample * place.length) + line
    first = (frame * place.rows + place.row) * place.width + place.column
    start = frame_at(tl.where(is_old, history, x), first, place.channels) + place.channel
    exists = wanted & (line >= -remembered) & (line < place.length)
    values, inverses = (), ()
    for j in tl.static_range(6):
        inside = exists & (place.column + j >= 0) & (place.column + j < place.width)
        values += (tl.load(start + j * place.channels, inside & (place.channel < place.channels), other=0),)
        if form.norms:
            inverses += (tl.load(factors + first + j, inside & (line >= 0), other=0),)
    return values, inverses


@triton.jit
def _activate(
    values: tl.tuple, inverses: tl.tuple, gain: tl.tensor, offset: tl.tensor, guide: tl.tuple, place: tl.tuple,
    line: tl.tensor, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    results = ()
    for j in tl.static_range(6):
        column, y = place.column + j, values[j]
        inside = (column >= 0) & (column < place.width)
        if form.norms:
            y *= inverses[j]
        y = y * gain + offset
        if form.guided:
            guide_row = (place.sample * place.length + line) * guide[2] + place.row // (place.rows // guide[2])
            pixel = guide_row * guide[3] + column // (place.width // guide[3])
            mask = inside & (place.channel < place.channels)
            y *= tl.load(frame_at(guide[0], pixel, place.channels) + place.channel, mask, other=0).to(tl.float32)
            y += tl.load(frame_at(guide[1], pixel, place.channels) + place.channel, mask, other=0).to(tl.float32)
        if form.silu:
            y = silu(y)
        results += (tl.where(inside, y, 0),)
    return results


@triton.jit
def finish_tiles(
    products: tl.tensor, product_scale: tl.tensor, product_bias: tl.tensor, residual: tl.tensor, table: tl.tensor,
    length: tl.int32, rows: tl.int32, width: tl.int32, octets: tl.int32, residual_length: tl.int32,
    m: tl.int32, count: tl.int32, measured_channels: tl.int32, squared_length: tl.int32,
    out: tl.tensor, sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor, position_squares: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """A program finishes `count` tiles of one sample, for one slice of channels.

    It also writes its share of the moments, and of each position's sum of squares. A size of zero turns either off.
    """
    channels, sample = 8 * octets, tl.program_id(1)
    slices, tiles, across = tl.cdiv(channels, form.block_channels), tl.cdiv(length, m), tl.cdiv(width, 4)
    part, group = tl.program_id(0) % slices, tl.program_id(0) // slices
    channel = part * form.block_channels + tl.arange(0, form.block_channels)
    is_channel, zeros = channel < channels, tl.zeros(channel.shape, tl.float32)
    scale, bias = (
        tl.load(product_scale + channel, is_channel, other=0),
        tl.load(product_bias + channel, is_channel, other=0),
    )
    tiles_in_a_product = rows * tl.num_programs(1) * tiles * across
    total, total_square, peak = zeros, zeros, zeros

    for step in range(count):
        item = group * count + step
        row, tile, column_tile = item // (tiles * across), item // across % tiles, item % across
        if row < rows:
            place = _Place(sample, row, 4 * column_tile, channel, length, rows, width, channels)
            number = ((row * tl.num_programs(1) + sample) * tiles + tile) * across + column_tile
            skips = _read_skips(residual, place, tile * m, residual_length)
            queue = _interpolate(products + channel, table, number, tiles_in_a_product, channels, is_channel, m, form)
            for i in range(m):
                line, skip = tile * m + i, skips
                skips = _read_skips(residual, place, line + 1, tl.minimum(residual_length, (tile + 1) * m))
                first = ((sample * length + line) * rows + row) * width + place.column
                for j in tl.static_range(4):
                    exists = (line < length) & (place.column + j < width)
                    rounded = (queue[j] * scale + bias + skip[j].to(tl.float32)).to(out.dtype.element_ty)
                    tl.store(frame_at(out, first + j, channels) + channel, rounded, exists & is_channel)
                    y = tl.where(exists, rounded.to(tl.float32), 0)
                    total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))
                    if squared_length:
                        tl.store(position_squares + (first + j) * slices + part, tl.sum(y * y), exists)
                queue = queue[4:] + queue[:4]

    slot = (sample * (tl.num_programs(0) // slices) + group) * channels + channel
    tl.store(sums + slot, total, channel < measured_channels)
    tl.store(squares + slot, total_square, channel < measured_channels)
    tl.store(peaks + slot, peak, channel < measured_channels)


@triton.jit
def _interpolate(
    products: tl.tensor, table: tl.tensor, number: tl.tensor, tiles_in_a_product: tl.tensor, channels: tl.tensor,
    is_channel: tl.tensor, m: tl.tensor, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Four lines of four columns, from one tile's products. Each six are read while those before are combined."""
    totals, ahead = (), ()
    for _ in tl.static_range(16):
        totals += (tl.zeros(is_channel.shape, tl.float32),)
    for j in tl.static_range(6):
        ahead += (tl.load(frame_at(products, j * tiles_in_a_product + number, channels), is_channel, other=0),)
    for k in range(m + 2):
        parts, later = (), ()
        for j in tl.static_range(6):
            parts += (ahead[j].to(tl.float32),)
            start = frame_at(products, (6 * k + 6 + j) * tiles_in_a_product + number, channels)
            later += (tl.load(start, is_channel & (k <= m), other=0),)
        line, added = (), ()
        for j in tl.static_range(4):
            line += (combine(form.output_transform, j, parts),)
        for i in tl.static_range(4):
            weight = tl.load(table + 6 * i + k)
            for j in tl.static_range(4):
                added += (totals[4 * i + j] + weight * line[j],)
        totals, ahead = added, later
    return totals


@triton.jit
def _read_skips(residual: tl.tensor, place: tl.tuple, line: tl.tensor, end: tl.tensor) -> tl.tuple:
    first = ((place.sample * place.length + line) * place.rows + place.row) * place.width + place.column
    skips = ()
    for j in tl.static_range(4):
        inside = (line < end) & (place.column + j < place.width) & (place.channel < place.channels)
        skips += (tl.load(frame_at(residual, first + j, place.channels) + place.channel, inside, other=0),)
    return skips
