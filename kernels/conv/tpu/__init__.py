"""The back end for TPUs: XLA's convolution on strips of the picture. It is plain JAX, so a CPU runs it too."""

from jax.typing import DTypeLike

from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.tpu import methods
from jaxvae.kernels.dispatch import Declined, Target


class _Tpu(BackEnd):
    name = "tpu"

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.platform not in ("tpu", "cpu"):
            raise Declined(f"needs a TPU, or a CPU to check its values on, not {target}")

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        return target.platform == "tpu"

    def plan(self, problem: Problem) -> Method | None:
        return methods.plan(problem)


TPU = _Tpu()
