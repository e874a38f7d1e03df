"""A convolution as an implicit matrix product in Triton. One compilation serves all sizes, with no tuning."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import MAX_GRID, Target
from jaxvae.kernels.conv import upsampling
from jaxvae.kernels.conv.fusion_hints import FusionHints, Video
from jaxvae.kernels.conv.problem import (
    Operands,
    Problem,
    Result,
    Triple,
    Weights,
    activate,
    count_frames,
    join,
    next_history,
    widen,
)
from jaxvae.kernels.conv.triton import epilogue
from jaxvae.kernels.conv.triton.blocks import VECTOR, frame_at
from jaxvae.kernels.conv.triton.two_axes import Transformed

Filters = Float[Array, "bank time_taps row_taps column_taps in_channels out_channels"]


@dataclasses.dataclass(frozen=True)
class GemmConfig:
    """The config of a program that multiplies (pixels, depth) by (depth, channels), with `stages` loads in flight."""

    block_pixels: int = 128
    block_channels: int = 128
    depth: int = 32
    stages: int = 4
    warps: int = 4
    fuses_relu: bool = False
    copies_border: bool = False
    """Whether a border of one pixel may consist of copies."""


_WITH_RELU = GemmConfig(block_channels=64, depth=64, stages=3, fuses_relu=True)
"""The config for a layer of up to 64 channels that ends in a ReLU."""
_STRIDED_ON_HOPPER = GemmConfig(depth=64, stages=3, copies_border=True)
_INWARD = {"zeros": 0, "replicate": 1, "reflect": 2}
"""How far from a pixel of the border lies the one that it copies."""


def can_multiply(problem: Problem) -> bool:
    """Returns whether Triton would use tensor cores, which it does in half precision from the A100 on."""
    return problem.is_half and problem.target.capability >= (8, 0)


def _fits(problem: Problem) -> bool:
    pixels, widest = math.prod(problem.out_positions[2:]), max(problem.in_channels, problem.out_channels)
    is_small = widest * pixels * math.prod(problem.strides[1:]) < 2**30 and math.prod(problem.positions[:2]) <= MAX_GRID
    return can_multiply(problem) and is_small and math.prod(problem.kernel_shape) < 2**30


def _usual_config(target: Target) -> GemmConfig:
    # Tensor memory's sums pass through registers all at once, which four warps cannot hold.
    return GemmConfig(warps=8 if target.capability[0] == 10 else 4)


@dataclasses.dataclass(frozen=True)
class ImplicitGemm:
    """A method for layers that take less time in a whole clip than a kernel of their own would take to compile.

    It also takes two kinds of layer where the passes that it spares outweigh cuDNN's quicker products: up to 64
    channels before a ReLU, and a strided kernel over several frames, which XLA needs stacked in a copy.
    """

    problem: Problem
    fuses_relu: bool = False

    @staticmethod
    def suits(problem: Problem) -> bool:
        return problem.is_cheap and _fits(problem)

    @staticmethod
    def spares_a_pass(problem: Problem) -> bool:
        is_narrow = max(problem.in_channels, problem.out_channels) <= _WITH_RELU.block_channels
        return problem.fuses_relu and is_narrow and _fits(problem)

    @staticmethod
    def spares_stacking(problem: Problem) -> bool:
        is_wide = min(problem.in_channels, problem.out_channels) >= 64 and problem.out_channels % VECTOR == 0
        has_thin_border = max(map(max, problem.padding)) <= 1  # `_copied` would fill a wider one with pixels.
        return problem.is_strided_3d and is_wide and has_thin_border and not problem.minor and _fits(problem)

    def pack(self, weights: Weights) -> Weights:
        problem, kernel = self.problem, weights.kernel[None]
        if problem.upsample:
            kernel = upsampling.fold_kernel(weights.kernel)
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:4], 4, -1), 4, 0)
        kernel = _aligned(_aligned(kernel.astype(problem.dtype)).swapaxes(4, 5)).swapaxes(4, 5)
        bias = jnp.zeros(problem.out_channels) if weights.bias is None else weights.bias
        return Weights(kernel, _aligned(bias.astype(jnp.float32)), weights.gain)

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, config, interior = self.problem, self._config, operands.hints.interior
        x = activate(problem, operands.x, packed.gain)
        videos, border, inward = (x, operands.history), (problem.padding[1][0], problem.padding[2][0]), 0
        if interior is not None and config.copies_border:
            normed = activate(dataclasses.replace(problem, normed=interior.normed), interior.x, packed.gain)
            margin = problem.padding[1][0] + problem.halos[0]
            videos, border, inward = (normed, interior.history), (margin, margin), _INWARD[interior.border]
        elif any(problem.halos):
            videos = join(2, operands.above, join(1, operands.history, x), operands.below), None
        y = _convolve(
            problem.target,
            config,
            *jax.tree.map(_aligned, videos),
            filters=packed.kernel,
            border=border,
            size=problem.positions[1:],
            strides=problem.strides,
            inward=inward,
            bias=packed.bias,
            residual=None if operands.residual is None else _aligned(operands.residual.astype(x.dtype)),
            upsample=problem.upsample,
        )
        moments = epilogue.measure(problem.target, y) if problem.needs_moments and not problem.is_dense else None
        history = next_history(operands.history, x)
        return Result(y[..., : problem.out_channels], None, history, FusionHints(moments=moments))

    @property
    def _config(self) -> GemmConfig:
        problem, usual = self.problem, _usual_config(self.problem.target)
        if problem.is_dense:
            return _WITH_RELU if self.fuses_relu else usual
        is_hopper = problem.target.architecture == "Hopper"
        return _STRIDED_ON_HOPPER if is_hopper else dataclasses.replace(usual, copies_border=True)


@dataclasses.dataclass(frozen=True)
class TritonRows:
    """Computes the products of a video that Winograd has transformed along time and columns."""

    problem: Problem

    def pack(self, filters: jax.Array) -> Filters:
        return filters[:, None, :, None]

    def __call__(self, inputs: Transformed, filters: Filters) -> Transformed:
        target, border = self.problem.target, (self.problem.padding[1][0], 0)
        size, config = (len(inputs), self.problem.positions[2], inputs.shape[2]), _usual_config(target)
        return _convolve(target, config, inputs[None], None, filters=filters, border=border, size=size, banked=True)[0]


def _convolve(
    target: Target,
    config: GemmConfig,
    x: Video,
    history: Video | None,
    *,
    filters: Filters,
    border: tuple[int, int],
    size: tuple[int, ...],
    strides: Triple = (1, 1, 1),
    inward: int = 0,
    bias: jax.Array | None = None,
    residual: Video | None = None,
    upsample: bool = False,
    banked: bool = False,
) -> Video:
    """Launches the kernel for a result of `size` before upsampling. Each phase or, if `banked`, frame has a bank."""
    channels, factor, nothing = filters.shape[5], 2 if upsample else 1, jnp.zeros(1, x.dtype)
    inputs: dict[str, Any] = {
        "x": x,
        "history": nothing if history is None else history,
        "filters": filters,
        "bias": jnp.zeros(channels, jnp.float32) if bias is None else bias,
        "residual": nothing if residual is None else residual,
        **dict(zip(("past", "frames", "height", "width"), (count_frames(history), *x.shape[1:4]), strict=True)),
        **dict(zip(("top", "left", "inward"), (*border, inward), strict=True)),
        **dict(zip(("out_frames", "out_height", "out_width"), size, strict=True)),
        **dict(zip(("time_taps", "row_taps", "column_taps"), filters.shape[1:4], strict=True)),
        **dict(zip(("time_stride", "row_stride", "column_stride"), strides, strict=True)),
        "vectors": x.shape[4] // VECTOR,
        "out_vectors": channels // VECTOR,
        "residual_vectors": 0 if residual is None else channels // VECTOR,
        "banked": int(banked),
    }
    blocks = math.ceil(math.prod(size[1:]) / config.block_pixels) * math.ceil(channels / config.block_channels)
    outputs = {"out": jax.ShapeDtypeStruct((len(x), size[0], factor * size[1], factor * size[2], channels), x.dtype)}
    grid = blocks, len(x) * size[0], factor**2
    return triton_launch.launch(convolve_pictures, target, grid, inputs, outputs, config=config)["out"]


def _aligned(x: jax.Array) -> jax.Array:
    return widen(x, x.shape[-1] + -x.shape[-1] % VECTOR)


@triton.jit
def convolve_pictures(
    x: tl.tensor, history: tl.tensor, filters: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    past: tl.int32, frames: tl.int32, height: tl.int32, width: tl.int32, vectors: tl.int32,
    top: tl.int32, left: tl.int32, inward: tl.int32,
    out_frames: tl.int32, out_height: tl.int32, out_width: tl.int32, out_vectors: tl.int32, residual_vectors: tl.int32,
    time_taps: tl.int32, row_taps: tl.int32, column_taps: tl.int32,
    time_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32, banked: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves `[history, x]` on a grid of (blocks of pixels and channels, picture of the result, phase).

    There is one phase, or else the four of a folded upsampling, whose results are interleaved. Each phase has filters
    of its own, and so has each picture if they are `banked`. The last frame is repeated as needed.
    """
    channels, out_channels, taps = 8 * vectors, 8 * out_vectors, time_taps * row_taps * column_taps
    picture, phase, factor = tl.program_id(1), tl.program_id(2), tl.where(tl.num_programs(2) > 1, 2, 1)
    slices, parts = tl.cdiv(out_channels, config.block_channels), tl.cdiv(channels, config.depth)
    pixel = tl.program_id(0) // slices * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
    out_channel = tl.program_id(0) % slices * config.block_channels + tl.arange(0, config.block_channels)[None, :]
    out_row, out_column, depth = pixel // out_width, pixel % out_width, tl.arange(0, config.depth)
    row, column = out_row * row_stride + phase // 2 - top, out_column * column_stride + phase % 2 - left
    sample, frame = picture // out_frames, picture % out_frames * time_stride - past
    corners, frame_size = (row * width + column) * channels + depth[None, :], height * width * channels
    filters = frame_at(filters, picture * banked + phase, taps * channels * out_channels)
    filters += depth[:, None] * out_channels + out_channel

    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    part, tap, down, right = 0, 0, 0, 0
    for _ in tl.range(taps * ((8 * vectors - 1) // config.depth + 1), num_stages=config.stages):
        first, tap_row, tap_column = part * config.depth, row + down, column + right
        offsets = corners + ((down * width + right) * channels + first)
        if config.copies_border:
            tap_row, tap_column = _copied(tap_row, height, inward), _copied(tap_column, width, inward)
            offsets = (tap_row * width + tap_column) * channels + (first + depth[None, :])
        index = tl.where(frame < 0, (sample + 1) * past + frame, sample * frames + tl.minimum(frame, frames - 1))
        source = frame_at(tl.where(frame < 0, history, x), index, frame_size)
        inside = (tap_row.to(tl.uint32) < height) & (tap_column.to(tl.uint32) < width)  # Negative ones wrap around.
        is_channel = first + depth < channels
        pixels = tl.load(source + offsets, inside & is_channel[None, :], other=0)
        wanted = is_channel[:, None] & (out_channel < out_channels)
        total = tl.dot(pixels, tl.load(filters + (tap * channels + first) * out_channels, wanted, other=0), total)
        # Counting with carries is quicker than dividing a step's number.
        part, carry = _count(part, 1, parts)
        tap += carry
        right, carry = _count(right, carry, column_taps)
        down, carry = _count(down, carry, row_taps)
        frame += carry

    out_pixel = (out_row * factor + phase // 2) * out_width * factor + out_column * factor + phase % 2
    size, offsets = out_height * out_width * factor * factor * out_channels, out_pixel * out_channels + out_channel
    total += tl.load(bias + out_channel, out_channel < out_channels, other=0)
    has_skip = (out_row < out_height) & (out_channel < 8 * residual_vectors)
    total += tl.load(frame_at(residual, picture, size) + offsets, has_skip, other=0).to(tl.float32)
    if config.fuses_relu:
        total = tl.maximum(total, 0, tl.PropagateNan.ALL)
    tl.store(frame_at(out, picture, size) + offsets, total, (out_row < out_height) & (out_channel < out_channels))


@triton.jit
def _copied(index: tl.tensor, size: tl.tensor, inward: tl.tensor) -> tl.tensor:
    """Moves the rows or columns -1 and `size` so far `inward`, and leaves those between them. It takes no others."""
    return tl.minimum(tl.maximum(index, inward - 2 - index), 2 * size - inward - index)


@triton.jit
def _count(digit: tl.tensor, step: tl.tensor, base: tl.tensor) -> tl.tuple:
    """Adds a `step` of 0 or 1 to a digit, and returns that with its carry."""
    wraps = digit + step == base
    return tl.where(wraps, 0, digit + step), tl.where(wraps, 1, 0)
