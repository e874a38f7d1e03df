"""The pass before a convolution: the causal cat+pad, fused with the norm, Winograd's transform and the next history.

A program follows a block of the padded picture's pixels through time. It numbers frames from the first of `x`::

    -3 | -2 -1 | 0 1 2 3 | 4
    zeros history    x    zeros
"""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import collections

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import combine, frame_at, per_channel, read, silu, silu_of_twice

_Block = collections.namedtuple("_Block", "offsets inside size frames channel")
"""Where a program's pixels lie in a frame of `x`, which of them do, and how large `x` is."""
_Halo = collections.namedtuple("_Halo", "ref offsets inside size")


@triton.jit
def causal_cat_pad(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor, x5: tl.tensor,
    history: tl.tensor, above: tl.tensor, below: tl.tensor,
    product_scale: tl.tensor, product_bias: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, guide_scale: tl.tensor, guide_shift: tl.tensor, range_scale: tl.tensor,
    frames: tl.int32, height: tl.int32, width: tl.int32, guide_height: tl.int32, guide_width: tl.int32,
    front: tl.int32, top: tl.int32, left: tl.int32, out_frames: tl.int32, out_height: tl.int32, out_width: tl.int32,
    next_history: tl.tensor,
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, out3: tl.tensor, out4: tl.tensor, out5: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """`x0` is the input, or else `x0` to `x5` are its products. `front` is the number of frames before it."""
    channels: tl.constexpr = form.channels
    sample = tl.program_id(1)
    pixel = tl.program_id(0) * form.block_pixels + tl.arange(0, form.block_pixels)[:, None]
    channel = tl.arange(0, form.block_channels)[None, :]
    wanted = (pixel < out_height * out_width) & (channel < channels)
    row, column = pixel // out_width - top, pixel % out_width - left
    row, column = _inward(row, height, form), _inward(column, width, form)
    across = wanted & (column >= 0) & (column < width)
    offsets, size = (row * width + column) * channels + channel, height * width * channels
    block = _Block(offsets, across & (row >= 0) & (row < height), size, frames, channel)

    row_size = width * channels
    halos = (
        _Halo(above, offsets + top * row_size, across & (row < 0), top * row_size),
        _Halo(below, offsets - size, across & (row >= height), form.halos[1] * row_size),
    )
    guide = (guide_scale, guide_shift, guide_height * guide_width * channels, offsets)
    if form.guided:
        guide_pixel = row // (height // guide_height) * guide_width + column // (width // guide_width)
        guide = (guide[0], guide[1], guide[2], guide_pixel * channels + channel)
    video = (block, (x0, x1, x2, x3, x4, x5), (product_scale, product_bias), (scale, shift), guide)
    past = (history, next_history, halos)

    out_channels: tl.constexpr = form.stacked * channels
    out_offsets, out_size = pixel * out_channels + channel, out_height * out_width * out_channels
    if form.m:
        outs = (out0, out1, out2, out3, out4, out5)
        shrink = tl.load(range_scale)
        window = ()
        for i in tl.static_range(2):
            if i < form.remembered:
                window += (_old_frame(block, past, i - form.remembered, form),)
            else:
                window += _new_frames(video, past, i - form.remembered, 1, form)
        tl.debug_barrier()  # The history is overwritten from here on.
        for i in tl.static_range(2):
            _remember(block, next_history, window[i], i - form.remembered, form)
        for tile in range(out_frames):
            first = 2 - form.remembered + tile * form.m
            fresh = _new_frames(video, past, first, form.m, form)
            for i in tl.static_range(form.m):
                _remember(block, next_history, fresh[i], first + i, form)
            for i in tl.static_range(form.parts):
                mixed = combine(form.input_transform, i, window + fresh) * shrink
                if form.interleaves:
                    start = frame_at(out0, (sample * out_frames + tile) * form.parts + i, out_size)
                else:
                    start = frame_at(outs[i], sample * out_frames + tile, out_size)
                tl.store(start + out_offsets, mixed, wanted)
            window = (fresh[form.m - 2], fresh[form.m - 1])
    else:
        for place in range(out_frames + form.stacked - 1):
            frame = place - front
            if frame < 0:
                y = _old_frame(block, past, frame, form)
                tl.debug_barrier()
            else:
                y = _new_frames(video, past, frame, 1, form)[0]
            _remember(block, next_history, y, frame, form)
            for tap in tl.static_range(form.stacked):
                reader = place - tap
                start = frame_at(out0, sample * out_frames + reader, out_size) + tap * channels
                tl.store(start + out_offsets, y, wanted & (reader >= 0) & (reader < out_frames))


@triton.jit
def _inward(index: tl.tensor, size: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """The row or column that one in the border is a copy of."""
    if form.replicates:
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    if form.reflects:
        index = tl.minimum(tl.abs(index), 2 * size - 2 - index)
    return index


@triton.jit
def _old_frame(block: tl.tuple, past: tl.tuple, frame: tl.tensor, form: tl.constexpr) -> tl.tensor:
    history, _, halos = past
    y = tl.zeros(block.offsets.shape, tl.float32)
    if form.remembered:
        y = read(history, frame + form.remembered, form.remembered, block.size, block.offsets, block.inside)
    return _with_halos(y, block, halos, frame, form)


@triton.jit
def _new_frames(video: tl.tuple, past: tl.tuple, first: tl.tensor, count: tl.constexpr, form: tl.constexpr) -> tl.tuple:
    """So many frames of `x`, normed. All are read before any is used, so that the loads overlap."""
    block, inputs, product_vectors, _, _ = video
    raw, numbers = (), ()
    for i in tl.static_range(count):
        numbers += (tl.minimum(first + i, block.frames - 1) if form.repeats_last_frame else first + i,)
    if form.combines:
        # A tile of the products gives exactly the frames that are asked for.
        products = ()
        for i in tl.static_range(count + 2 if count > 1 else 1):
            tiles = tl.cdiv(block.frames, count)
            products += (read(inputs[i], first // count, tiles, block.size, block.offsets, block.inside),)
        product_scale = per_channel(product_vectors[0], block.channel, block.inside)
        product_bias = per_channel(product_vectors[1], block.channel, block.inside)
        for i in tl.static_range(count):
            raw += (combine(form.output_transform, i, products) * product_scale + product_bias,)
    else:
        for i in tl.static_range(count):
            raw += (read(inputs[0], numbers[i], block.frames, block.size, block.offsets, block.inside),)
    normed = ()
    for i in tl.static_range(count):
        y = tl.where(block.inside & (numbers[i] < block.frames), _activate(raw[i], video, numbers[i], past[0], form), 0)
        rounded = y.to(past[0].dtype.element_ty).to(tl.float32)  # As the next chunk will find it in the history.
        normed += (_with_halos(rounded, block, past[2], first + i, form),)
    return normed


@triton.jit
def _activate(y: tl.tensor, video: tl.tuple, frame: tl.tensor, history: tl.tensor, form: tl.constexpr) -> tl.tensor:
    block, _, _, vectors, guide = video
    if form.rms is not None:
        squares = tl.maximum(tl.sum(y * y, 1, keep_dims=True), form.rms.floor)
        y *= tl.rsqrt(squares * (1 / form.channels) + form.rms.epsilon)
    if form.shifts:
        channel = tl.program_id(1) * form.channels + block.channel
        y = y * per_channel(vectors[0], channel, block.inside) + per_channel(vectors[1], channel, block.inside)
    elif form.scales:
        y *= per_channel(vectors[0], block.channel, block.inside)
    if form.guided:
        scale = read(guide[0], frame, block.frames, guide[2], guide[3], block.inside)
        y = y * scale + read(guide[1], frame, block.frames, guide[2], guide[3], block.inside)
    if form.silu:
        y = silu(y) if history.dtype.element_ty.primitive_bitwidth > 16 else silu_of_twice(0.5 * y)
    return y


@triton.jit
def _with_halos(y: tl.tensor, block: tl.tuple, halos: tl.tuple, frame: tl.tensor, form: tl.constexpr) -> tl.tensor:
    for side in tl.static_range(2):
        if form.halos[side]:
            halo = halos[side]
            frames = form.remembered + block.frames
            y += read(halo.ref, frame + form.remembered, frames, halo.size, halo.offsets, halo.inside)
    return y


@triton.jit
def _remember(block: tl.tuple, next_history: tl.tensor, y: tl.tensor, frame: tl.tensor, form: tl.constexpr) -> None:
    if form.updates_history:
        slot = frame - (block.frames - form.remembered)
        start = frame_at(next_history, tl.program_id(1) * form.remembered + slot, block.size)
        tl.store(start + block.offsets, y, block.inside & (slot >= 0) & (slot < form.remembered))
