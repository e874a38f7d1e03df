"""The backward pass of one call of the convolution, with its norms, its history and its halos."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.backward import direct, passes, products, winograd
from jaxvae.kernels.conv.backward.passes import Pulled
from jaxvae.kernels.conv.backward.products import Kernel
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, join


@dataclasses.dataclass(frozen=True)
class Gradient:
    problem: Problem
    back_end: BackEnd
    is_large: bool
    """The layer gains more by faster kernels of its own than compiling them costs."""

    def __call__(self, args: Any, raw: Video | None, cotangents: Result, wanted: Any) -> tuple[Operands, Weights, None]:
        problem, (operands, weights, _), (_, wanted_weights, _) = self.problem, args, wanted
        cotangent, next_gain = cotangents.raw, None
        if cotangents.activated is not None:
            assert problem.next_norm is not None and raw is not None
            cotangent, next_gain, *_ = passes.norm_gradient(
                problem.target, problem.next_norm, raw, weights.next_gain, cotangents.activated, direct=cotangent
            )
        if cotangent is None:
            cotangent = jnp.zeros((*problem.out_positions, problem.out_channels), problem.dtype)

        by = self._by_winograd if self._frames_per_tile(operands) else self._directly
        pulled, kernel = by(operands, weights, cotangent, cotangents.history, wanted_weights.kernel)
        above, below = (
            None if halo is None else direct.picture_gradient(problem, cotangent, weights.kernel, (0, row, 0), halo)
            for halo, row in ((operands.above, 0), (operands.below, problem.halos[0] + operands.x.shape[2]))
        )
        bias = lax.collapse(cotangent, 0, 4).sum(0, jnp.float32)
        of_operands = Operands(pulled.x, pulled.history, above, below, residual=cotangent)
        return of_operands, Weights._make((kernel, bias, pulled.gain, next_gain)), None

    def _keeps_size(self, operands: Operands) -> bool:
        """Whether this is a 3x3 convolution with a whole history and a border of one pixel."""
        problem, past = self.problem, 0 if operands.history is None else operands.history.shape[1]
        borders = problem.padding[1][0] + problem.halos[0], problem.padding[2][0]
        is_same = past == problem.taps[0] - 1 and borders == (1, 1) and operands.x.shape[:4] == problem.positions
        return problem.is_dense_3x3 and not problem.upsample and is_same

    def _frames_per_tile(self, operands: Operands) -> int | None:
        return winograd.frames_per_tile(self.problem) if self.is_large and self._keeps_size(operands) else None

    def _by_winograd(
        self, operands: Operands, weights: Weights, cotangent: Video, late: Video | None, of_kernel: bool
    ) -> tuple[Pulled, Kernel | None]:
        problem, m = self.problem, self._frames_per_tile(operands)
        assert m is not None
        transposed = winograd.Transposed(problem, m, on_hopper=self.back_end is HOPPER)
        pulled, kernel = transposed(operands, weights, cotangent, late, of_kernel=of_kernel)
        for halo, edge, tap in (operands.above, cotangent[:, :, :1], 0), (operands.below, cotangent[:, :, -1:], 2):
            if kernel is not None and halo is not None:
                row = products.correlate(problem.target, halo, edge, (3, 1, 3), (0, 0, -1))
                kernel += jnp.pad(row, ((0, 0), (tap, 2 - tap), (0, 0), (0, 0), (0, 0)))
        return pulled, kernel

    def _directly(
        self, operands: Operands, weights: Weights, cotangent: Video, late: Video | None, of_kernel: bool
    ) -> tuple[Pulled, Kernel | None]:
        """The gradient of each part of the picture comes as an array of its own, so that none has to be cut out."""
        problem, x, history, top = self.problem, operands.x, operands.history, self.problem.halos[0]
        if self.back_end is HOPPER and self.is_large and self._keeps_size(operands):
            of_y = direct.mirrored(problem, cotangent, weights.kernel)
        else:
            start = 0 if history is None else history.shape[1], top, 0
            of_y = direct.picture_gradient(problem, cotangent, weights.kernel, start, x)
        if problem.norm is None or problem.normed:
            pulled = Pulled(_with_last_frames(of_y, late), None, join(1, history, x))
        else:
            assert weights.gain is not None
            pulled = passes.norm_gradient(
                problem.target, problem.norm, x, weights.gain, of_y, history=history, late=late, rebuilds=of_kernel
            )
        if history is not None:
            of_history = direct.picture_gradient(problem, cotangent, weights.kernel, (0, top, 0), history)
            pulled = pulled._replace(history=_with_last_frames(of_history, late, x.shape[1]))
        if not of_kernel:
            return pulled, None
        picture = join(2, operands.above, pulled.rebuilt, operands.below)
        return pulled, direct.kernel_gradient(problem, picture, cotangent)


def _with_last_frames(video: Video, late: Video | None, following: int = 0) -> Video:
    """Adds `late`, which covers the last frames of `video` and the `following` ones after it."""
    count = 0 if late is None else min(late.shape[1] - following, video.shape[1])
    if late is None or count <= 0:
        return video
    end = late.shape[1] - following
    first = video.shape[1] - count
    return lax.dynamic_update_slice_in_dim(video, video[:, first:] + late[:, end - count : end], first, 1)
