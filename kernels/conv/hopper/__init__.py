"""The back end for Hopper GPUs: convolutions of our own, in Pallas (Mosaic GPU)."""

import importlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvae.compilation import versions
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.triton import TRITON, GpuBackEnd
from jaxvae.kernels.fallback import Declined, Unusable, guard, optional
from jaxvae.kernels.norm import Norm


class _Hopper(GpuBackEnd):
    name = "mosaic_gpu"
    modules = ("jaxvae.kernels.conv.hopper.methods", "jaxvae.compilation.triton_launch")

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.architecture == "Hopper" and jnp.dtype(dtype).name not in ("bfloat16", "float16", "float32"):
            raise Declined(f"takes bfloat16, float16 or float32, not {jnp.dtype(dtype)}")
        require_mosaic_gpu(target)

    def plan(self, problem: Problem) -> Method | None:
        if problem.is_strided_3d and problem.is_half and _has_triton(problem.target):
            return _checked_in_triton(problem)
        if not problem.is_dense_3x3:
            return None
        # In float32, a cheap layer is not worth a kernel of its own, and Triton has none that serves all sizes.
        if not problem.is_half and (problem.is_cheap or not problem.allows_tf32):
            return None
        from jaxvae.kernels.conv.hopper import methods  # Pallas takes a while to import.

        if not (problem.is_half and _has_triton(problem.target)):
            return methods.plan(problem)
        from jaxvae.kernels.conv.hopper import with_triton

        return with_triton.plan(problem)

    def trials(self, target: Target) -> Sequence[Problem]:
        """Returns problems that reach every kernel that views shared memory in a way that JAX does not promise."""
        half = jnp.dtype(jnp.float16)
        direct = Problem((1, 1, 24, 40), (3, 3, 3, 64, 96), half, target, next_norm=Norm())
        winograd = Problem((1, 4, 120, 208), (3, 3, 3, 192, 192), half, target, norm=Norm())
        projected = Problem((1, 2, 24, 40), (3, 3, 3, 96, 3), half, target, norm=Norm())
        # Only this back end launches Triton's kernel for moments, so Triton's own trials miss it.
        measured = Problem((1, 1, 24, 40), (1, 3, 3, 64, 64), half, target, needs_moments=True)
        in_float32 = Problem((2, 1, 24, 40), (1, 3, 3, 64, 96), jnp.dtype(jnp.float32), target, norm=Norm())
        return direct, winograd, projected, measured, in_float32

    def is_tested(self, target: Target) -> bool:
        return versions.are_tested("jax") and (TRITON.is_tested(target) or not _has_triton(target))


def require_mosaic_gpu(target: Target) -> None:
    """Raises `Declined` unless kernels that are written in Mosaic GPU can run on the target."""
    if target.architecture != "Hopper":
        raise Declined(f"needs a Hopper GPU (H100, H200), not {target}")
    if jax.__version_info__ < (0, 11, 2):
        raise Unusable(f"needs JAX 0.11.2 or later, not {jax.__version__}. {versions.remedy('gpu')}")


def _checked_in_triton(problem: Problem) -> Method | None:
    """Returns Triton's method for a layer that its own trials leave out, unless that fails on a small copy."""
    with optional(TRITON.name):
        if method := TRITON.plan(problem):
            self_check.require_right(TRITON, method)
        return method
    return None


def _has_triton(target: Target) -> bool:
    """Returns whether the methods that borrow Triton's kernels can be used, and warns once if not."""
    with optional(TRITON.name):
        self_check.require_usable(TRITON, target, jnp.float16)
        with guard(TRITON.name, target, "to load its kernels"):
            importlib.import_module("jaxvae.kernels.conv.triton.methods")
        return True
    return False


HOPPER = _Hopper()
