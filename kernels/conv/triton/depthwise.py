"""A depthwise convolution, with a SiLU before it and a SiLU or SwiGLU after it, in one pass over memory.

Each thread walks down a strip of columns for a few channels, with their filters in its registers. It reads a row once,
and adds it to the sums of all the rows of results that it reaches.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.conv.pointwise import Pointwise, swiglu
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, finish, next_history, stacked
from jaxvae.kernels.conv.triton.blocks import WARP, frame_at, silu_of_twice
from jaxvae.kernels.conv.triton.tile_kernels import unstack
from jaxvae.kernels.conv.xla import XlaDirect

_PROGRAMS_PER_CORE = 32
_LEAST_ROWS = 8
"""A walk starts with rows that another has read, which a shorter one would not repay."""


@dataclasses.dataclass(frozen=True)
class DepthwiseConfig:
    """The config of a program that reads rows of eight columns, for a slice of the channels, so many `stages` ahead."""

    taps: int
    silu_before: bool
    silu_after: bool
    gates: bool
    vector: int = 2
    """The channels that a thread holds, in each half if it gates."""
    warps: int = 1
    stages: int = 3

    @property
    def block_channels(self) -> int:
        return self.vector * WARP * self.warps

    @property
    def columns(self) -> int:
        """The columns of results."""
        return 9 - self.taps


@dataclasses.dataclass(frozen=True)
class Depthwise:
    problem: Problem
    config: DepthwiseConfig
    rows: int
    """The rows of results in one program."""

    @classmethod
    def of(cls, problem: Problem, pointwise: Pointwise) -> "Depthwise":
        after, (batch, frames, height, width) = pointwise.after, problem.positions
        config = DepthwiseConfig(problem.taps[1], pointwise.silu_before, after == "silu", after == "swiglu")
        slices = math.ceil(pointwise.out_channels(problem.out_channels) / config.block_channels)
        strips = batch * frames * slices * math.ceil(width / config.columns)
        walks = math.ceil(_PROGRAMS_PER_CORE * problem.target.cores / strips)
        return cls(problem, config, max(math.ceil(height / walks), _LEAST_ROWS))

    def pack(self, weights: Weights) -> Weights:
        return Weights(weights.kernel.astype(self.problem.dtype), weights.bias)

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, config, x = self.problem, self.config, stacked(self.problem, operands, operands.x)
        (batch, frames, height, width), channels = problem.positions, problem.out_channels // (1 + config.gates)
        inputs: dict[str, Any] = {
            **{"x": x, "filters": packed.kernel, "bias": packed.kernel if packed.bias is None else packed.bias},
            **{"height": x.shape[2], "width": x.shape[3], "top": problem.padding[1][0], "left": problem.padding[2][0]},
            **{"out_height": height, "out_width": width, "vectors": channels // config.vector, "rows": self.rows},
            "has_bias": int(packed.bias is not None),
        }
        strips = math.ceil(channels / config.block_channels) * math.ceil(width / config.columns)
        grid = strips, math.ceil(height / self.rows), batch * frames
        outputs = {"out": jax.ShapeDtypeStruct((*problem.positions, channels), x.dtype)}
        y = triton_launch.launch(convolve_depthwise, problem.target, grid, inputs, outputs, config=config)["out"]
        return Result(finish(y, None, operands.residual, x.dtype), None, next_history(operands.history, operands.x))


def trial(device: jax.Device) -> None:
    """Raises an `ArithmeticError` unless a gated convolution of random arrays agrees with XLA's."""
    problem = Problem((1, 1, 10, 8), (1, 3, 3, 1, 32), jnp.dtype(jnp.float16), Target.of(device), groups=32)
    ours, theirs = Depthwise.of(problem, Pointwise(True, "swiglu")), XlaDirect(problem)

    def by_kernel(operands: Operands, weights: Weights) -> jax.Array | None:
        return ours.run(Operands(operands.x), ours.pack(weights)).raw

    def by_xla(operands: Operands, weights: Weights) -> jax.Array:
        y: Any = theirs.run(Operands(jax.nn.silu(operands.x)), theirs.pack(weights)).raw
        return swiglu(y)

    arrays = self_check.random_arrays(problem)
    self_check.compare("a depthwise convolution", *self_check.results((by_kernel, by_xla), arrays, device))


