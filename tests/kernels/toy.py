"""A back end for tests, which runs anywhere and can be given an error."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv import BackEnd
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.reference import Reference
from jaxvae.kernels.fallback import Declined


@dataclasses.dataclass(frozen=True)
class Opaque(Reference):
    """Stands for a kernel: JAX cannot differentiate it."""

    error: float = 0.0

    def run(self, operands, packed):
        result = jax.lax.stop_gradient(super().run(operands, packed))
        return result._replace(raw=result.raw + self.error)


class Toy(BackEnd):
    name = "toy"

    def __init__(self, error=0.0):
        self.error, self.planned = error, []

    def require(self, target, dtype):
        if target.platform == "tpu":
            raise Declined("is afraid of TPUs")

    def plan(self, problem):
        self.planned.append(problem)
        return Opaque(problem, self.error) if problem.is_dense_3x3 else None

    def gradient_reference(self, problem):
        return Reference(problem)

    def chunk(self, pixels, dtype):
        return 2

    def trials(self, target):
        return [Problem((1, 1, 3, 4), (3, 3, 3, 2, 5), jnp.dtype("float16"), target)]
