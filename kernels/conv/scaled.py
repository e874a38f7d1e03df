"""Convolves float32 activations with float16 operands, which are scaled by powers of two so that nothing overflows.

Any back end's float16 method does the multiplying. Its result is kept in range in one of two ways:

- After an RMS norm, whose gain bounds the input, one scale for the whole layer follows from the weights alone. The
  method then adds the bias as it would in plain float16. It applies the norm too, if that ignores its input's scale.
- Otherwise each filter is scaled until the magnitudes of its weights add up to at most 1, so that no result is larger
  than the largest input. The input is scaled by its measured peak, unless a group norm has just bounded it.

The float32 result is seldom written. Its fusion hints name the float16 array that it is made from, which the next
kernel reads instead, and XLA fuses the conversion into any other reader.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, Moments, PerChannel, Rescaled, Video
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights, next_history
from jaxvae.kernels.float16 import PEAK, peak, power_of_two
from jaxvae.kernels.norm import Norm


def reads_latents(problem: Problem) -> bool:
    """Returns whether this is one of a decoder's first layers, which take little time in float32.

    Each rounding of SDXL's latents to float16 moves its pixels almost as far as rounding all its weights does.
    """
    return problem.in_channels <= 32 and (problem.taps == (1, 1, 1) or problem.out_channels >= 256)


def in_float16(problem: Problem) -> Problem:
    """Returns the part of a problem that is left to a back end."""
    return dataclasses.replace(
        problem,
        dtype=jnp.dtype(jnp.float16),
        scales_to_float16=False,
        normed=problem.norm is not None and (problem.normed or not _ignores_scale(problem.norm)),
        next_norm=None,
        next_kernel_shape=None,
        keep_raw=True,
        fuses_relu=False,
    )


def _ignores_scale(norm: Norm | None) -> bool:
    return norm is not None and norm.epsilon == 0


class _Packed(NamedTuple):
    filters: PyTree
    scale: PerChannel
    """The factor that undoes the scaling of the filters."""
    bias: PerChannel | None
    """The bias, unless the float16 method adds it."""
    gain: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Scaled:
    problem: Problem
    multiply: Method
    """A method for `in_float16(problem)`."""

    def pack(self, weights: Weights) -> _Packed:
        kernel = weights.kernel.astype(jnp.float32)
        bias = jnp.zeros(kernel.shape[4]) if weights.bias is None else weights.bias
        bias, axes = bias.astype(jnp.float32), (0, 1, 2, 3)
        if weights.gain is None:
            scale = power_of_two(1.0, jnp.abs(kernel).sum(axes, keepdims=True))
            return _Packed(self.multiply.pack(Weights(kernel * scale)), 1 / scale, bias.reshape(scale.shape), None)
        # By Cauchy-Schwarz. A gain below 1 counts as 1, or the weights themselves could overflow.
        largest_gain = jnp.maximum(jnp.abs(weights.gain.astype(jnp.float32)).max(), 1)
        window = math.sqrt(math.prod(self.problem.taps) * self.problem.in_channels) * largest_gain
        scale = power_of_two(PEAK, (window * jnp.sqrt(jnp.square(kernel).sum(axes)) + jnp.abs(bias)).max())
        filters = self.multiply.pack(Weights(kernel * scale, bias * scale, weights.gain))
        return _Packed(filters, (1 / scale).reshape(1, 1, 1, 1, 1), None, weights.gain)

    def run(self, operands: Operands, packed: _Packed) -> Result:
        problem = self.problem
        if problem.norm is not None or problem.bounded:
            inner = self.multiply.run(self._after_a_norm(operands, packed.gain), packed.filters)
            input_scale = jnp.ones((len(operands.x), 1, 1, 1, 1), jnp.float32)
            history = None if inner.history is None else inner.history.astype(jnp.float32)
        else:
            halves, input_scale = _by_their_peak(operands)
            inner, history = self.multiply.run(halves, packed.filters), next_history(operands.history, operands.x)
        assert inner.raw is not None
        scale, bias = packed.scale / input_scale, packed.bias
        source = Rescaled(inner.raw, scale) if bias is None else Affine(inner.raw, scale, bias, silu=False)
        y, hints = self._finish(source, inner.hints.moments, operands)
        return Result(y, None, history, hints)

    def _after_a_norm(self, operands: Operands, gain: jax.Array | None) -> Operands:
        """Converts operands that a norm has bounded, or is about to."""
        problem, source, interior = self.problem, operands.hints.source, operands.hints.interior

        def convert(x: Video, normed: bool) -> Video:
            if problem.norm is None or normed:
                return x.astype(jnp.float16)
            if _ignores_scale(problem.norm):
                return source.raw if isinstance(source, Rescaled) else _rescaled(x, peak(x)).raw
            assert gain is not None
            return problem.norm(x, gain).astype(jnp.float16)

        if interior is not None:
            normed = interior.normed or not _ignores_scale(problem.norm)
            x, history = convert(interior.x, interior.normed), _half(interior.history)
            interior = dataclasses.replace(interior, x=x, history=history, normed=normed)
        is_readable = problem.bounded and isinstance(source, Affine) and source.raw.dtype == jnp.float16
        hints = FusionHints(source if is_readable else None, operands.hints.bound, interior=interior)
        return Operands(convert(operands.x, problem.normed), *map(_half, operands[1:4]))._replace(hints=hints)

    def _finish(
        self, source: Rescaled | Affine, of_raw: Moments | None, operands: Operands
    ) -> tuple[Video, FusionHints]:
        """Adds the residual, and leaves the sum in float16 if a norm is to read it, which halves the bytes moved."""
        problem, y, residual = self.problem, _widened(source), operands.residual
        if residual is None:
            moments = _moments_of(source, of_raw or Moments.of(source.raw)) if problem.needs_moments else None
            return y, FusionHints(source, moments=moments)
        y = y + residual
        if not problem.needs_moments and problem.next_norm is None:
            return y, FusionHints()
        source = _rescaled(y, _bound(source, operands) + peak(residual))
        return _widened(source), FusionHints(source, moments=Moments.of(y) if problem.needs_moments else None)


def _bound(y: Rescaled | Affine, operands: Operands) -> PerChannel:
    """Bounds a convolution's result without reading it. float16 has the range to spare for a bound that is loose."""
    if isinstance(y, Rescaled):
        return PEAK * y.scale
    largest: jax.Array | float = PEAK
    if operands.hints.bound is not None:
        others = [peak(video) for video in _inputs(operands)[1:] if video is not None]
        largest = jnp.stack([operands.hints.bound, *others]).max(0)
    return (largest * y.scale + jnp.abs(y.shift)).max(4, keepdims=True)


