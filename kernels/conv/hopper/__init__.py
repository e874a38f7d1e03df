"""The back end for Hopper GPUs: convolutions of our own, in Pallas (Mosaic GPU)."""

from collections.abc import Sequence
from types import MappingProxyType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvae.kernels.conv import trust
from jaxvae.kernels.conv.back_end import BackEnd, chunk_for_winograd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.conv.xla.methods import Direct
from jaxvae.kernels.dispatch import Declined, Target, require_mosaic_gpu
from jaxvae.kernels.norm import Norm

_PROVEN_JAX = ("0.11.2",)
"""The versions under which the GPU tests have passed."""
_FEWER_CANDIDATES = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_gpu_blas_max_algorithms": 4,
}
"""Little is left to XLA, and its candidates for that little would take longer to compile than all our kernels do.
Another XLA may not know these options."""


class _Hopper(BackEnd):
    name = "mosaic_gpu"
    modules = ("jaxvae.kernels.conv.hopper.methods", "jaxvae.kernels.triton_launch")
    xla_options = MappingProxyType(_FEWER_CANDIDATES if jax.__version__ in _PROVEN_JAX else {})

    def require(self, target: Target, dtype: DTypeLike) -> None:
        require_mosaic_gpu(target)
        if jnp.dtype(dtype).itemsize != 2:
            raise Declined(f"multiplies bfloat16 or float16, not {jnp.dtype(dtype)}")

    def plan(self, problem: Problem) -> Method | None:
        if not problem.is_dense_3x3:
            return None
        from jaxvae.kernels.conv.hopper import methods  # Pallas takes a while to import.

        if not _has_triton(problem):
            return methods.plan(problem)
        from jaxvae.kernels.conv.hopper import with_triton

        return with_triton.plan(problem)

    def twin(self, problem: Problem) -> Method:
        return Direct(problem)

    def chunk(self, pixels: int) -> int:
        return chunk_for_winograd(pixels)

    def trials(self, target: Target) -> Sequence[Problem]:
        """Between them, these reach every kernel that views shared memory in a way that JAX does not promise."""
        half = jnp.dtype(jnp.float16)
        # Only this back end launches Triton's kernel for moments, so Triton's own trials miss it.
        measured = Problem((1, 1, 24, 40), (1, 3, 3, 64, 64), half, target, measures=True)
        borrowed = (measured,) if _has_triton(measured) and TRITON.trials(target) else ()
        if jax.__version__ in _PROVEN_JAX:
            return borrowed
        direct = Problem((1, 1, 24, 40), (3, 3, 3, 64, 96), half, target, next_norm=Norm())
        winograd = Problem((1, 4, 120, 208), (3, 3, 3, 192, 192), half, target, norm=Norm())
        projected = Problem((1, 2, 24, 40), (3, 3, 3, 96, 3), half, target, norm=Norm())
        return direct, winograd, projected, *borrowed


def _has_triton(problem: Problem) -> bool:
    try:
        TRITON.require(problem.target, problem.dtype)
        trust.require(TRITON, problem.target)
    except Declined:
        return False
    return True


HOPPER = _Hopper()
