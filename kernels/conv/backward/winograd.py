"""The backward pass as the transpose of Winograd along time, which halves both products::

    forward    y  = A · conv2d(B · x, G · w)
    backward   dx = Bᵀ · conv2dᵀ(Aᵀ · dy, G · w)        dw = Gᵀ · correlate2d(B · x, Aᵀ · dy)

As in the forward pass the operands are float16, scaled by powers of two. That of the cotangent is measured.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.backward import passes, products
from jaxvae.kernels.conv.backward.forms import NormForm
from jaxvae.kernels.conv.backward.products import Kernel
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.problem import Operands, Problem, Weights


def frames_per_tile(problem: Problem) -> int | None:
    """For a convolution that keeps the picture's size, after two frames of history. None where it stays direct."""
    m = winograd.frames_per_tile(problem)
    is_aligned = problem.in_channels % 32 == problem.out_channels % 32 == 0
    return m if m and is_aligned and problem.positions[1] % m == 0 else None


@dataclasses.dataclass(frozen=True)
class Transposed:
    problem: Problem
    m: int
    on_hopper: bool

    def __call__(
        self, operands: Operands, weights: Weights, cotangent: Video, late: Video | None, *, of_kernel: bool
    ) -> tuple[passes.Pulled, Kernel | None]:
        """The gradients behind the norm, and if asked the kernel's, but for what the halos add to that."""
        problem, tile = self.problem, (self.m, 0, 0)
        assert operands.history is not None
        scale = winograd.cotangent_scale(self.m, _longest(cotangent))
        spread = passes.spread_tiles(problem.target, self.m, cotangent, scale)
        mirrored = weights.kernel[:, ::-1, ::-1].swapaxes(3, 4)
        packed = winograd.pack(dataclasses.replace(problem, kernel_shape=mirrored.shape), tile, Weights(mirrored))
        range_scale = winograd.for_operands(tile, winograd.pack(problem, tile, weights), operands).input_scale
        pulled = passes.gather_tiles(
            problem.target,
            NormForm(problem.in_channels, self.m, None if problem.normed else problem.norm),
            operands.x,
            weights.gain,
            self._convolve(spread, packed.filters),
            packed.output_scale / scale,
            history=operands.history,
            late=late,
            range_scale=range_scale if of_kernel else None,
        )
        if pulled.rebuilt is None:
            return pulled, None
        pictures = _as_samples(pulled.rebuilt), _as_samples(spread)
        banks = products.correlate(problem.target, *pictures, (1, 3, 3), (0, -1, -1), banks=self.m + 2)
        mixing = winograd.transforms(self.m).filters.astype("float32").reshape(-1, 3, 1, 1, 1, 1)
        first, *rest = (row * bank[None] for row, bank in zip(mixing, jnp.unstack(banks), strict=True))
        return pulled, sum(rest, first) / range_scale / scale

    def _convolve(self, spread: Video, filters: Kernel) -> Video:
        """Each of a tile's frames with filters of its own."""
        target, banks = self.problem.target, len(filters)
        if not self.on_hopper:
            size, kernel = (1, *spread.shape[2:4]), filters[:, ::-1, ::-1].swapaxes(3, 4)
            y = products.transposed_conv(target, _as_samples(spread), kernel, size, (0, 1, 1), banks=banks)
            return y.reshape(*spread.shape[:4], -1)
        from jaxvae.kernels.conv.hopper import direct_kernel, tiles  # Pallas takes a while to import.

        batch, frames, height, width, channels = spread.shape
        job = tiles.Job(
            (batch, frames, height, width), (1, 3, 3), channels, filters.shape[4], target.cores, banks=banks
        )
        convolve = direct_kernel.Kernel(job, tiles.choose_tiles(job, False)[0], (-1, -1))
        raw, _ = convolve(Operands(spread), convolve.pack(filters[:, None]))
        assert raw is not None
        return raw


def _longest(video: Video) -> jax.Array:
    """A bound on the L2 norm of each position. One sample's infinities must not take the others' digits."""
    peaks = jnp.abs(lax.collapse(video, 0, 4).astype(jnp.float32))
    return math.sqrt(video.shape[4]) * jnp.where(jnp.isfinite(peaks), peaks, 0).max(0).max()


def _as_samples(video: Video) -> Video:
    return lax.collapse(video, 0, 2)[:, None]
