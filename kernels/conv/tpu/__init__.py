"""The back end for TPUs: XLA's convolution on strips of the picture. It is plain JAX, so a CPU runs it too."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.tpu import methods
from jaxvae.kernels.fallback import Declined
from jaxvae.kernels.norm import Norm


class _Tpu(BackEnd):
    name = "tpu"

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.platform not in ("tpu", "cpu"):
            raise Declined(f"needs a TPU, or a CPU to check its values on, not {target}")

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        return target.platform == "tpu"

    def plan(self, problem: Problem) -> Method | None:
        return methods.plan(problem)

    def trials(self, target: Target) -> Sequence[Problem]:
        """These cut the rows, cut the columns, and upsample."""
        half = jnp.dtype(jnp.bfloat16)
        return (
            Problem((1, 2, 64, 12), (3, 3, 3, 96, 96), half, target, norm=Norm()),
            Problem((1, 2, 12, 64), (3, 3, 3, 96, 96), half, target, norm=Norm()),
            Problem((1, 2, 64, 12), (1, 3, 3, 96, 48), half, target, next_norm=Norm(), upsample=True),
        )

    def is_tested(self, target: Target) -> bool:
        return target.platform == "cpu"


TPU = _Tpu()
