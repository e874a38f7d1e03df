"""The Hopper back end: the ways to hand a convolution to the kernels, and the choice among them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv import upsampling, winograd
from jaxvae.kernels.conv.hopper import transforms, winograd_kernel
from jaxvae.kernels.conv.hopper.direct_kernel import Kernel
from jaxvae.kernels.conv.hopper.narrow import Narrow, Projected
from jaxvae.kernels.conv.hopper.operands import for_kernel, job_of, origin_of
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import MEMORY_BYTES_PER_CYCLE, choose_tiles
from jaxvae.kernels.conv.problem import (
    Method,
    Operands,
    Problem,
    Result,
    Weights,
    activate,
    finish,
    join,
    next_history,
    widen,
)
from jaxvae.kernels.in_place import can_update_in_place

LAUNCH_CYCLES = 8000


def plan(problem: Problem) -> Method:
    if 3 * problem.out_channels <= 16 and not problem.upsample:
        narrow = Narrow.of(problem)
        return Projected(problem, narrow) if Projected.suits(problem) else narrow
    wants_norm = problem.next_norm is not None and not problem.minor and not _follower_norms_for_free(problem)
    candidates: list[Direct | Winograd] = [Direct.of(problem, wants_norm=wants_norm)]
    if (m := winograd.frames_per_tile(problem)) and problem.in_channels % 32 == problem.out_channels % 32 == 0:
        candidates.append(Winograd.of(problem, m, combines=False))
        if problem.positions[1] % m == 0:
            candidates.append(Winograd.of(problem, m, combines=True))
    return min(candidates, key=lambda method: method.cycles)


def _follower_norms_for_free(problem: Problem) -> bool:
    """Whether the next convolution starts with a pass over its input anyway, in which it can apply `next_norm`."""
    if problem.next_kernel_shape is None:
        return False
    follower = Problem(
        problem.out_positions, problem.next_kernel_shape, problem.dtype, problem.target, norm=problem.next_norm
    )
    follower = dataclasses.replace(follower, precision=problem.precision)
    return follower.taps == (3, 3, 3) and isinstance(plan(follower), Winograd | Projected)


@dataclasses.dataclass(frozen=True)
class Direct:
    """One launch, with bias, residual and, where a tile spans all channels, the next norm."""

    problem: Problem
    kernel: Kernel
    cycles: float

    @classmethod
    def of(cls, problem: Problem, *, wants_norm: bool) -> "Direct":
        job = job_of(problem)
        if problem.upsample:
            job = dataclasses.replace(job, taps=(job.taps[0], 2, 2), phases=2)
        fusable = wants_norm and job.out_channels == problem.out_channels
        tiles, cycles = choose_tiles(job, fusable)
        fused = fusable and tiles.channels == job.out_channels
        kernel = Kernel(
            job, tiles, origin_of(problem), problem.next_norm if fused else None, problem.keep_raw or not fused
        )
        # The history is copied out of the input, and a norm that nobody has applied takes a pass.
        has_to_norm = (problem.norm is not None or problem.bounded) and not problem.normed
        passes = 4 + (2 * problem.positions[1] if has_to_norm else 0)
        return cls(problem, kernel, cycles + _pass_cycles(problem, passes, problem.in_channels))

    def pack(self, weights: Weights) -> tuple[Filters, Any]:
        kernel = weights.kernel[None]
        if self.problem.upsample:
            kernel = upsampling.fold_kernel(weights.kernel)
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:4], 4, -1), 4, 0)
        channels = self.kernel.job.out_channels
        kernel = widen(kernel.astype(self.problem.dtype), channels)
        next_gain = None if self.kernel.next_norm is None else weights.next_gain
        return self.kernel.pack(kernel, widen(weights.bias, channels), next_gain), weights.gain

    def run(self, operands: Operands, packed: tuple[Filters, Any]) -> Result:
        job, (filters, gain) = self.kernel.job, packed
        x = activate(self.problem, operands.x, gain)
        inputs = for_kernel(job, operands._replace(x=x))
        # A minor layer leaves its residual to XLA, so that one kernel serves all the layers of its shape.
        residual, late = (None, operands.residual) if self.problem.minor else (operands.residual, None)
        raw, activated = self.kernel(inputs._replace(residual=widen(residual, job.out_channels)), filters)
        raw = None if raw is None else finish(raw[..., : self.problem.out_channels], None, late, x.dtype)
        return Result(raw, activated, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class Winograd:
    """A pass that norms and transforms, and one launch for all the products, which it or a last pass combines."""

    problem: Problem
    m: int
    kernel: Kernel | winograd_kernel.Kernel
    cycles: float

    @classmethod
    def of(cls, problem: Problem, m: int, *, combines: bool) -> "Winograd":
        batch, frames, height, width = problem.positions
        products = math.ceil(frames / m) * (m + 2)
        job = dataclasses.replace(
            job_of(problem), positions=(batch, products, height, width), taps=(1, 3, 3), banks=m + 2, combines=combines
        )
        tiles, cycles = choose_tiles(job, False)
        cycles += _pass_cycles(problem, frames + 4 + products, problem.in_channels)
        if not combines:
            cycles += _pass_cycles(problem, products + 1.5 * frames, problem.out_channels)
        return cls(problem, m, (winograd_kernel.Kernel if combines else Kernel)(job, tiles, origin_of(problem)), cycles)

    def pack(self, weights: Weights) -> tuple[Filters, winograd.Packed]:
        packed, kernel = winograd.pack(self.problem, (self.m, 0, 0), weights), self.kernel
        filters = kernel.pack(packed.filters[:, None]) if isinstance(kernel, Kernel) else kernel.pack(packed)
        return filters, packed._replace(filters=packed.filters[:0])

    def run(self, operands: Operands, packed: tuple[Filters, winograd.Packed]) -> Result:
        problem, m, (filters, weights) = self.problem, self.m, packed
        frames = problem.positions[1]
        if operands.notes.bound is not None:
            weights = winograd.for_operands((m, 0, 0), weights, operands)
            if not isinstance(self.kernel, Kernel):
                filters = self.kernel.rescaled(filters, weights.output_scale)

        def in_xla(video: jax.Array | None) -> Any:
            if video is None:
                return None
            mixed = jnp.stack(winograd.transform_inputs(video, m, weights.input_scale, jnp.float16), 2)
            return mixed.reshape(len(video), -1, *video.shape[2:])

        x, history = operands.x, operands.history
        if history is not None and history.shape[1] <= 2 and transforms.fits(x.shape) and can_update_in_place(x):
            norm, source = None if problem.normed else problem.norm, operands.notes.source
            video = source if norm is None and transforms.can_read(source) else x
            gain = None if norm is None else weights.gain
            mixed, history = transforms.transform_inputs((m, norm), video, history, gain, weights.input_scale)
        else:
            x = activate(problem, x, weights.gain)
            mixed, history = in_xla(join(1, history, x)), next_history(history, x)
        inputs = for_kernel(self.kernel.job, Operands(mixed, None, in_xla(operands.above), in_xla(operands.below)))
        if not isinstance(self.kernel, Kernel):
            return Result(self.kernel(inputs._replace(residual=operands.residual), filters, x.dtype), None, history)
        products, _ = self.kernel(inputs, filters)
        assert products is not None
        if transforms.fits(products.shape):
            y = transforms.transform_outputs(
                (m, frames, x.dtype), products, weights.output_scale, weights.bias, operands.residual
            )
        else:
            parts = [products[:, i :: m + 2] for i in range(m + 2)]
            y = winograd.transform_outputs(parts, frames, weights, operands.residual, x.dtype)
        return Result(y, None, history)


def _pass_cycles(problem: Problem, frames: float, channels: int) -> float:
    """Of a launch that reads and writes so many frames in all."""
    batch, _, height, width = problem.positions
    return LAUNCH_CYCLES + 2 * batch * frames * height * width * channels / MEMORY_BYTES_PER_CYCLE
