"""The back end for any device: XLA's own convolutions, formulated so that they stay fast inside a caller's `jit`.

On a GPU, XLA runs a 3-D convolution channels-first and transposes around it, while 2-D convolutions are spared.
So time is taken out of the convolution: by Winograd where it applies, else by moving the taps into the channels.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.conv import upsampling, winograd
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import (
    Method,
    Operands,
    Padding,
    Problem,
    Result,
    Weights,
    activate,
    finish,
    join,
    next_history,
    stacked_kernel,
)

MAX_ELEMENTS = 2**31 - 1
"""cuDNN indexes with 32 bits, so a larger tensor is convolved in slices."""

_WINOGRAD_MIN_CHANNELS = 64


def plan(problem: Problem) -> Method:
    """Chooses Winograd from 64 channels on; else, off the TPU, the narrow method for up to 5 output channels."""
    m = winograd.frames_per_tile(problem)
    if m and min(problem.in_channels, problem.out_channels) >= _WINOGRAD_MIN_CHANNELS:
        return XlaWinograd(problem, m)
    narrow = problem.taps[0] > 1 and problem.taps[0] * problem.out_channels <= min(problem.in_channels // 2, 16)
    if narrow and problem.is_dense and not problem.upsample and problem.target.platform != "tpu":
        return XlaNarrow(problem)
    return XlaDirect(problem)


@dataclasses.dataclass(frozen=True)
class XlaDirect:
    """One convolution: 3-D on a TPU or with groups, and otherwise 2-D, with the time taps stacked as channels."""

    problem: Problem

    def pack(self, weights: Weights) -> Weights:
        kernel = weights.kernel
        if self.problem.upsample:
            kernel = upsampling.fold_kernel(kernel)
            kernel = kernel.reshape(*kernel.shape[:4], -1)
        if self._stacks_taps:
            kernel = stacked_kernel(kernel)
        return weights._replace(kernel=_laid_out(self.problem, kernel.astype(self.problem.dtype)))

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem = self.problem
        x = activate(problem, operands.x, packed.gain)
        y = convolve(problem, _picture(problem, operands, x), packed.kernel, stack=self._stacks_taps)
        history, bias = next_history(operands.history, x), packed.bias
        if problem.taps[1:] == (1, 1) and operands.residual is None and bias is not None and bias.dtype == y.dtype:
            # With no conversion between them, XLA has cuBLAS add the bias, which spares a pass and a rounding.
            y, bias = y + lax.broadcast_to_rank(bias, y.ndim), None
        if problem.target.platform == "gpu" and history is not None:
            y, history = lax.optimization_barrier((y, history))  # Or XLA keeps all of `x` until the chunk's end
        y = upsampling.interleave(y) if problem.upsample else y
        return Result(finish(y, bias, operands.residual, x.dtype), None, history)

    @property
    def _stacks_taps(self) -> bool:
        return self.problem.target.platform != "tpu" and self.problem.groups == 1


@dataclasses.dataclass(frozen=True)
class XlaNarrow:
    """A method for a last layer of a few channels, whose time taps become output channels: a frame is read once."""

    problem: Problem

    def pack(self, weights: Weights) -> Weights:
        kernel = jnp.concatenate(jnp.unstack(weights.kernel), 3)[None]
        return weights._replace(kernel=_laid_out(self.problem, kernel.astype(self.problem.dtype)))

    def run(self, operands: Operands, packed: Weights) -> Result:
        x = activate(self.problem, operands.x, packed.gain)
        y = self.add_taps(_picture(self.problem, operands, x), packed, operands.residual)
        return Result(y, None, next_history(operands.history, x))

    def add_taps(self, picture: jax.Array, packed: Weights, residual: jax.Array | None) -> jax.Array:
        problem, taps = self.problem, self.problem.taps[0]
        parts = convolve(problem, picture, packed.kernel)
        parts = parts.astype(jnp.promote_types(picture.dtype, jnp.float32))
        first, *rest = (part[:, i : i + problem.positions[1]] for i, part in enumerate(jnp.split(parts, taps, 4)))
        return finish(sum(rest, first), packed.bias, residual, picture.dtype)


@dataclasses.dataclass(frozen=True)
class XlaWinograd:
    problem: Problem
    m: int

    def pack(self, weights: Weights) -> tuple[winograd.Packed, list[jax.Array]]:
        filters, packed = winograd.pack(self.problem, (self.m, 0, 0), weights)
        # The barrier keeps XLA from compiling a transpose for each product.
        banks = lax.optimization_barrier(jax.vmap(lambda bank: _laid_out(self.problem, bank[None]))(filters))
        return packed, list(jnp.unstack(banks))

    def run(self, operands: Operands, packed: tuple[winograd.Packed, list[jax.Array]]) -> Result:
        problem, (weights, filters) = self.problem, packed
        weights = winograd.for_operands((self.m, 0, 0), weights, operands)
        x = activate(problem, operands.x, weights.gain, apart=True)  # Or XLA repeats the norm for every product
        inputs = winograd.transform_inputs(
            _picture(problem, operands, x), self.m, weights.input_scale, filters[0].dtype
        )
        products = [convolve(problem, v, u) for v, u in zip(inputs, filters, strict=True)]
        y = winograd.transform_outputs(products, problem.positions[1], weights, operands.residual, x.dtype)
        return Result(y, None, next_history(operands.history, x))


def _picture(problem: Problem, operands: Operands, x: jax.Array) -> jax.Array:
    """Returns `x` with its history, its halos and the padding in time."""
    history = operands.history
    if history is not None and problem.strides[0] > 1 and problem.target.platform == "gpu":
        # Before strided slices XLA would write a concatenation out, and slowly. Padding it fuses with them.
        video = _pad_time(history, 0, x.shape[1]) + _pad_time(x, history.shape[1], 0)
    else:
        video = join(1, history, x)
    picture = join(2, operands.above, video, operands.below)
    return _pad_time(picture, *problem.padding[0])


def _pad_time(video: jax.Array, before: int, after: int) -> jax.Array:
    return jnp.pad(video, ((0, 0), (before, after), (0, 0), (0, 0), (0, 0)))


def _laid_out(problem: Problem, kernel: jax.Array) -> jax.Array:
    """Puts the output channels first on a GPU, as cuDNN wants. XLA would repeat that transpose in every step."""
    return jnp.moveaxis(kernel, 4, 0) if problem.target.platform == "gpu" else kernel


def convolve(problem: Problem, x: jax.Array, packed_kernel: jax.Array, *, stack: bool = False) -> jax.Array:
    """Convolves an `x` that is padded in time only. With `stack`, it first moves the time taps into the channels."""
    kernel = jnp.moveaxis(packed_kernel, 0, 4) if problem.target.platform == "gpu" else packed_kernel
    return _in_slices(problem, x, kernel, stack=stack)


def _in_slices(problem: Problem, x: jax.Array, kernel: jax.Array, *, stack: bool) -> jax.Array:
    """Halves batch, then time, until every tensor is small enough."""
    taps = problem.taps[0] if stack else kernel.shape[0]
    stride, reach = problem.strides[0], (taps - 1) * problem.dilation[0] + 1
    batch, frames = x.shape[0], (x.shape[1] - reach) // stride + 1
    area = math.prod(size + sum(padding) for size, padding in zip(x.shape[2:4], problem.padding[1:], strict=True))
    per_position = max(x.shape[1] * x.shape[4], frames * kernel.shape[3] * problem.groups, frames * kernel.shape[4])
    if batch * area * per_position <= MAX_ELEMENTS:
        if stack:
            starts = range(0, reach, problem.dilation[0])
            x = jnp.concatenate([lax.slice_in_dim(x, i, i + (frames - 1) * stride + 1, stride, 1) for i in starts], 4)
        return _at_once(problem, x, kernel, time_stride=1 if stack else stride)
    if batch > 1:
        axis, halves = 0, (x[: batch // 2], x[batch // 2 :])
    elif frames > 1:
        axis, halves = 1, (x[:, : (frames // 2 - 1) * stride + reach], x[:, frames // 2 * stride :])
    else:
        raise ValueError(
            f"One frame of {x.shape[2]}x{x.shape[3]} with {x.shape[4]} channels passes the limit of {MAX_ELEMENTS} "
            "elements in a convolution. Split the height or width over a mesh."
        )
    return jnp.concatenate([_in_slices(problem, half, kernel, stack=stack) for half in halves], axis)


def _at_once(problem: Problem, x: jax.Array, kernel: jax.Array, time_stride: int) -> jax.Array:
    def conv(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Padding, space: str) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            strides,
            padding,
            rhs_dilation=problem.dilation[-len(space) :],
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=problem.groups,
            precision=problem.precision,
        )

    if problem.is_half and problem.target.platform == "cpu":
        # A CPU widens the operands anyway; keeping the result wide spares a rounding before the bias.
        x, kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)
    if kernel.shape[0] > 1 or time_stride > 1:
        return conv(x, kernel, (time_stride, *problem.strides[1:]), ((0, 0), *problem.padding[1:]), "DHW")
    if kernel.shape[1:3] == problem.strides[1:] == (1, 1) and problem.groups == 1:
        x = jnp.pad(x, ((0, 0), (0, 0), *problem.padding[1:], (0, 0)))
        return jnp.dot(x, kernel[0, 0, 0], precision=problem.precision)

    def flat(images: jax.Array, kernel: jax.Array) -> jax.Array:
        strides, padding = problem.strides[1:], problem.padding[1:]
        if problem.target.platform == "gpu" and strides == (2, 2) and padding == ((0, 1), (0, 1)):
            # cuDNN pads both sides alike, so XLA would copy the input. A wider border only adds results to drop.
            rows, columns = problem.positions[2:]
            return conv(images, kernel, strides, ((2, 2), (2, 2)), "HW")[:, 1 : rows + 1, 1 : columns + 1]
        return conv(images, kernel, strides, padding, "HW")

    op = _differentiated_as_product(flat, problem) if problem.target.platform == "cpu" else flat
    y = op(x.reshape(-1, *x.shape[2:]), kernel[0])
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _differentiated_as_product(conv: Callable[..., jax.Array], problem: Problem) -> Callable[..., jax.Array]:
    """Returns `conv(images, kernel)` with the derivatives of the same thing written as patches times a matrix.

    XLA's CPU compiler brings convolutions into the layout of its fast routine only outside loops. The transposed ones
    of a backward pass over chunks miss it and run some thirty times slower. Matrix products have no such problem.
    """
    # With few channels the slow routine takes less time than the longer program takes to compile.
    if problem.groups > 1 or problem.in_channels * problem.out_channels <= 256:
        return conv

    @jax.checkpoint
    def as_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), *problem.padding[1:], (0, 0)))
        for axis in (2, 1):
            taps, step, stride = kernel.shape[axis - 1], problem.dilation[axis], problem.strides[axis]
            length = x.shape[axis] - (taps - 1) * step
            starts = range(0, taps * step, step)
            x = jnp.concatenate([lax.slice_in_dim(x, i, i + length, stride, axis) for i in starts], 3)
        return jnp.dot(x, kernel.reshape(-1, kernel.shape[3]), precision=problem.precision)

    def derivative(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        return op(*primals), jax.jvp(as_product, primals, tangents)[1]

    op: jax.custom_jvp[jax.Array] = jax.custom_jvp(conv)
    op.defjvp(derivative)
    return op


class _Xla(BackEnd):
    name = "xla"

    def plan(self, problem: Problem) -> Method:
        return plan(problem)


XLA = _Xla()
