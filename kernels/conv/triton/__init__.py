"""The back end for any NVIDIA GPU: Triton moves the data, in one pass on either side, and cuDNN multiplies."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvae.compilation import versions
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.back_end import BackEnd, chunk_for_winograd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.xla.methods import Direct
from jaxvae.kernels.fallback import Declined, Unusable
from jaxvae.kernels.norm import Norm

_PACKAGES = ("triton", "jax-triton")

MAX_CHANNELS = 4096
"""A program holds all of a pixel's channels."""


class _Triton(BackEnd):
    name = "triton"
    modules = ("jaxvae.compilation.triton_launch",)

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.capability < (7, 5):
            raise Declined(f"needs an NVIDIA GPU of compute capability 7.5 or later, not {target}")
        dtypes = sorted({"float32", "float16", target.fast_dtype})
        if jnp.dtype(dtype).name not in dtypes:
            raise Declined(f"takes {' or '.join(dtypes)} on {target}, not {jnp.dtype(dtype)}")
        if missing := [package for package in _PACKAGES if not versions.installed(package)]:
            raise Unusable(f"needs {' and '.join(missing)} to be installed. {versions.remedy('gpu', *missing)}")

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        """Float32 gets no Winograd on a GPU, so it would pay the larger chunk's memory for little."""
        return jnp.dtype(dtype).itemsize == 2

    def plan(self, problem: Problem) -> Method | None:
        if not problem.is_dense_3x3 or max(problem.in_channels, problem.out_channels) > MAX_CHANNELS:
            return None
        from jaxvae.kernels.conv.triton import methods  # Triton takes a while to import.

        return methods.plan(problem)

    def gradient_reference(self, problem: Problem) -> Method:
        return Direct(problem)

    def chunk(self, pixels: int) -> int:
        return chunk_for_winograd(pixels)

    def trials(self, target: Target) -> Sequence[Problem]:
        """Between them, these reach every kernel that the card will use, after either kind of norm."""
        half = jnp.dtype(jnp.float16)
        video = functools.partial(Problem, (1, 4, 12, 20), dtype=half, target=target)
        picture = functools.partial(Problem, (1, 1, 12, 20), dtype=half, target=target)
        problems = (
            video((3, 3, 3, 96, 96), norm=Norm()),
            video((3, 3, 3, 384, 384), norm=Norm()),
            picture((1, 3, 3, 96, 96), norm=Norm(), minor=True),
            picture((1, 3, 3, 256, 256), bounded=True, measures=True),
            picture((1, 3, 3, 128, 128), bounded=True, measures=True, upsample=True),
            picture((1, 3, 3, 64, 64), rectifies=True),
        )
        return [problem for problem in problems if self.plan(problem)]

    def is_tested(self, target: Target) -> bool:
        return target.architecture == "Hopper" and versions.are_tested("jax", *_PACKAGES)


TRITON = _Triton()
