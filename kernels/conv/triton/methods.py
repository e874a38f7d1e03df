"""The Triton back end's methods: a prologue, cuDNN's two-dimensional convolutions, and an epilogue."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv import winograd, xla
from jaxvae.kernels.conv.fusion_hints import FusionHints, Products, Video
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.conv.triton import direct, epilogue, prologue, two_axes
from jaxvae.kernels.conv.triton.two_axes import WinogradTiles

_TWO_AXES_CHANNELS = {False: 256, True: 384}
"""The least width for two axes, of a picture and of a video. Below it, the passes cost more than they spare."""


def plan(problem: Problem) -> Method | None:
    """Chooses Winograd over two axes for a wide layer; else XLA's method, with our passes in place of its copies."""
    if not problem.is_dense:
        return direct.ImplicitGemm(problem) if direct.ImplicitGemm.spares_stacking(problem) else None
    if direct.ImplicitGemm.suits(problem):
        return direct.ImplicitGemm(problem)
    if problem.minor:
        return None
    tiling = WinogradTiles.of(problem)
    narrowest = min(problem.in_channels, problem.out_channels)
    if tiling and not tiling.is_large(problem) and narrowest >= _TWO_AXES_CHANNELS[tiling.is_video]:
        # With no norm for the first pass to take over, and a third pass for the range, a picture is quicker in cuDNN.
        if not tiling.is_video and not winograd.is_measured(problem):
            return two_axes.TwoAxes(problem, tiling, two_axes.MatrixProducts())
        if tiling.is_video and direct.can_multiply(problem):
            return two_axes.TwoAxes(problem, tiling, direct.TritonRows(problem))
    method = xla.plan(problem)
    if isinstance(method, xla.XlaWinograd):
        return TritonWinograd(problem, method.m)
    if isinstance(method, xla.XlaNarrow):
        return TritonNarrow(problem)
    if _passes_spare_anything(problem):
        return TritonDirect(problem)
    return direct.ImplicitGemm(problem, fuses_relu=True) if direct.ImplicitGemm.spares_a_pass(problem) else None


def _passes_spare_anything(problem: Problem) -> bool:
    """Returns False where the passes would only part the bias from the activation that XLA fuses it with."""
    has_norm = problem.norm is not None or problem.bounded or problem.next_norm is not None or problem.needs_moments
    return has_norm or problem.taps[0] > 1 or problem.is_joined or problem.upsample


class TritonDirect(xla.XlaDirect):
    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, x, history = self.problem, operands.x, None
        has_to_norm = problem.norm is not None and not problem.normed
        has_to_join = problem.taps[0] > 1 or problem.is_joined
        # What cuDNN must take in slices is stacked slice by slice, or the whole stack would set the peak of memory.
        is_sliced = math.prod(problem.positions) * problem.taps[0] * problem.in_channels > xla.MAX_ELEMENTS
        if has_to_join or has_to_norm or operands.hints.source is not None:
            (x,), history = prologue.prepare(
                problem, operands, packed.gain, stacked=1 if is_sliced else problem.taps[0]
            )
        y = xla.convolve(problem, x, packed.kernel, stack=is_sliced)
        bias = jnp.zeros(problem.out_channels) if packed.bias is None else packed.bias
        return _finish(problem, [y], jnp.ones(problem.out_channels), bias, operands.residual, history)


class TritonNarrow(xla.XlaNarrow):
    def run(self, operands: Operands, packed: Weights) -> Result:
        (picture,), history = prologue.prepare(self.problem, operands, packed.gain)
        return Result(self.add_taps(picture, packed, operands.residual), None, history)


@dataclasses.dataclass(frozen=True)
class TritonWinograd(xla.XlaWinograd):
    def run(self, operands: Operands, packed: tuple[winograd.Packed, list[jax.Array]]) -> Result:
        problem, (weights, filters) = self.problem, packed
        weights = winograd.for_operands((self.m, 0, 0), weights, operands)
        inputs, history = prologue.prepare(problem, operands, weights.gain, m=self.m, range_scale=weights.input_scale)
        parts = [xla.convolve(problem, v, u) for v, u in zip(inputs, filters, strict=True)]
        return _finish(problem, parts, weights.output_scale, weights.bias, operands.residual, history)


def _finish(
    problem: Problem,
    parts: list[Video],
    scale: jax.Array,
    bias: jax.Array,
    residual: Video | None,
    history: Video | None,
) -> Result:
    scale, bias = (vector.astype(jnp.float32).reshape(1, 1, 1, 1, -1) for vector in (scale, bias))
    products = Products(tuple(parts), scale, bias)
    raw, moments = epilogue.finish(problem, products, residual)
    only_the_next_pass_reads_it = not problem.keep_raw and residual is None and not problem.upsample
    return Result(raw, None, history, FusionHints(products if only_the_next_pass_reads_it else None, moments=moments))
