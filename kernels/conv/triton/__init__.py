"""The back end for any NVIDIA GPU, in which cuDNN multiplies between a prologue and an epilogue in Triton."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvae.compilation import versions
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Method, Problem
from jaxvae.kernels.conv.xla import XlaDirect
from jaxvae.kernels.fallback import Declined, Unusable
from jaxvae.kernels.norm import Norm

_PACKAGES = ("triton", "jax-triton")

MAX_CHANNELS = 4096
"""The widest layer that the kernels take, since one program holds all of a pixel's channels."""

_FEWER_CANDIDATES = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_gpu_blas_max_algorithms": 4,
}
"""Options that shorten XLA's autotuning, which would take longer than compiling all our kernels, for little work.

Another version of XLA may not know them.
"""

_BY_HEURISTICS = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_experimental_enable_conv_fusion": True}
"""Options under which XLA times no candidates, and takes the plan that cuDNN's graph interface ranks first.

With the first alone, XLA asks an older interface, whose choices cost Wan a tenth of its speed.
"""


class GpuBackEnd(BackEnd):
    """A back end with GPU kernels, which JAX cannot differentiate, and which use Winograd along time."""

    def xla_options(self, target: Target) -> Mapping[str, bool | int]:
        return _FEWER_CANDIDATES if versions.are_tested("jax") else {}

    def gradient_reference(self, problem: Problem) -> Method:
        return XlaDirect(problem)

    def chunk(self, pixels: int, dtype: DTypeLike) -> int:
        """Returns up to 4, since Winograd needs several frames at the latents' rate, and memory limits how many."""
        if jnp.dtype(dtype).itemsize > 2:  # float32 gets no Winograd.
            return 1
        return 4 if 4 * pixels <= 2**22 else 2 if 2 * pixels <= 2**23 else 1


class _Triton(GpuBackEnd):
    name = "triton"
    modules = ("jaxvae.compilation.triton_launch",)
    serves_all_sizes = True

    def require(self, target: Target, dtype: DTypeLike) -> None:
        if target.capability < (7, 5):
            raise Declined(f"needs an NVIDIA GPU of compute capability 7.5 or later, not {target}")
        dtypes = sorted({"float32", "float16", target.fast_dtype})
        if jnp.dtype(dtype).name not in dtypes:
            raise Declined(f"takes {' or '.join(dtypes)} on {target}, not {jnp.dtype(dtype)}")
        if missing := [package for package in _PACKAGES if not versions.installed(package)]:
            raise Unusable(f"needs {' and '.join(missing)} to be installed. {versions.remedy('gpu', *missing)}")

    def is_default(self, target: Target, dtype: DTypeLike) -> bool:
        """Leaves float32 out, which gets no Winograd on a GPU, and whose products would be cuDNN's as with XLA."""
        return jnp.dtype(dtype).itemsize == 2

    def xla_options(self, target: Target) -> Mapping[str, bool | int]:
        """Uses cuDNN's graph interface from Ampere on, unless the GPU is absent, where XLA would find no plan."""
        options, is_here = super().xla_options(target), target in map(Target.of, jax.local_devices())
        return {**options, **_BY_HEURISTICS} if options and is_here and target.capability >= (8, 0) else options

    def plan(self, problem: Problem) -> Method | None:
        has_geometry = problem.is_dense_3x3 or problem.is_strided_3d
        if not has_geometry or max(problem.in_channels, problem.out_channels) > MAX_CHANNELS:
            return None
        from jaxvae.kernels.conv.triton import methods  # Triton takes a while to import.

        return methods.plan(problem)

    def trials(self, target: Target) -> Sequence[Problem]:
        """Returns problems that reach every kernel that this GPU will use, after either kind of norm."""
        half = jnp.dtype(jnp.float16)
        video = functools.partial(Problem, (1, 4, 12, 20), dtype=half, target=target)
        picture = functools.partial(Problem, (1, 1, 12, 20), dtype=half, target=target)
        problems = (
            video((3, 3, 3, 96, 96), norm=Norm()),
            video((3, 3, 3, 384, 384), norm=Norm()),
            picture((1, 3, 3, 96, 96), norm=Norm(), minor=True),
            picture((1, 3, 3, 256, 256), bounded=True, needs_moments=True),
            picture((1, 3, 3, 128, 128), bounded=True, needs_moments=True, upsample=True),
            picture((1, 3, 3, 64, 64), fuses_relu=True),
        )
        return [problem for problem in problems if self.plan(problem)]

    def is_tested(self, target: Target) -> bool:
        return target.architecture == "Hopper" and versions.are_tested("jax", *_PACKAGES)


TRITON = _Triton()
