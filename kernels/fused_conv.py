"""Runs a convolution with the pointwise layers around it: in one kernel where there is one, and else one by one."""

import dataclasses
import functools
import math

import jax
from jaxtyping import PyTree

from jaxvae.compilation.autodiff import differentiated_as, opaque, with_gradient_of
from jaxvae.compilation.target import MAX_GRID
from jaxvae.kernels.conv.back_end import Choice
from jaxvae.kernels.conv.pointwise import Pointwise, shifted_norm, swiglu
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.norm import Norm
from jaxvae.kernels.table import DEPTHWISE


@dataclasses.dataclass(frozen=True)
class Fused:
    """Stands in for a `Choice`. Under a gradient the layers run one by one, since it needs what lies between them."""

    plain: Choice
    pointwise: Pointwise
    kernel: Method | None
    """A method that applies the pointwise layers itself."""

    @functools.partial(jax.jit, static_argnums=0)
    def pack(self, weights: Weights) -> PyTree:
        if self.kernel is None:
            return self.plain.pack(self._of_convolution(weights))
        return self.kernel.pack(jax.lax.stop_gradient(weights))

    @functools.partial(jax.jit, static_argnums=0)
    def run(self, operands: Operands, weights: Weights, packed: PyTree) -> Result:
        kernel = self.kernel
        if kernel is None:
            return self._one_by_one(operands, weights, packed)

        def apart(operands: Operands, weights: Weights, _: PyTree) -> Result:
            return self._one_by_one(operands, weights, self.plain.pack(self._of_convolution(weights)))

        def at_once(operands: Operands, _: Weights, packed: PyTree) -> Result:
            return opaque(kernel.run)(operands, packed)

        return differentiated_as(apart, functools.partial(with_gradient_of, apart, at_once), operands, weights, packed)

    def solve(self, operands: Operands, weights: Weights) -> Result:
        return self.run(operands, weights, self.pack(weights))

    def _of_convolution(self, weights: Weights) -> Weights:
        return weights._replace(bias=None, next_gain=None) if isinstance(self.pointwise.after, Norm) else weights

    def _one_by_one(self, operands: Operands, weights: Weights, packed: PyTree) -> Result:
        inputs, after = operands._replace(residual=None), self.pointwise.after
        if self.pointwise.silu_before:
            inputs = Operands(*jax.tree.map(jax.nn.silu, inputs[:4]))
        y, _, history, _ = self.plain.run(inputs, self._of_convolution(weights), packed)
        if isinstance(after, Norm):
            assert weights.next_gain is not None and weights.bias is not None
            y = shifted_norm(after, y, weights.next_gain, weights.bias)
        elif after is not None:
            y = swiglu(y) if after == "swiglu" else jax.nn.silu(y)
        return Result(y if operands.residual is None else (y + operands.residual).astype(y.dtype), None, history)


def fuse(plain: Choice, pointwise: Pointwise, implementation: str | None = None) -> Choice | Fused:
    """Adds the pointwise layers to a choice. A depthwise convolution gets its kernel here, with or without them."""
    problem = plain.method.problem
    dtype = "float16" if problem.scales_to_float16 else problem.dtype
    if _suits_depthwise(problem, pointwise) and DEPTHWISE.is_usable(problem.target, dtype, implementation):
        from jaxvae.kernels.conv.triton.depthwise import Depthwise  # Triton takes a while to import.

        return Fused(plain, pointwise, Depthwise.of(problem, pointwise))
    if pointwise == Pointwise():
        return plain
    absorbing = getattr(plain.method, "absorbing", None)
    return Fused(plain, pointwise, absorbing and absorbing(pointwise))


def _suits_depthwise(problem: Problem, pointwise: Pointwise) -> bool:
    channels, (batch, frames, height, width) = problem.out_channels, problem.positions
    is_depthwise = problem.groups == problem.in_channels == channels and pointwise.out_channels(channels) % 8 == 0
    is_plain = problem.strides == problem.dilation == (1, 1, 1) and problem.padding[0] == (0, 0)
    has_no_norm = problem.norm is None and not isinstance(pointwise.after, Norm)
    # The kernel counts a picture's elements, with its border, in 32 bits.
    fits = math.prod((height + 8, width + 8, channels)) < 2**31 and max(batch * frames, height) <= MAX_GRID
    has_shape = problem.taps in ((1, 3, 3), (1, 5, 5))
    # Its arithmetic is float32, so a float16 model's activations can reach it unscaled.
    is_half = problem.is_half or problem.scales_to_float16
    return is_half and is_depthwise and has_shape and is_plain and has_no_norm and fits
