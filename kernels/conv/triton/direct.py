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
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import upsampling
from jaxvae.kernels.conv.problem import (
    Operands,
    Problem,
    Result,
    Weights,
    activate,
    next_history,
    stacked,
    stacked_kernel,
    widen,
)
from jaxvae.kernels.conv.triton.blocks import VECTOR, frame_at
from jaxvae.kernels.conv.triton.two_axes import Transformed

Pictures = Float[Array, "picture height width channels"]
Filters = Float[Array, "bank row_taps column_taps in_channels out_channels"]


@dataclasses.dataclass(frozen=True)
class GemmConfig:
    """The config of a program that multiplies (pixels, depth) by (depth, channels), with `stages` loads in flight."""

    block_pixels: int = 128
    block_channels: int = 128
    depth: int = 32
    stages: int = 4
    warps: int = 4
    fuses_relu: bool = False


_WITH_RELU = GemmConfig(block_channels=64, depth=64, stages=3, fuses_relu=True)
"""The config for a layer of up to 64 channels that ends in a ReLU."""


def can_multiply(problem: Problem) -> bool:
    """Returns whether Triton would use tensor cores, which it does in half precision from the A100 on."""
    return problem.is_half and problem.target.capability >= (8, 0)


def _fits(problem: Problem) -> bool:
    pixels, widest = math.prod(problem.out_positions[2:]), max(problem.in_channels, problem.out_channels)
    return can_multiply(problem) and problem.taps[0] * widest * pixels < 2**30