def _inputs(operands: Operands) -> tuple[PyTree, ...]:
    """Returns the new frames, and then whatever else the kernel reads."""
    interior = operands.hints.interior
    return operands[:4] if interior is None else (interior.x, interior.history)


def _by_their_peak(operands: Operands) -> tuple[Operands, PerChannel]:
    """Converts operands that nothing bounds, and returns them with the factor that they were scaled by."""
    source, interior, videos = operands.hints.source, operands.hints.interior, _inputs(operands)
    if isinstance(source, Rescaled) and all(video is None for video in videos[1:]):
        scale, x = 1 / source.scale, source.raw
    else:
        scale = power_of_two(PEAK, jnp.stack([peak(video) for video in videos if video is not None]).max(0))
        x = _half(videos[0] * scale)
    halves = Operands(*jax.tree.map(lambda video: _half(video * scale), operands[:4]))
    if interior is None:
        return halves._replace(x=x), scale
    history = None if interior.history is None else _half(interior.history * scale)
    return halves._replace(hints=FusionHints(interior=dataclasses.replace(interior, x=x, history=history))), scale


def _half(video: PyTree) -> PyTree:
    return None if video is None else video.astype(jnp.float16)


def _rescaled(y: Video, largest: PerChannel) -> Rescaled:
    scale = power_of_two(PEAK, largest)
    # Without the barrier, XLA would also write `y` for some readers.
    return Rescaled(lax.optimization_barrier(_half(y * scale)), 1 / scale)


def _widened(y: Rescaled | Affine) -> Video:
    wide = y.raw.astype(jnp.float32) * y.scale
    return wide + y.shift if isinstance(y, Affine) else wide


def _moments_of(y: Rescaled | Affine, of_raw: Moments) -> Moments:
    sums, squares, peaks = of_raw.merged()
    count, scale, shift = math.prod(y.raw.shape[1:4]), y.scale, y.shift if isinstance(y, Affine) else 0.0
    sums, squares = sums * scale, squares * scale * scale
    return Moments(sums + count * shift, squares + shift * (2 * sums + count * shift), peaks * scale + jnp.abs(shift))