@triton.jit
def convolve_depthwise(
    x: tl.tensor, filters: tl.tensor, bias: tl.tensor, has_bias: tl.int32,
    height: tl.int32, width: tl.int32, top: tl.int32, left: tl.int32,
    out_height: tl.int32, out_width: tl.int32, vectors: tl.int32, rows: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves pictures on a grid of (strip of columns and slice of channels, so many `rows`, picture).

    The result's channels are counted in a thread's `vectors`, so the compiler knows of just that alignment.
    """
    out_channels = config.vector * vectors
    channels, slices = (2 if config.gates else 1) * out_channels, tl.cdiv(out_channels, config.block_channels)
    channel = tl.program_id(0) % slices * config.block_channels + tl.arange(0, config.block_channels)[:, None, None]
    first_row, first_column = tl.program_id(1) * rows, tl.program_id(0) // slices * config.columns
    is_channel, column = channel < out_channels, first_column - left + tl.arange(0, 8)[None, None, :]
    x = frame_at(x, tl.program_id(2), height * width * channels) + (column * channels + channel)
    out = frame_at(out, tl.program_id(2), out_height * out_width * out_channels) + channel
    is_inside = is_channel & (column >= 0) & (column < width)

    weights, sums = _start(filters + channel, bias + channel, has_bias, channels, is_channel, config)
    gate_weights, gate_sums = weights, sums
    if config.gates:
        second = channel + out_channels
        gate_weights, gate_sums = _start(filters + second, bias + second, has_bias, channels, is_channel, config)

    for step in tl.range(tl.minimum(rows, out_height - first_row) + config.taps - 1, num_stages=config.stages):
        row, out_row = first_row + step - top, first_row + step + 1 - config.taps
        pixels, exists = x + row * width * channels, is_inside & ((row >= 0) & (row < height))
        results, sums = _add_row(tl.load(pixels, exists, other=0), weights, sums, config)
        if config.gates:
            gates, gate_sums = _add_row(
                tl.load(pixels + out_channels, exists, other=0), gate_weights, gate_sums, config
            )
        for i in tl.static_range(config.columns):
            y = results[i]
            if config.gates:
                y *= silu_of_twice(0.5 * gates[i])
            if config.silu_after:
                y = silu_of_twice(0.5 * y)
            is_due = (out_row >= first_row) & (first_column + i < out_width)
            tl.store(out + (out_row * out_width + first_column + i) * out_channels, y, is_channel & is_due)


@triton.jit
def _start(
    filters: tl.tensor, bias: tl.tensor, has_bias: tl.tensor, channels: tl.tensor, is_channel: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the filters row by row and then the bias, and zeros for the sums of the unfinished rows."""
    tap, weights, sums = tl.arange(0, 8)[None, None, :], (), ()
    for i in tl.static_range(config.taps):
        row = tl.load(filters + (i * config.taps + tap) * channels, is_channel & (tap < config.taps), other=0)
        weights += (unstack(row.to(tl.float32)),)
    weights += (tl.load(bias, is_channel & (has_bias != 0), other=0).to(tl.float32),)
    for _ in tl.static_range((config.taps - 1) * config.columns):
        sums += (tl.zeros(is_channel.shape, tl.float32),)
    return weights, sums


@triton.jit
def _add_row(row: tl.tensor, weights: tl.tuple, sums: tl.tuple, config: tl.constexpr) -> tl.tuple:
    """Returns the row of results that this row finishes, and the sums of those that it leaves unfinished."""
    row = row.to(tl.float32)
    if config.silu_before:
        row = silu_of_twice(0.5 * row)
    pixels, finished, unfinished = unstack(row), (), ()
    for i in tl.static_range(config.taps):
        for column in tl.static_range(config.columns):
            total = weights[config.taps] if i == 0 else sums[(i - 1) * config.columns + column]
            for j in tl.static_range(config.taps):
                total += weights[i][j] * pixels[column + j]
            if i == config.taps - 1:
                finished += (total,)
            else:
                unfinished += (total,)
    return finished, unfinished
