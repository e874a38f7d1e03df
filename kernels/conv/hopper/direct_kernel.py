"""The direct convolution for Hopper, whose epilogue applies bias, residual and the next norm or activation.

TMA adds the result to the residual, in place. Where the kernel needs that sum itself, the residual instead goes through
the same ring buffers as the input, and is added by multiplying it with an identity.
"""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxvae.compilation.in_place import can_update_in_place, fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.kernels.conv.hopper.pipeline import CONSUMERS, Filters, LoadCounts, Pipeline, Rings, Tile, split
from jaxvae.kernels.conv.hopper.registers import normalize, per_channel, silu_of_twice, zeros
from jaxvae.kernels.conv.hopper.wgmma import WINDOW
from jaxvae.kernels.conv.problem import Operands, finish
from jaxvae.kernels.norm import Norm

_PIECE = 64
"""The pixels in one matrix instruction."""


@dataclasses.dataclass(frozen=True)
class DirectKernel(Pipeline):
    next_norm: Norm | None = None
    keep_raw: bool = True
    fuses_relu: bool = False
    adds: bool = False
    after: Literal["silu"] | Norm | None = None
    """What the sums go through before they meet the residual. The bias follows a norm."""

    def pack(self, kernel: jax.Array, bias: Any = None, next_gain: Any = None, gain: Any = None) -> Filters:
        """Lays the weights out. Only float32 needs the `gain` of the norm before, which bounds the input."""
        depth, channels = self.conv.depth, self.tiles.channels
        identity = jnp.eye(channels, channels + -channels % depth, dtype=kernel.dtype).reshape(channels, -1, depth)
        return self.lay_out(kernel, bias, next_gain)._replace(extra=identity.swapaxes(0, 1))

    def __call__(self, operands: Operands, filters: Filters) -> tuple[jax.Array | None, jax.Array | None]:
        """Returns `raw` and `activated`. Halos must be one row each, and channel counts multiples of 8."""
        residual, needs_sum = operands.residual, self.next_norm is not None or self.fuses_relu
        if (
            residual is not None
            and not needs_sum
            and residual.dtype == self._result_dtype(operands)
            and can_update_in_place(residual)
        ):
            return self._add(operands._replace(residual=None), filters, residual), None
        if residual is not None and (self.after is not None or self.conv.float32):
            y, _ = self._write(operands._replace(residual=None), filters)
            return finish(y, None, residual, y.dtype), None
        return self._write(operands, filters)

    @exported_kernel
    def _write(self, operands: Operands, filters: Filters) -> tuple[jax.Array | None, jax.Array | None]:
        conv, dtype = self.conv, self._result_dtype(operands)
        batch, frames, height, width = conv.positions
        if operands.residual is not None:
            operands = operands._replace(residual=operands.residual.reshape(self._view))
        wanted = self.keep_raw, self.next_norm is not None
        out_type = [jax.ShapeDtypeStruct(self._view, dtype)] * sum(wanted)
        results = self.launch("causal_conv", operands, filters, out_type, self._staging(dtype))
        results = [y.reshape(batch, frames, height * conv.phases, width * conv.phases, -1) for y in results]
        return results[0] if wanted[0] else None, results[-1] if wanted[1] else None

    @exported_kernel
    @fenced
    def _add(self, operands: Operands, filters: Filters, residual: jax.Array) -> jax.Array:
        out, adding = jax.new_ref(residual.reshape(self._view)), dataclasses.replace(self, adds=True)
        adding.launch("causal_conv", operands, filters, [out], self._staging(residual.dtype))
        return jax.freeze(out).reshape(residual.shape)

    def _result_dtype(self, operands: Operands) -> DTypeLike:
        return jnp.dtype(jnp.float32) if self.conv.float32 else operands.x.dtype

    @property
    def _view(self) -> tuple[int, ...]:
        """The shape in which the kernel sees a result, where each phase of an upsampling is a box for TMA."""
        (batch, frames, height, width), phases = self.conv.positions, self.conv.phases
        return batch * frames, height, phases, width, phases * self.conv.out_channels

    def _staging(self, dtype: DTypeLike) -> Any:
        strip = math.gcd(self.tiles.channels, 32)
        count = 2 * CONSUMERS, self.tiles.store_channels(self.conv) // strip
        return self.staging(count, _PIECE // WINDOW, strip, dtype)

    def _loads_before(self, tile: Tile, operands: Operands, filters: Filters) -> tuple[LoadCounts, LoadCounts, int]:
        """Counts the loads before this tile's convolution, those before its residual, and those of the residual."""
        parts = 0 if operands.residual is None else filters.extra.shape[0]
        before = LoadCounts(0, 0).plus(self.convolution.plus(LoadCounts(parts, parts)), tile.done)
        return before, before.plus(self.convolution), parts

    def _region(self, tile: Tile, corner: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Indexes a box of (rows, columns, channels), counted from the tile's corner, in the output or the residual."""
        channel = tile.phase[1] * self.conv.out_channels + tile.block * self.tiles.channels
        starts = tile.row + corner[0], tile.column + corner[1], channel + corner[2]
        rows, columns, channels = map(pl.ds, starts, shape)
        return tile.sample * self.conv.positions[1] + tile.frame, rows, tile.phase[0], columns, channels

    def produce(self, tile: Tile, rings: Rings, operands: Any, filters: Any) -> None:
        before, convolved, parts = self._loads_before(tile, operands, filters)
        bank = split(tile.frame, self.conv.banks)[1]
        self.load_convolution(tile, tile.frame, bank, before, rings, operands, filters)

        def load_residual(part: jax.Array) -> None:
            buffer, barrier = rings.patches.acquire(convolved.patches + part)
            region = self._region(tile, (0, 0, part * self.conv.depth), buffer.shape)
            self.load_whole_patch(operands.residual.at[region], buffer, barrier)
            buffer, barrier = rings.filters.acquire(convolved.filters + part)
            plgpu.copy_gmem_to_smem(filters.extra.at[part], buffer.at[pl.ds(0, self.tiles.channels)], barrier)

        if parts:
            pl.loop(0, parts)(load_residual)

    def consume(self, tile: Tile, rings: Rings, operands: Any, filters: Any, outputs: Any, staging: Any) -> None:
        (before, convolved, parts), vectors = (
            self._loads_before(tile, operands, filters),
            rings.vectors.buffer(tile.done),
        )
        if isinstance(self.after, Norm) or self.conv.float32:
            sums = zeros(plgpu.Layout.WGMMA, self.half)
        else:
            sums = per_channel(plgpu.Layout.WGMMA, vectors.at[0], self.half)
        sums = self.convolve(sums, tile, before, rings)
        if parts:
            sums = self.multiply(sums, convolved, rings, parts, (1, 1), 0)
        self._store(sums, tile, vectors, outputs, staging)

    def _raw(self, sums: jax.Array, vectors: Any) -> jax.Array:
        if isinstance(self.after, Norm):
            y = normalize(
                self.after, sums, per_channel(plgpu.Layout.WGMMA, vectors.at[1], sums.shape), plgpu.Layout.WGMMA
            )
            return y + per_channel(plgpu.Layout.WGMMA, vectors.at[0], sums.shape)
        if self.after == "silu":
            return silu_of_twice(0.5 * sums)
        return jnp.maximum(sums, 0.0) if self.fuses_relu else sums

    def _store(self, sums: jax.Array, tile: Tile, vectors: Any, outputs: Any, staging: Any) -> None:
        """Sends this warpgroup's half of a tile out through shared memory."""
        (box, matrix), (row, column) = staging, self.corner()
        strips, rows, _, strip = box.shape[1:]
        pieces = [sums[first : first + _PIECE] for first in range(0, len(sums), _PIECE)]
        groups = range(0, self.tiles.channels, strips * strip)

        def strip_of(y: jax.Array, first: int) -> jax.Array:
            y = y[:, first : first + strip]
            if not self.conv.float32:
                return y
            # The scaling is undone strip by strip, since whole vectors would not fit in the registers.
            bias, scale = (per_channel(plgpu.Layout.WGMMA, vectors.at[i, pl.ds(first, strip)], y.shape) for i in (0, 1))
            return y * scale + bias

        def send(y: jax.Array, output: int, piece: jax.Array) -> None:
            y = y.astype(matrix.dtype)
            for group, first in enumerate(groups):
                # Two buffers alternate, so only the copy before last has to be out of the way.
                sent = ((tile.done * len(pieces) + piece) * len(outputs) + output) * len(groups) + group
                slot = 2 * lax.axis_index("warpgroup") + lax.rem(sent, 2)
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                for i in range(strips):
                    matrix[slot, i] = strip_of(y, first + i * strip)
                plgpu.commit_smem()
                for i in range(strips):
                    region = self._region(tile, (row + piece * rows, column, first + i * strip), box.shape[2:])
                    ends = box.at[slot, i], outputs[output].at[region]
                    plgpu.copy_smem_to_gmem(*ends, commit_group=False, reduction_op="add" if self.adds else None)
                plgpu.commit_smem_to_gmem_group()

        def send_piece(piece: jax.Array, waiting: list[jax.Array]) -> list[jax.Array]:
            if self.keep_raw:
                send(self._raw(waiting[0], vectors), 0, piece)
            if self.next_norm is not None:
                gain = per_channel(plgpu.Layout.WGMMA, vectors.at[1], waiting[0].shape)
                send(normalize(self.next_norm, waiting[0], gain, plgpu.Layout.WGMMA), len(outputs) - 1, piece)
            # Registers cannot be indexed, so the pieces move up. Unrolling instead makes compiling far slower.
            return waiting[1:] + waiting[-1:]

        lax.fori_loop(0, len(pieces), send_piece, pieces)
