"""Convolves float32 activations with float16 operands, which are scaled by powers of two so that nothing overflows.

Each filter is scaled until the magnitudes of its weights add up to at most 1, so no result is larger than the largest
input. The input is scaled by its measured peak, unless a norm has just bounded it. Any back end's float16 method then
multiplies the two, and the scales, the bias and the residual are applied in float32.

The float32 result is seldom written. Its fusion hints name the float16 array that it is made from, which the next
kernel reads instead, and XLA fuses the conversion into any other reader.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, Moments, PerChannel, Video
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights, activate, next_history
from jaxvae.kernels.conv.winograd import power_of_two

_PEAK = 2.0**15
"""The largest power of two in float16. It leaves room for filters whose weights were all rounded up."""


def reads_latents(problem: Problem) -> bool:
    """Returns whether this is one of a decoder's first layers, which take little time in float32.

    Each rounding of SDXL's latents to float16 moves its pixels almost as far as rounding all its weights does.
    """
    return problem.in_channels <= 32 and (problem.taps == (1, 1, 1) or problem.out_channels >= 256)


def in_float16(problem: Problem) -> Problem:
    """Returns the bare product that is left to a back end."""
    return dataclasses.replace(
        problem,
        dtype=jnp.dtype(jnp.float16),
        scales_to_float16=False,
        norm=None,
        normed=False,
        next_norm=None,
        next_kernel_shape=None,
        keep_raw=True,
        has_interior=False,
        fuses_relu=False,
    )


@dataclasses.dataclass(frozen=True)
class Scaled:
    problem: Problem
    multiply: Method
    """A method for `in_float16(problem)`."""

    def pack(self, weights: Weights) -> tuple[PyTree, PerChannel, PerChannel, jax.Array | None]:
        kernel = weights.kernel.astype(jnp.float32)
        scale = power_of_two(1.0, jnp.abs(kernel).sum((0, 1, 2, 3), keepdims=True))
        bias = jnp.zeros_like(scale) if weights.bias is None else weights.bias.reshape(scale.shape).astype(scale.dtype)
        return self.multiply.pack(Weights(kernel * scale)), 1 / scale, bias, weights.gain

    def run(self, operands: Operands, packed: tuple[PyTree, PerChannel, PerChannel, jax.Array | None]) -> Result:
        problem, (filters, scale, bias, gain) = self.problem, packed
        x = activate(problem, operands.x, gain)
        videos = [x, operands.history, operands.above, operands.below]
        hints, input_scale = FusionHints(), jnp.ones((len(x), 1, 1, 1, 1), jnp.float32)
        if problem.bounded:
            source = operands.hints.source
            is_readable = isinstance(source, Affine) and source.raw.dtype == jnp.float16 and not problem.has_interior
            hints = FusionHints(source if is_readable else None, operands.hints.bound)
        else:
            peaks = [jnp.abs(video).max((1, 2, 3, 4), keepdims=True) for video in videos if video is not None]
            input_scale = power_of_two(_PEAK, jnp.stack(peaks).max(0))
        halves = jax.tree.map(lambda video: (video * input_scale).astype(jnp.float16), videos)
        products = self.multiply.run(Operands(*halves)._replace(hints=hints), filters)
        assert products.raw is not None
        result = Affine(products.raw, scale / input_scale, bias, silu=False)
        y, hints = _widened(result), FusionHints()
        if operands.residual is not None:
            y = y + operands.residual
            if problem.needs_moments:
                y, hints = _narrowed(y)
        elif problem.needs_moments:
            moments = products.hints.moments or Moments.of(products.raw)
            hints = FusionHints(result, moments=_moments_of(result, moments))
        return Result(y, None, next_history(operands.history, x), hints)


def _widened(y: Affine) -> Video:
    return y.raw.astype(jnp.float32) * y.scale + y.shift


def _narrowed(y: Video) -> tuple[Video, FusionHints]:
    """Rounds a video to scaled float16, so that its readers move half as many bytes."""
    moments = Moments.of(y)
    scale = power_of_two(_PEAK, moments.peaks)
    raw = lax.optimization_barrier((y * scale).astype(jnp.float16))  # Or XLA would also write `y` for some readers.
    source = Affine(raw, 1 / scale, jnp.zeros_like(scale), silu=False)
    return _widened(source), FusionHints(source, moments=moments)


def _moments_of(y: Affine, of_raw: Moments) -> Moments:
    sums, squares, peaks = of_raw.merged()
    count, scale, shift = math.prod(y.raw.shape[1:4]), y.scale, y.shift
    sums, squares = sums * scale, squares * scale * scale
    return Moments(sums + count * shift, squares + shift * (2 * sums + count * shift), peaks * scale + jnp.abs(shift))
