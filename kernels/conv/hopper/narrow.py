"""Hopper's methods for a last layer of a few channels, which would leave the multiplier waiting for its input."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.compilation.in_place import can_update_in_place
from jaxvae.kernels.conv.hopper import projection
from jaxvae.kernels.conv.hopper.direct_kernel import Kernel
from jaxvae.kernels.conv.hopper.operands import for_kernel, job_of, origin_of
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import choose_tiles
from jaxvae.kernels.conv.hopper.transforms import in_one_row
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, finish, join, next_history, widen


@dataclasses.dataclass(frozen=True)
class Narrow:
    """The three column taps become output channels, so that the input is read a third as often, and are added after."""

    problem: Problem
    kernel: Kernel

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Pixels; or, where three time taps make it worth one more rounding, patches of four."""
        most = 12 if problem.taps[0] == 3 and problem.in_channels >= 128 else 5
        return problem.out_channels <= most and not problem.upsample

    @classmethod
    def of(cls, problem: Problem) -> "Narrow":
        batch, frames, height, width = problem.positions
        positions = (batch, frames, height, width + 2 - sum(problem.padding[2]))
        job = job_of(dataclasses.replace(problem, kernel_shape=(*problem.kernel_shape[:4], 3 * problem.out_channels)))
        job = dataclasses.replace(job, positions=positions, taps=(problem.taps[0], 3, 1))
        return cls(problem, Kernel(job, choose_tiles(job, False)[0], (origin_of(problem)[0], 0)))

    def pack(self, weights: Weights) -> tuple[Filters, Any, Any]:
        kernel = jnp.concatenate(jnp.split(weights.kernel.astype(self.problem.dtype), 3, 2), 4)
        return self.kernel.pack(widen(kernel[None], self.kernel.job.out_channels)), weights.bias, weights.gain

    def run(self, operands: Operands, packed: tuple[Filters, Any, Any]) -> Result:
        problem, (filters, bias, gain) = self.problem, packed
        x = activate(problem, operands.x, gain)
        parts, _ = self.kernel(for_kernel(self.kernel.job, operands._replace(x=x)), filters)
        assert parts is not None
        parts = jnp.pad(parts, [(0, 0)] * 3 + [problem.padding[2], (0, 0)])
        width, n = problem.positions[3], problem.out_channels
        left, middle, right = (parts[..., i : i + width, i * n : (i + 1) * n].astype(jnp.float32) for i in range(3))
        y = finish(left + middle + right, bias, operands.residual, x.dtype)
        return Result(y, None, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class Projected:
    """For a layer that has to norm its input: all nine taps in space become output channels of that pass."""

    problem: Problem
    otherwise: Narrow

    @staticmethod
    def suits(problem: Problem) -> bool:
        has_to_norm = problem.norm is not None and not problem.normed
        return has_to_norm and problem.taps[0] == 3 and 9 * problem.out_channels <= projection.OUTPUTS

    def pack(self, weights: Weights) -> tuple[jax.Array, Any]:
        kernel = jnp.moveaxis(weights.kernel, 3, 1).reshape(3, self.problem.in_channels, -1)
        return widen(kernel.astype(self.problem.dtype), projection.OUTPUTS), self.otherwise.pack(weights)

    def run(self, operands: Operands, packed: tuple[jax.Array, Any]) -> Result:
        problem, (kernel, (_, bias, gain)), (x, history, above, below, residual, *_) = self.problem, packed, operands
        if history is None or history.shape[1] != 2 or not (projection.fits(x.shape) and can_update_in_place(x)):
            return self.otherwise.run(operands, packed[1])

        def in_xla(halo: jax.Array | None) -> jax.Array | None:
            if halo is None:
                return None
            taps = jnp.concatenate([halo[:, i : i + x.shape[1]] for i in range(3)], 4)
            return jnp.moveaxis(taps @ kernel.reshape(-1, kernel.shape[2]), 4, 2)

        planes, kept = projection.project(problem.norm, *in_one_row((x, history)), gain.astype(jnp.float32), kernel)
        planes, history = planes.reshape(*planes.shape[:3], *x.shape[2:4]), kept.reshape(history.shape)
        planes = jnp.pad(join(3, in_xla(above), planes, in_xla(below)), [(0, 0)] * 3 + [*problem.padding[1:]])
        (_, _, height, width), n = problem.positions, problem.out_channels
        first, *rest = (
            planes[:, :, tap * n : (tap + 1) * n, row : row + height, column : column + width].astype(jnp.float32)
            for tap, (row, column) in enumerate(itertools.product(range(3), repeat=2))
        )
        y = finish(jnp.moveaxis(sum(rest, first), 2, 4), bias, residual, x.dtype)
        # Left to itself, XLA keeps the whole video in planes, and transposes it into a second copy at the end.
        return Result(jax.lax.optimization_barrier(y.reshape(-1)).reshape(y.shape), None, history)
