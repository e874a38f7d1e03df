"""Hopper's methods for a last layer of a few channels, which would leave the tensor cores waiting for their input."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import PyTree

from jaxvae.compilation.in_place import can_update_in_place, fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.kernels.conv.hopper.direct_kernel import DirectKernel
from jaxvae.kernels.conv.hopper.float32 import kernel_for
from jaxvae.kernels.conv.hopper.pipeline import Filters, as_matrix
from jaxvae.kernels.conv.hopper.registers import PASS_PARAMS, load_as, normalize, per_channel, store_scattered
from jaxvae.kernels.conv.hopper.tiles import ConvShape, choose_tiles
from jaxvae.kernels.conv.hopper.transforms import in_one_row
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, finish, join, next_history, widen
from jaxvae.kernels.norm import Norm

_PLANES = 32
_PIXELS = 64
_MAX_CHANNELS = 96

_Carry = tuple[list[jax.Array], jax.Array]
"""The last normed frames, and the next raw one, which is read a step early to hide the wait."""


@dataclasses.dataclass(frozen=True)
class HopperNarrow:
    """A method whose three column taps become output channels, so that the input is read a third as often."""

    problem: Problem
    kernel: DirectKernel

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Takes up to 3 output channels. From a wide input, one more rounding is worth it for 5, or 12 in a video."""
        most = 3 if problem.in_channels < 128 else 12 if problem.taps[0] == 3 else 5
        return problem.out_channels <= most and not problem.upsample

    @classmethod
    def of(cls, problem: Problem) -> "HopperNarrow":
        batch, frames, height, width = problem.positions
        positions = (batch, frames, height, width + 2 - sum(problem.padding[2]))
        conv = ConvShape.of(
            dataclasses.replace(problem, kernel_shape=(*problem.kernel_shape[:4], 3 * problem.out_channels))
        )
        conv = dataclasses.replace(conv, positions=positions, taps=(problem.taps[0], 3, 1))
        return cls(problem, kernel_for(conv)(conv, choose_tiles(conv, False)[0], (problem.origin[0], 0)))

    def pack(self, weights: Weights) -> tuple[Filters, PyTree, PyTree]:
        kernel = jnp.concatenate(jnp.split(weights.kernel.astype(self.problem.dtype), 3, 2), 4)
        filters = self.kernel.pack(widen(kernel[None], self.kernel.conv.out_channels), gain=weights.gain)
        return filters, weights.bias, weights.gain

    def run(self, operands: Operands, packed: tuple[Filters, PyTree, PyTree]) -> Result:
        problem, (filters, bias, gain) = self.problem, packed
        x = activate(problem, operands.x, gain)
        parts, _ = self.kernel(self.kernel.inputs(operands._replace(x=x)), filters)
        assert parts is not None
        parts = jnp.pad(parts, [(0, 0)] * 3 + [problem.padding[2], (0, 0)])
        width, n = problem.positions[3], problem.out_channels
        left, middle, right = (parts[..., i : i + width, i * n : (i + 1) * n].astype(jnp.float32) for i in range(3))
        y = finish(left + middle + right, bias, operands.residual, x.dtype)
        return Result(y, None, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class Projected:
    """A method for up to 96 channels in and 3 out, whose norm's pass also multiplies, with nine taps as outputs."""

    problem: Problem
    otherwise: HopperNarrow

    @staticmethod
    def suits(problem: Problem) -> bool:
        has_to_norm = problem.norm is not None and not problem.normed
        return problem.is_half and has_to_norm and problem.taps[0] == 3 and 9 * problem.out_channels <= _PLANES

    def pack(self, weights: Weights) -> tuple[jax.Array, PyTree]:
        kernel = jnp.moveaxis(weights.kernel, 3, 1).reshape(3, self.problem.in_channels, -1)
        return widen(kernel.astype(self.problem.dtype), _PLANES), self.otherwise.pack(weights)

    def run(self, operands: Operands, packed: tuple[jax.Array, PyTree]) -> Result:
        problem, (kernel, (_, bias, gain)), (x, history, above, below, residual, *_) = self.problem, packed, operands
        if history is None or history.shape[1] != 2 or not (_can_project(x.shape) and can_update_in_place(x)):
            return self.otherwise.run(operands, packed[1])

        def in_xla(halo: jax.Array | None) -> jax.Array | None:
            if halo is None:
                return None
            taps = jnp.concatenate([halo[:, i : i + x.shape[1]] for i in range(3)], 4)
            return jnp.moveaxis(taps @ kernel.reshape(-1, kernel.shape[2]), 4, 2)

        planes, kept = _project(problem.norm, *in_one_row((x, history)), gain.astype(jnp.float32), kernel)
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


def _can_project(shape: tuple[int, ...]) -> bool:
    """Returns whether the kernel takes this shape. It masks nothing, and holds four frames in registers."""
    return shape[2] * shape[3] % _PIXELS == shape[4] % 32 == 0 and shape[4] <= _MAX_CHANNELS


@exported_kernel
@fenced
def _project(
    norm: Norm, x: jax.Array, history: jax.Array, gain: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Norms `x` and convolves it along time, in one pass. Returns (batch, time, planes, height, width) and the history.

    The kernel is (history + 1, channels, planes). A warpgroup follows 64 pixels through time. It keeps their last
    normed frames in registers, multiplies them from there, and updates the history in place.
    """
    batch, frames, height, width, channels = x.shape
    history_ref = jax.new_ref(history.reshape(batch, -1, height * width, channels))

    def norm_and_project(x_ref: Any, gain_ref: Any, kernel_ref: Any, out_ref: Any, filters: Any, arrived: Any) -> None:
        # With four channels to a lane, a warp reads whole sectors of memory.
        wide, narrow = plgpu.Layout.WGMMA_UPCAST_2X, plgpu.Layout.WGMMA
        sample, pixels = lax.axis_index("sample"), pl.ds(lax.axis_index("pixels") * _PIXELS, _PIXELS)

        def read(frame: Any) -> jax.Array:
            return load_as(wide, x_ref.at[sample, jnp.minimum(frame, frames - 1), pixels])

        def one_frame(frame: jax.Array, carry: _Carry) -> _Carry:
            (past, raw), coming = carry, read(frame + 1)
            normed = normalize(norm, raw.astype(jnp.float32), per_channel(wide, gain_ref, raw.shape), wide)
            window = [*past, plgpu.layout_cast(normed.astype(x.dtype), narrow)]

            def multiply(sums: Any) -> jax.Array:
                for tap, y in enumerate(window):
                    plgpu.wgmma(sums, y, filters.at[tap])
                return sums[...].astype(x.dtype)

            y = plgpu.layout_cast(pl.run_scoped(multiply, plgpu.ACC((_PIXELS, _PLANES))), plgpu.Layout.WGMMA_TRANSPOSED)
            store_scattered(out_ref.at[sample, frame, :, pixels].transpose((1, 0)), y)
            return window[1:], coming

        plgpu.copy_gmem_to_smem(kernel_ref, filters, arrived)
        past = [load_as(narrow, history_ref.at[sample, i, pixels]) for i in range(history.shape[1])]
        first = read(0)
        plgpu.barrier_wait(arrived)
        for i, frame in enumerate(lax.fori_loop(0, frames, one_frame, (past, first))[0]):
            store_scattered(history_ref.at[sample, i, pixels], frame)

    y = plgpu.kernel(
        norm_and_project,
        out_type=jax.ShapeDtypeStruct((batch, frames, _PLANES, height * width), x.dtype),
        scratch_types=[as_matrix(kernel.shape, kernel.dtype), plgpu.Barrier()],
        grid=(batch, height * width // _PIXELS),
        grid_names=("sample", "pixels"),
        compiler_params=PASS_PARAMS,
    )(x.reshape(batch, frames, -1, channels), gain, kernel)
    return y.reshape(batch, frames, _PLANES, height, width), jax.freeze(history_ref).reshape(history.shape)
