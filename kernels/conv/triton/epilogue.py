"""The epilogue of a convolution: it combines or interleaves the products, adds bias and residual, and takes moments."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.fusion_hints import Moments, Products, Video
from jaxvae.kernels.conv.problem import Problem, count_frames
from jaxvae.kernels.conv.triton.blocks import PassConfig, combine, frame_at, per_channel, read, write_moments

_PROGRAMS_PER_CORE = 32
_MOMENT_PROGRAMS_PER_CORE = 8
"""This many programs of `take_moments` all run at once."""


@dataclasses.dataclass(frozen=True)
class EpilogueConfig(PassConfig):
    upsample: bool = False
    needs_moments: bool = False
    """Whether each program also writes its sums, sums of squares and peaks."""


@dataclasses.dataclass(frozen=True)
class MomentsConfig:
    """The config of a program that keeps so many `loads` of (pixels, a slice of the channels) in flight.

    It has one warp, because gathering the sums of several takes longer than reading a small layer.
    """

    block_pixels: int = 2
    block_channels: int = 128
    loads: int = 16
    warps: int = 1


@triton.jit
def finish_convolution(
    part0: tl.tensor, part1: tl.tensor, part2: tl.tensor, part3: tl.tensor, part4: tl.tensor, part5: tl.tensor,
    product_scale: tl.tensor, product_bias: tl.tensor, residual: tl.tensor,
    residual_frames: tl.int32, frames: tl.int32, height: tl.int32, width: tl.int32, blocks: tl.int32,
    out: tl.tensor, sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes so many `blocks` in each program of the grid (pixels, sample, tile). The sizes are the result's."""
    channels: tl.constexpr = config.channels
    count: tl.constexpr = config.m if config.m else 1
    sample, tile, tiles = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    parts, size = (part0, part1, part2, part3, part4, part5), height * width * channels
    channel = tl.arange(0, config.block_channels)[None, :]
    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    total_square, peak = total, total

    for step in range(blocks):
        pixel = (tl.program_id(0) * blocks + step) * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
        offsets, inside = pixel * channels + channel, (pixel < height * width) & (channel < channels)
        part_offsets, part_size = offsets, size
        if (
            config.upsample
        ):  # The four kernels' results lie side by side in the channels, with a row and column to spare.
            row, column, part_width = pixel // width, pixel % width, width // 2 + 1
            part_pixel = (row + 1) // 2 * part_width + (column + 1) // 2
            part_offsets = (4 * part_pixel + 2 * (row % 2) + column % 2) * channels + channel
            part_size = (height // 2 + 1) * part_width * 4 * channels
        products, skips = (), ()
        for i in tl.static_range(config.parts):
            products += (read(parts[i], tile, tiles, part_size, part_offsets, inside),)
        for i in tl.static_range(count):
            skips += (read(residual, tile * count + i, residual_frames, size, offsets, inside),)
        scale, bias = per_channel(product_scale, channel, inside), per_channel(product_bias, channel, inside)
        for i in tl.static_range(count):
            frame = tile * count + i
            y = combine(config.output_transform, i, products) * scale + bias + skips[i]
            rounded, exists = y.to(out.dtype.element_ty), inside & (frame < frames)
            tl.store(frame_at(out, sample * frames + frame, size) + offsets, rounded, exists)
            if config.needs_moments:
                y = tl.where(exists, rounded.to(tl.float32), 0)
                total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))

    if config.needs_moments:
        program = (sample * tiles + tile) * tl.num_programs(0) + tl.program_id(0)
        place = program * channels + channel
        write_moments((sums, squares, peaks), (total, total_square, peak), place, channel < channels)