@dataclasses.dataclass(frozen=True)
class ImplicitGemm:
    """A method for layers that take less time in a whole clip than a kernel of their own would take to compile.

    It also takes up to 64 channels before a ReLU, where the pass that it spares outweighs cuDNN's quicker products.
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

    def pack(self, weights: Weights) -> Weights:
        problem, kernel = self.problem, stacked_kernel(weights.kernel)
        if problem.upsample:
            kernel = upsampling.fold_kernel(kernel)
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[1:4], 4, -1), 3, 0)
        kernel = _aligned(_aligned(kernel.astype(problem.dtype)).swapaxes(3, 4)).swapaxes(3, 4)
        bias = jnp.zeros(problem.out_channels) if weights.bias is None else weights.bias
        return Weights(kernel, _aligned(bias.astype(jnp.float32)), weights.gain)

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, residual = self.problem, operands.residual
        x = activate(problem, operands.x, packed.gain)
        y = _convolve(
            problem.target,
            jax.lax.collapse(_aligned(stacked(problem, operands, x)), 0, 2),
            packed.kernel,
            (problem.padding[1][0], problem.padding[2][0]),
            problem.positions[2:],
            bias=packed.bias,
            residual=None if residual is None else jax.lax.collapse(_aligned(residual.astype(x.dtype)), 0, 2),
            upsample=problem.upsample,
            fuses_relu=self.fuses_relu,
        )
        raw = y[..., : problem.out_channels].reshape(*problem.out_positions, -1)
        return Result(raw, None, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class TritonRows:
    """Computes the products of a video that Winograd has transformed along time and columns."""

    problem: Problem

    def pack(self, filters: jax.Array) -> Filters:
        return filters[:, :, None]

    def __call__(self, inputs: Transformed, filters: Filters) -> Transformed:
        size = self.problem.positions[2], inputs.shape[2]
        return _convolve(self.problem.target, inputs, filters, (self.problem.padding[1][0], 0), size, banked=True)


def _convolve(
    target: Target,
    x: Pictures,
    filters: Filters,
    border: tuple[int, int],
    size: tuple[int, ...],
    *,
    bias: jax.Array | None = None,
    residual: Pictures | None = None,
    upsample: bool = False,
    banked: bool = False,
    fuses_relu: bool = False,
) -> Pictures:
    """Launches the kernel for a result of `size` before upsampling. Each phase or, if `banked`, picture has a bank."""
    # Tensor memory's sums pass through registers all at once, which four warps cannot hold.
    config = _WITH_RELU if fuses_relu else GemmConfig(warps=8 if target.capability[0] == 10 else 4)
    channels, factor = filters.shape[4], 2 if upsample else 1
    inputs: dict[str, Any] = {
        "x": x,
        "filters": filters,
        "bias": jnp.zeros(channels, jnp.float32) if bias is None else bias,
        "residual": jnp.zeros(1, x.dtype) if residual is None else residual,
        **dict(zip(("height", "width", "top", "left"), (*x.shape[1:3], *border), strict=True)),
        **dict(zip(("out_height", "out_width", "row_taps", "column_taps"), (*size, *filters.shape[1:3]), strict=True)),
        "vectors": x.shape[3] // VECTOR,
        "out_vectors": channels // VECTOR,
        "residual_vectors": 0 if residual is None else channels // VECTOR,
        "banked": int(banked),
    }
    blocks = math.ceil(math.prod(size) / config.block_pixels) * math.ceil(channels / config.block_channels)
    outputs = {"out": jax.ShapeDtypeStruct((len(x), factor * size[0], factor * size[1], channels), x.dtype)}
    grid = blocks, len(x), factor**2
    return triton_launch.launch(convolve_pictures, target, grid, inputs, outputs, config=config)["out"]


def _aligned(x: jax.Array) -> jax.Array:
    return widen(x, x.shape[-1] + -x.shape[-1] % VECTOR)


@triton.jit
def convolve_pictures(
    x: tl.tensor, filters: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    height: tl.int32, width: tl.int32, vectors: tl.int32, top: tl.int32, left: tl.int32,
    out_height: tl.int32, out_width: tl.int32, out_vectors: tl.int32, residual_vectors: tl.int32,
    row_taps: tl.int32, column_taps: tl.int32, banked: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves pictures on a grid of (blocks of pixels and channels, picture, phase).

    There is one phase, or else the four of a folded upsampling, whose results are interleaved. Each phase has filters
    of its own, and so has each picture if they are `banked`.
    """
    channels, out_channels = 8 * vectors, 8 * out_vectors
    picture, phase, factor = tl.program_id(1), tl.program_id(2), tl.where(tl.num_programs(2) > 1, 2, 1)
    slices, parts = tl.cdiv(out_channels, config.block_channels), tl.cdiv(channels, config.depth)
    pixel = tl.program_id(0) // slices * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
    out_channel = tl.program_id(0) % slices * config.block_channels + tl.arange(0, config.block_channels)[None, :]
    out_row, out_column, depth = pixel // out_width, pixel % out_width, tl.arange(0, config.depth)
    row, column = out_row + phase // 2 - top, out_column + phase % 2 - left
    x = frame_at(x, picture, height * width * channels) + (row * width + column) * channels + depth[None, :]
    filters = frame_at(filters, picture * banked + phase, row_taps * column_taps * channels * out_channels)
    filters += depth[:, None] * out_channels + out_channel

    total = tl.zeros((config.block_pixels, config.block_channels), tl.float32)
    for step in tl.range(row_taps * column_taps * ((8 * vectors - 1) // config.depth + 1), num_stages=config.stages):
        tap, first = step // parts, step % parts * config.depth
        down, right = tap // column_taps, tap % column_taps
        inside = (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
        is_channel = first + depth < channels
        pixels = tl.load(x + ((down * width + right) * channels + first), inside & is_channel[None, :], other=0)
        wanted = is_channel[:, None] & (out_channel < out_channels)
        total = tl.dot(pixels, tl.load(filters + (tap * channels + first) * out_channels, wanted, other=0), total)

    out_pixel = (out_row * factor + phase // 2) * out_width * factor + out_column * factor + phase % 2
    size, offsets = out_height * out_width * factor * factor * out_channels, out_pixel * out_channels + out_channel
    total += tl.load(bias + out_channel, out_channel < out_channels, other=0)
    has_skip = (out_row < out_height) & (out_channel < 8 * residual_vectors)
    total += tl.load(frame_at(residual, picture, size) + offsets, has_skip, other=0).to(tl.float32)
    if config.fuses_relu:
        total = tl.maximum(total, 0, tl.PropagateNan.ALL)
    tl.store(frame_at(out, picture, size) + offsets, total, (out_row < out_height) & (out_channel < out_channels))
