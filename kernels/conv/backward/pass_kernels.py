"""The backward pass's trips through memory: the gradient of the RMS norm and SiLU, and Winograd's transforms.

Those that differentiate the norm also rebuild its result for the kernel's gradient, so that it need not be kept.
"""

# Triton unrolls a loop by growing a tuple, and allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from jaxvae.kernels.conv.triton.blocks import combine, frame_at, per_channel, read


@triton.jit
def norm_gradient(
    x: tl.tensor, gain: tl.tensor, history: tl.tensor, cotangent: tl.tensor, late: tl.tensor, direct: tl.tensor,
    frames: tl.int32, pixels: tl.int32, past: tl.int32, late_frames: tl.int32, direct_frames: tl.int32,
    normed_frames: tl.int32, steps: tl.int32,
    gradient: tl.tensor, normed: tl.tensor, gain_sums: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (program, sample), and each program takes so many `steps` through `[history, x]`.

    `cotangent` belongs to `norm(x)`, `late` to the last frames of that, and `direct` to `x` itself. `normed` gets
    `[history, norm(x)]`. An array that is not there has no frames.
    """
    channels: tl.constexpr = form.channels
    sample, size, blocks = tl.program_id(1), pixels * channels, tl.cdiv(pixels, form.block_pixels)
    channel = tl.arange(0, form.block_channels)[None, :]
    total = tl.zeros((form.block_pixels, form.block_channels), tl.float32)
    gains = per_channel(gain, channel, tl.broadcast_to(channel < channels, total.shape))
    for step in range(steps):
        block = step * tl.num_programs(0) + tl.program_id(0)
        frame = block // blocks - past
        pixel = block % blocks * form.block_pixels + tl.arange(0, form.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < pixels) & (channel < channels) & (frame < frames)
        is_new = inside & (frame >= 0)
        raw = read(x, frame, frames, size, offsets, inside)
        old = read(history, frame + past, past, size, offsets, inside)
        extra = read(direct, frame, direct_frames, size, offsets, inside)
        pulled = read(cotangent, frame, frames, size, offsets, inside)
        pulled += read(late, frame - frames + late_frames, late_frames, size, offsets, is_new)

        y, of_raw, of_gains = _through_norm(raw, gains, pulled, form)
        total += of_gains
        tl.store(frame_at(gradient, sample * frames + frame, size) + offsets, of_raw + extra, is_new)
        start = frame_at(normed, sample * normed_frames + past + frame, size)
        tl.store(start + offsets, old + y, inside & (normed_frames > 0))
    _write_sums(gain_sums, total, channel, channels)


@triton.jit
def spread_tiles(
    cotangent: tl.tensor, scale: tl.tensor, octets: tl.int32, spread: tl.tensor, form: tl.constexpr
) -> None:
    """Each tile's m frames, of so many `octets`, become the cotangents of its products. The grid is (block, tile)."""
    size, offsets = 8 * octets, tl.program_id(0) * form.block + tl.arange(0, form.block)
    frames = ()
    for i in tl.static_range(form.m):
        frames += (read(cotangent, i, form.m, size, offsets, offsets < size) * tl.load(scale),)
    for i in tl.static_range(form.m + 2):
        start = frame_at(spread, tl.program_id(1) * (form.m + 2) + i, size)
        tl.store(start + offsets, combine(form.transform, i, frames), offsets < size)


@triton.jit
def gather_tiles(
    x: tl.tensor, gain: tl.tensor, history: tl.tensor, late: tl.tensor,
    products: tl.tensor, product_scale: tl.tensor, range_scale: tl.tensor,
    tiles: tl.int32, pixels: tl.int32, late_frames: tl.int32, rebuilds: tl.int32, steps: tl.int32,
    gradient: tl.tensor, history_gradient: tl.tensor, mixed: tl.tensor, gain_sums: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradients of Winograd's transformed inputs, which are the `products`, to those of `x` and the history.

    A tile shares its first two frames with the one before, so a program walks back through time and carries their
    gradients along. They start as `late`, the cotangent of the next history, and end as the gradient of this one. If it
    `rebuilds`, `mixed` gets the transformed inputs themselves. The grid is (program, sample).
    """
    channels: tl.constexpr = form.channels
    m: tl.constexpr = form.m
    sample, size, frames, parts = tl.program_id(1), pixels * channels, tiles * m, tiles * (m + 2)
    channel = tl.arange(0, form.block_channels)[None, :]
    total = tl.zeros((form.block_pixels, form.block_channels), tl.float32)
    is_channel = tl.broadcast_to(channel < channels, total.shape)
    gains, scales = per_channel(gain, channel, is_channel), per_channel(product_scale, channel, is_channel)
    for step in range(steps):
        block = step * tl.num_programs(0) + tl.program_id(0)
        pixel = block * form.block_pixels + tl.arange(0, form.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < pixels) & is_channel
        carried = read(late, 0, late_frames, size, offsets, inside), read(late, 1, late_frames, size, offsets, inside)
        for done in range(tiles):
            tile, pulled, raws, normed = tiles - 1 - done, (), (), ()
            for i in tl.static_range(m + 2):
                pulled += (read(products, tile * (m + 2) + i, parts, size, offsets, inside),)
            for i in tl.static_range(m):
                raws += (read(x, tile * m + i, frames, size, offsets, inside),)
            for i in tl.static_range(m):
                of_y = combine(form.transposed_input_transform, i + 2, pulled) * scales
                if i >= m - 2:
                    of_y += carried[i - (m - 2)]
                y, of_raw, of_gains = _through_norm(raws[i], gains, of_y, form)
                tl.store(frame_at(gradient, sample * frames + tile * m + i, size) + offsets, of_raw, inside)
                normed += (y,)
                total += of_gains
            carried = (
                combine(form.transposed_input_transform, 0, pulled) * scales,
                combine(form.transposed_input_transform, 1, pulled) * scales,
            )
            if rebuilds:
                window = ()
                for i in tl.static_range(2):
                    raw = read(x, tile * m + i - 2, frames, size, offsets, inside)
                    old = read(history, tile * m + i, 2, size, offsets, inside)
                    window += (old + _through_norm(raw, gains, raw, form)[0],)
                for i in tl.static_range(m + 2):
                    start = frame_at(mixed, sample * parts + tile * (m + 2) + i, size)
                    part = combine(form.input_transform, i, window + normed) * tl.load(range_scale)
                    tl.store(start + offsets, part, inside)
        for i in tl.static_range(2):
            tl.store(frame_at(history_gradient, 2 * sample + i, size) + offsets, carried[i], inside)
    _write_sums(gain_sums, total, channel, channels)


@triton.jit
def _through_norm(raw: tl.tensor, gains: tl.tensor, pulled: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """The norm's result; and for its cotangent `pulled`, the gradient of `raw` and each pixel's share of the gain's."""
    y, of_gains = raw, tl.zeros_like(raw)
    if form.rms is not None:
        squares = tl.sum(raw * raw, 1, keep_dims=True)
        inverse = tl.rsqrt(tl.maximum(squares, form.rms.floor) * (1 / form.channels) + form.rms.epsilon)
        unit = raw * inverse
        y = unit * gains
        if form.rms.silu:
            gate = tl.fdiv(1.0, 1 + tl.exp(-y))
            y *= gate
            pulled *= gate + y * (1 - gate)
        of_gains = pulled * unit
        pulled *= gains
        along = tl.where(squares > form.rms.floor, tl.sum(pulled * unit, 1, keep_dims=True) * (1 / form.channels), 0)
        pulled = (pulled - unit * along) * inverse
    return y, pulled, of_gains


@triton.jit
def _write_sums(sums: tl.tensor, total: tl.tensor, channel: tl.tensor, channels: tl.constexpr) -> None:
    """Each program has a row of its own, since atomic additions would make the bits depend on their order."""
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(sums + row * channels + channel, tl.sum(total, 0, keep_dims=True), channel < channels)
