"""The backward pass's passes over memory: the gradient of the RMS norm and SiLU, and Winograd's transforms.

Those that differentiate the norm also rebuild its result for the kernel's gradient, so that it need not be kept.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.problem import count_frames
from jaxvae.kernels.conv.triton.blocks import (
    VECTOR,
    Matrix,
    PassConfig,
    WinogradConfig,
    combine,
    frame_at,
    per_channel,
    read,
)
from jaxvae.kernels.norm import Norm

Vector = Float[Array, " channels"]

_PROGRAMS_PER_CORE = 16


@dataclasses.dataclass(frozen=True)
class NormConfig(PassConfig):
    rms: Norm | None = None

    @property
    def transposed_input_transform(self) -> Matrix:
        return tuple(zip(*self.input_transform, strict=True))


@dataclasses.dataclass(frozen=True)
class SpreadConfig(WinogradConfig):
    block: int = 1024
    warps: int = 4

    @property
    def transform(self) -> Matrix:
        return tuple(zip(*self.output_transform, strict=True))


@triton.jit
def norm_gradient(
    x: tl.tensor, gain: tl.tensor, history: tl.tensor, cotangent: tl.tensor, late: tl.tensor, direct: tl.tensor,
    frames: tl.int32, pixels: tl.int32, past: tl.int32, late_frames: tl.int32, direct_frames: tl.int32,
    normed_frames: tl.int32, steps: tl.int32,
    gradient: tl.tensor, normed: tl.tensor, gain_sums: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Differentiates the norm, in so many `steps` through `[history, x]` for each (program, sample) of the grid.

    `cotangent` belongs to `norm(x)`, `late` to the last frames of that, and `direct` to `x` itself. `normed` gets
    `[history, norm(x)]`. An array that is not there has no frames.
    """
    channels: tl.constexpr = config.channels
    sample, size, blocks = tl.program_id(1), pixels * channels, tl.cdiv(pixels, config.block_pixels)
    channel = tl.arange(0, config.block_channels)[None, :]
    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    gains = per_channel(gain, channel, tl.broadcast_to(channel < channels, total.shape))
    for step in range(steps):
        block = step * tl.num_programs(0) + tl.program_id(0)
        frame = block // blocks - past
        pixel = block % blocks * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < pixels) & (channel < channels) & (frame < frames)
        is_new = inside & (frame >= 0)
        raw = read(x, frame, frames, size, offsets, inside)
        old = read(history, frame + past, past, size, offsets, inside)
        extra = read(direct, frame, direct_frames, size, offsets, inside)
        upstream = read(cotangent, frame, frames, size, offsets, inside)
        upstream += read(late, frame - frames + late_frames, late_frames, size, offsets, is_new)

        y, of_raw, of_gains = _through_norm(raw, gains, upstream, config)
        total += of_gains
        tl.store(frame_at(gradient, sample * frames + frame, size) + offsets, of_raw + extra, is_new)
        start = frame_at(normed, sample * normed_frames + past + frame, size)
        tl.store(start + offsets, old + y, inside & (normed_frames > 0))
    _write_sums(gain_sums, total, channel, channels)


@triton.jit
def spread_tiles(
    cotangent: tl.tensor, scale: tl.tensor, vectors: tl.int32, spread: tl.tensor, config: tl.constexpr
) -> None:
    """Turns each tile's m frames into the cotangents of its products, on a grid of (block, tile)."""
    size, offsets = 8 * vectors, tl.program_id(0) * config.block + tl.arange(0, config.block)
    frames = ()
    for i in tl.static_range(config.m):
        frames += (read(cotangent, i, config.m, size, offsets, offsets < size) * tl.load(scale),)
    for i in tl.static_range(config.m + 2):
        start = frame_at(spread, tl.program_id(1) * (config.m + 2) + i, size)
        tl.store(start + offsets, combine(config.transform, i, frames), offsets < size)