@triton.jit
def take_moments(
    x: tl.tensor, pixels: tl.int32, vectors: tl.int32, steps: tl.int32,
    sums: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the moments of another kernel's result, on a grid of (slice of channels, sample, group of pixels).

    The programs sweep it from its end, which is still in the L2 cache, and so leave its start there for the next pass.
    """
    channels, sample, group = 8 * vectors, tl.program_id(1), tl.program_id(2)
    channel = tl.program_id(0) * config.block_channels + tl.arange(0, config.block_channels)[None, :]
    pixel = tl.arange(0, config.block_pixels)[:, None]
    x = frame_at(x, sample, tl.cast(pixels, tl.int64) * channels) + (pixel * channels + channel)
    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    total_square, peak = total, total

    for step in range(steps):
        blocks = ()  # type: tl.tuple
        for i in tl.static_range(config.loads):
            first = (((steps - 1 - step) * tl.num_programs(2) + group) * config.loads + i) * config.block_pixels
            blocks += (tl.load(frame_at(x, first, channels), (first + pixel < pixels) & (channel < channels), other=0),)
        for i in tl.static_range(config.loads):
            y = blocks[i].to(tl.float32)
            total, total_square, peak = total + y, total_square + y * y, tl.maximum(peak, tl.abs(y))

    place = (sample * tl.num_programs(2) + group) * channels + channel
    write_moments((sums, squares, peaks), (total, total_square, peak), place, channel < channels)


def finish(problem: Problem, products: Products, residual: Video | None) -> tuple[Video, Moments | None]:
    """Returns the convolution's result, and its moments if the problem asks for them."""
    batch, frames, height, width = problem.out_positions
    parts, tiles = products.parts, products.parts[0].shape[1]
    config = EpilogueConfig(max(0, len(parts) - 2), problem.out_channels, problem.upsample, problem.needs_moments)
    # A program's moments take as much room as six pixels, so it covers many, as long as the GPU stays full.
    share = batch * frames * height * width // (_PROGRAMS_PER_CORE * problem.target.cores)
    pixels = min(max(share, 16), 256) if config.needs_moments else 1
    blocks = math.ceil(pixels / (config.block_pixels * max(1, config.m)))
    grid = math.ceil(height * width / (config.block_pixels * blocks)), batch, tiles
    inputs = {f"part{i}": part for i, part in enumerate(parts)} | {"frames": frames, "blocks": blocks}
    # No residual is one of no frames, so that a block's two layers share a kernel.
    skip = {"residual": jnp.zeros(1, problem.dtype) if residual is None else residual.astype(problem.dtype)}
    sizes = {"residual_frames": count_frames(residual), "height": height, "width": width}
    inputs |= {"product_scale": products.scale, "product_bias": products.bias} | skip | sizes
    partial = (
        jax.ShapeDtypeStruct((batch, tiles, grid[0], 1, config.channels), jnp.float32) if config.needs_moments else None
    )
    out = jax.ShapeDtypeStruct((batch, frames, height, width, config.channels), problem.dtype)
    outputs = {"out": out, **dict.fromkeys(Moments._fields, partial)}
    results = triton_launch.launch(finish_convolution, problem.target, grid, inputs, outputs, config=config)
    y = results.pop("out")
    return y, Moments(**results).merged_at_once() if config.needs_moments else None


def measure(target: Target, x: Video) -> Moments:
    """Returns the moments of a video whose channels are a multiple of eight."""
    config, (batch, *cells, channels) = MomentsConfig(), x.shape
    slices, pixels, stride = (
        math.ceil(channels / config.block_channels),
        math.prod(cells),
        config.loads * config.block_pixels,
    )
    steps = math.ceil(batch * slices * pixels / (stride * _MOMENT_PROGRAMS_PER_CORE * target.cores))
    groups = math.ceil(pixels / (stride * steps))
    inputs: dict[str, Any] = {"x": x, "pixels": pixels, "vectors": channels // 8, "steps": steps}
    outputs = dict.fromkeys(Moments._fields, jax.ShapeDtypeStruct((batch, groups, 1, 1, channels), jnp.float32))
    results = triton_launch.launch(take_moments, target, (slices, batch, groups), inputs, outputs, config=config)
    return Moments(**results).merged_at_once()
