"""The convolution written plainly, which defines the right answer for every other method."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, finish, join, next_history


@dataclasses.dataclass(frozen=True)
class Reference:
    problem: Problem

    def pack(self, weights: Weights) -> Weights:
        return weights

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem = self.problem
        x = activate(problem, operands.x, packed.gain)
        picture = join(2, operands.above, join(1, operands.history, x), operands.below)
        picture = jnp.pad(picture, ((0, 0), *problem.padding, (0, 0)))
        if problem.upsample:
            picture = picture.repeat(2, 2).repeat(2, 3)[:, :, 1:-1, 1:-1]
        y: jax.Array = lax.conv_general_dilated(
            picture,
            packed.kernel.astype(x.dtype),
            problem.strides,
            "VALID",
            rhs_dilation=problem.dilation,
            dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
            feature_group_count=problem.groups,
            precision=problem.precision,
        )
        return Result(finish(y, packed.bias, operands.residual, x.dtype), None, next_history(operands.history, x))


class _ReferenceBackEnd(BackEnd):
    name = "reference"

    def plan(self, problem: Problem) -> Reference:
        return Reference(problem)


REFERENCE = _ReferenceBackEnd()