@triton.jit
def gather_tiles(
    x: tl.tensor, gain: tl.tensor, history: tl.tensor, late: tl.tensor,
    products: tl.tensor, product_scale: tl.tensor, range_scale: tl.tensor,
    tiles: tl.int32, pixels: tl.int32, late_frames: tl.int32, rebuilds: tl.int32, steps: tl.int32,
    gradient: tl.tensor, history_gradient: tl.tensor, mixed: tl.tensor, gain_sums: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the gradients of Winograd's transformed inputs, the `products`, into those of `x` and the history.

    A tile shares its first two frames with the one before, so a program walks back through time and carries their
    gradients along. They start as `late`, the cotangent of the next history, and end as the gradient of this one. If it
    `rebuilds`, `mixed` gets the transformed inputs themselves. The grid is (program, sample).
    """
    channels: tl.constexpr = config.channels
    m: tl.constexpr = config.m
    sample, size, frames, parts = tl.program_id(1), pixels * channels, tiles * m, tiles * (m + 2)
    channel = tl.arange(0, config.block_channels)[None, :]
    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    is_channel = tl.broadcast_to(channel < channels, total.shape)
    gains, scales = per_channel(gain, channel, is_channel), per_channel(product_scale, channel, is_channel)
    for step in range(steps):
        block = step * tl.num_programs(0) + tl.program_id(0)
        pixel = block * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < pixels) & is_channel
        carried = read(late, 0, late_frames, size, offsets, inside), read(late, 1, late_frames, size, offsets, inside)
        for done in range(tiles):
            tile, upstream, raws, normed = tiles - 1 - done, (), (), ()
            for i in tl.static_range(m + 2):
                upstream += (read(products, tile * (m + 2) + i, parts, size, offsets, inside),)
            for i in tl.static_range(m):
                raws += (read(x, tile * m + i, frames, size, offsets, inside),)
            for i in tl.static_range(m):
                of_y = combine(config.transposed_input_transform, i + 2, upstream) * scales
                if i >= m - 2:
                    of_y += carried[i - (m - 2)]
                y, of_raw, of_gains = _through_norm(raws[i], gains, of_y, config)
                tl.store(frame_at(gradient, sample * frames + tile * m + i, size) + offsets, of_raw, inside)
                normed += (y,)
                total += of_gains
            carried = (
                combine(config.transposed_input_transform, 0, upstream) * scales,
                combine(config.transposed_input_transform, 1, upstream) * scales,
            )
            if rebuilds:
                window = ()
                for i in tl.static_range(2):
                    raw = read(x, tile * m + i - 2, frames, size, offsets, inside)
                    old = read(history, tile * m + i, 2, size, offsets, inside)
                    window += (old + _through_norm(raw, gains, raw, config)[0],)
                for i in tl.static_range(m + 2):
                    start = frame_at(mixed, sample * parts + tile * (m + 2) + i, size)
                    part = combine(config.input_transform, i, window + normed) * tl.load(range_scale)
                    tl.store(start + offsets, part, inside)
        for i in tl.static_range(2):
            tl.store(frame_at(history_gradient, 2 * sample + i, size) + offsets, carried[i], inside)
    _write_sums(gain_sums, total, channel, channels)


@triton.jit
def _through_norm(raw: tl.tensor, gains: tl.tensor, upstream: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """Returns the norm's result and, for its cotangent `upstream`, the gradient of `raw` and the gain's by pixel."""
    y, of_gains = raw, tl.zeros_like(raw)
    if config.rms is not None:
        squares = tl.sum(raw * raw, 1, keep_dims=True)
        inverse = tl.rsqrt(tl.maximum(squares, config.rms.floor) * (1 / config.channels) + config.rms.epsilon)
        unit = raw * inverse
        y = unit * gains
        if config.rms.silu:
            gate = tl.fdiv(1.0, 1 + tl.exp(-y))
            y *= gate
            upstream *= gate + y * (1 - gate)
        of_gains = upstream * unit
        upstream *= gains
        along = tl.where(
            squares > config.rms.floor, tl.sum(upstream * unit, 1, keep_dims=True) * (1 / config.channels), 0
        )
        upstream = (upstream - unit * along) * inverse
    return y, upstream, of_gains


@triton.jit
def _write_sums(sums: tl.tensor, total: tl.tensor, channel: tl.tensor, channels: tl.constexpr) -> None:
    """Stores a row for each program, since atomic additions would make the bits depend on their order."""
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(sums + row * channels + channel, tl.sum(total, 0, keep_dims=True), channel < channels)


class InputGradients(NamedTuple):
    """The gradients of a convolution's input, of its norm's gain and of its history."""

    x: Video
    gain: Vector | None
    rebuilt: Video | None
    """What the convolution multiplied, if that was asked for."""
    history: Video | None = None


def differentiate_norm(
    target: Target,
    norm: Norm,
    x: Video,
    gain: Vector,
    cotangent: Video,
    *,
    history: Video | None = None,
    late: Video | None = None,
    direct: Video | None = None,
    rebuilds: bool = False,
) -> InputGradients:
    """Pulls back the `cotangent` of `norm(x)`, with `late` added to its last frames and `direct` to that of `x`."""
    (batch, frames, height, width, channels), config = x.shape, NormConfig(0, x.shape[4], norm)
    optional = {"history": history if rebuilds else None, "late": late, "direct": direct}
    past, late_frames, direct_frames = map(count_frames, optional.values())
    programs, steps = _share_out(target, batch, (past + frames) * math.ceil(height * width / config.block_pixels))
    arrays = {name: jnp.zeros(1, x.dtype) if video is None else video for name, video in optional.items()}
    arrays |= {"x": x, "gain": gain.astype(jnp.float32), "cotangent": cotangent}
    sizes = {"frames": frames, "pixels": height * width, "past": past, "steps": steps}
    sizes |= {"late_frames": late_frames, "direct_frames": direct_frames, "normed_frames": rebuilds * (past + frames)}
    outputs = {
        "gradient": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "normed": jax.ShapeDtypeStruct((batch, past + frames, *x.shape[2:]) if rebuilds else (1,), x.dtype),
        "gain_sums": jax.ShapeDtypeStruct((batch * programs, channels), jnp.float32),
    }
    results = launch(norm_gradient, target, (programs, batch), {**arrays, **sizes}, outputs, config=config)
    return InputGradients(results["gradient"], results["gain_sums"].sum(0), results["normed"] if rebuilds else None)


def transform_cotangent(target: Target, m: int, cotangent: Video, scale: jax.Array) -> Video:
    """Returns the cotangents of Winograd's products, m + 2 for every m frames, times `scale` and in float16."""
    (batch, frames, *frame), config = cotangent.shape, SpreadConfig(m)
    inputs: dict[str, Any] = {"cotangent": cotangent, "scale": scale.reshape(1), "vectors": math.prod(frame) // VECTOR}
    outputs = {"spread": jax.ShapeDtypeStruct((batch, frames // m * (m + 2), *frame), jnp.float16)}
    grid = math.ceil(math.prod(frame) / config.block), batch * frames // m
    return launch(spread_tiles, target, grid, inputs, outputs, config=config)["spread"]


def differentiate_inputs(
    target: Target,
    config: NormConfig,
    x: Video,
    gain: Vector | None,
    products: Video,
    product_scale: Vector,
    *,
    history: Video,
    late: Video | None,
    range_scale: jax.Array | None,
) -> InputGradients:
    """Launches `gather_tiles`. Given a `range_scale`, it also rebuilds Winograd's scaled inputs in float16."""
    (batch, frames, height, width, channels), rebuilds = x.shape, range_scale is not None
    programs, steps = _share_out(target, batch, math.ceil(height * width / config.block_pixels))
    arrays = {"x": x, "products": products, "product_scale": product_scale}
    # Were the history kept without need, the forward pass could not update it in place.
    arrays["history"] = history if rebuilds else jnp.zeros(1, history.dtype)
    arrays["gain"] = product_scale if gain is None else gain.astype(jnp.float32)
    arrays["late"] = jnp.zeros(1, x.dtype) if late is None else late
    arrays["range_scale"] = product_scale if range_scale is None else range_scale.reshape(1)
    sizes = {"tiles": frames // config.m, "pixels": height * width, "late_frames": 0 if late is None else 2}
    sizes |= {"rebuilds": int(rebuilds), "steps": steps}
    outputs = {
        "gradient": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "history_gradient": jax.ShapeDtypeStruct(history.shape, history.dtype),
        "mixed": jax.ShapeDtypeStruct(products.shape if rebuilds else (1,), products.dtype),
        "gain_sums": jax.ShapeDtypeStruct((batch * programs, channels), jnp.float32),
    }
    results = launch(gather_tiles, target, (programs, batch), {**arrays, **sizes}, outputs, config=config)
    mixed = results["mixed"] if rebuilds else None
    return InputGradients(results["gradient"], results["gain_sums"].sum(0), mixed, results["history_gradient"])


def _share_out(target: Target, batch: int, blocks: int) -> tuple[int, int]:
    """Returns the programs for each sample and the steps of each. They are few, as each leaves a row of sums."""
    steps = math.ceil(blocks / math.ceil(_PROGRAMS_PER_CORE * target.cores / batch))
    return math.ceil(blocks / steps), steps
