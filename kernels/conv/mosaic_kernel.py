"""The convolution kernel for Hopper: an implicit matrix product in Pallas (Mosaic GPU).

Each multiprocessor works through a list of output tiles. One warpgroup feeds a ring of shared-memory stages through
the copy engine, and two multiply, each taking half of the tile's rows.

Nothing is concatenated or padded first. Each load picks its source among history, input and halo rows, and the copy
engine fills what lies outside the picture with zeros. A stage holds the tile with a row more on each side, so the row
taps are views of one load. The residual rides the same ring and is added by multiplying it with an identity.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels._norm import Norm
from jaxvae.kernels._store import stored
from jaxvae.kernels.conv.mosaic_tiles import Job, Tiles
from jaxvae.kernels.conv.problem import Operands

_MULTIPLIERS = 2
_PIECE = 64
"""Pixels in one matrix instruction."""


class Filters(NamedTuple):
    kernel: jax.Array
    """(bank and phase and step, row tap, out_channels, depth)"""
    identity: jax.Array
    bias: jax.Array | None = None
    next_gain: jax.Array | None = None


class _Scratch(NamedTuple):
    # The copy engine addresses pixels by row and column, and the multiplier as one list. The two views of a buffer
    # coincide because its last dimension is exactly as wide as the swizzle.
    pixels: Any
    filters: Any
    staging: Any
    filled: Any
    emptied: Any


class _Tile(NamedTuple):
    sample: Any
    frame: Any
    row: Any
    column: Any
    phase: tuple[Any, Any]
    block: Any
    edges: tuple[Any, Any]
    """Whether it touches the top, and the bottom."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    job: Job
    tiles: Tiles
    origin: tuple[int, int]
    """The input row and column under the first tap of output (0, 0)."""
    next_norm: Norm | None = None
    keep_raw: bool = True

    def pack(self, kernel: jax.Array, bias: Any = None, next_gain: Any = None) -> Filters:
        """`kernel` is (bank and phase, time, row, column, in_channels, out_channels), in the operands' dtype."""
        depth, channels = self.job.depth, self.tiles.channels
        kernel = jnp.pad(kernel, [(0, 0)] * 4 + [(0, -kernel.shape[4] % depth), (0, 0)])
        kernel = kernel.reshape(*kernel.shape[:4], -1, depth, kernel.shape[5]).transpose(0, 1, 3, 4, 2, 6, 5)
        identity = jnp.eye(channels, channels + -channels % depth, dtype=kernel.dtype).reshape(channels, -1, depth)
        vectors = (None if v is None else v.astype(jnp.float32).reshape(-1, channels) for v in (bias, next_gain))
        return Filters(kernel.reshape(-1, *kernel.shape[4:]), identity.swapaxes(0, 1), *vectors)

    @stored
    def __call__(self, operands: Operands, filters: Filters) -> tuple[jax.Array | None, jax.Array | None]:
        """(raw, activated). Halos are one row each, and channel counts are multiples of 8."""
        job, dtype = self.job, operands.x.dtype
        batch, frames, height, width = job.positions
        view = (batch * frames, height, job.phases, width, job.phases * job.out_channels)
        if operands.residual is not None:
            operands = operands._replace(residual=operands.residual.reshape(view))
        inputs, structure = jax.tree.flatten((operands, filters))
        wanted = self.keep_raw, self.next_norm is not None

        def causal_conv(*refs: Any) -> None:
            outputs = refs[len(inputs) : -len(_Scratch._fields)]
            operand_refs, filter_refs = jax.tree.unflatten(structure, refs[: len(inputs)])
            self._body(operand_refs, filter_refs, outputs, _Scratch(*refs[-len(_Scratch._fields) :]))

        results = plgpu.kernel(
            causal_conv,
            out_type=[jax.ShapeDtypeStruct(view, dtype)] * sum(wanted),
            scratch_types=list(self._scratch(dtype)),
            grid=(self._workers,),
            grid_names=("worker",),
            num_threads=_MULTIPLIERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*inputs)
        results = [y.reshape(batch, frames, height * job.phases, width * job.phases, -1) for y in results]
        return results[0] if wanted[0] else None, results[-1] if wanted[1] else None

    @property
    def _workers(self) -> int:
        return min(self.job.cores, math.prod(self.tiles.counts(self.job)))

    @property
    def _loads(self) -> int:
        """Copies per stage: the filters, the pixels, and with halos the rows above and below apart."""
        return 4 if self.job.halos else 2

    def _scratch(self, dtype: Any) -> _Scratch:
        (rows, columns, channels, stages), depth = self.tiles, self.job.depth

        def as_matrix(*shape: int) -> Any:
            transforms = plgpu.TilingTransform((8, shape[-1])), plgpu.SwizzleTransform(2 * shape[-1])
            return plgpu.SMEM(shape, dtype, transforms=transforms)

        def both_views(count: tuple[int, ...], rows: int, width: int) -> Any:
            box = plgpu.SMEM((*count, rows, columns, width), dtype, transforms=(plgpu.SwizzleTransform(2 * width),))
            return plgpu.RefUnion(box, as_matrix(*count, rows * columns, width))

        strip = min(channels, 32)
        return _Scratch(
            pixels=both_views((stages,), rows + 2, depth),
            filters=as_matrix(stages, self.job.taps[1], channels, depth),
            staging=both_views((2 * _MULTIPLIERS, self.tiles.store_channels // strip), _PIECE // columns, strip),
            filled=plgpu.Barrier(num_arrivals=self._loads, num_barriers=stages),
            emptied=plgpu.Barrier(num_arrivals=_MULTIPLIERS, num_barriers=stages),
        )

    def _body(self, operands: Operands, filters: Filters, outputs: tuple[Any, ...], scratch: _Scratch) -> None:
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        count = lax.div(math.prod(self.tiles.counts(self.job)) - worker + self._workers - 1, self._workers)
        extra = 0 if operands.residual is None else filters.identity.shape[0]
        steps = self.job.steps + extra

        @pl.when(warpgroup == _MULTIPLIERS)
        def _feed() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, count)
            def _(i: jax.Array) -> None:
                self._load_tile(self._locate(i * self._workers + worker), i * steps, extra, operands, filters, scratch)

        @pl.when(warpgroup < _MULTIPLIERS)
        def _work() -> None:
            plgpu.set_max_registers(232, action="increase")

            @pl.loop(0, count)
            def _(i: jax.Array) -> None:
                tile = self._locate(i * self._workers + worker)
                sums = self._multiply(tile, warpgroup, i * steps, extra, filters, scratch)
                self._store(sums, tile, i, filters, outputs, scratch)

            plgpu.wait_smem_to_gmem(0)

    def _locate(self, index: jax.Array) -> _Tile:
        """Tiles that run at the same time share their inputs in L2: neighbours in time, or else one bank's filters."""
        counts, place = self.tiles.counts(self.job), {}
        for axis in (5, 4, 3, 2, 1, 0) if self.job.banks > 1 else (5, 4, 1, 3, 2, 0):
            index, place[axis] = _divmod(index, counts[axis])
        row, edges = place[2] * self.tiles.rows, (place[2] == 0, place[2] == counts[2] - 1)
        if self.job.halos:
            # The last tile moves up, so that the halo below is the row after it. Not by `minimum`: CUDA 13.0's
            # assembler miscompiles a 16-bit minimum whose result is then compared with the bound.
            row -= jnp.where(edges[1], -self.job.positions[2] % self.tiles.rows, 0)
        column, phase = place[3] * self.tiles.columns, _divmod(place[4], self.job.phases)
        return _Tile(place[0], place[1], row, column, phase, place[5], edges)

    def _region(self, tile: _Tile, row: Any, rows: int, channel: Any, channels: int) -> tuple[Any, ...]:
        """Part of a tile, as an index into the output or the residual."""
        channel = tile.phase[1] * self.job.out_channels + tile.block * self.tiles.channels + channel
        frame = tile.sample * self.job.positions[1] + tile.frame
        columns = pl.ds(tile.column, self.tiles.columns)
        return frame, pl.ds(tile.row + row, rows), tile.phase[0], columns, pl.ds(channel, channels)

    def _load_tile(
        self, tile: _Tile, begun: jax.Array, extra: int, operands: Any, filters: Any, scratch: _Scratch
    ) -> None:
        job, rows, box = self.job, self.tiles.rows, scratch.pixels[0]

        def claim(step: jax.Array) -> tuple[Any, Any]:
            slot = lax.rem(begun + step, self.tiles.stages)
            pl.when(begun + step >= self.tiles.stages)(lambda: plgpu.barrier_wait(scratch.emptied.at[slot]))
            return slot, lambda source, target: plgpu.copy_gmem_to_smem(source, target, scratch.filled.at[slot])

        @pl.loop(0, job.steps)
        def _(step: jax.Array) -> None:
            slot, copy = claim(step)
            taps, part = _divmod(step, math.ceil(job.in_channels / job.depth))
            time_tap, column_tap = _divmod(taps, job.taps[2])
            frame, past = tile.frame + time_tap, 0 if operands.history is None else operands.history.shape[1]
            column = tile.column + self.origin[1] + tile.phase[1] + column_tap
            across = pl.ds(column, self.tiles.columns), pl.ds(part * job.depth, job.depth)

            def load(source: Any, index: Any) -> None:
                def rows_of(ref: Any, frame: Any, row: Any, to: int, count: int) -> Any:
                    target = box.at[slot, pl.ds(to, count)]
                    return lambda: copy(ref.at[(tile.sample, frame, pl.ds(row, count), *across)], target)

                if not job.halos:
                    return rows_of(source, index, tile.row + self.origin[0], 0, rows + 2)()
                rows_of(source, index, tile.row, 1, rows)()
                for halo, edge, to in zip((operands.above, operands.below), tile.edges, (0, rows + 1), strict=True):
                    pl.when(edge)(rows_of(halo, frame, 0, to, 1))
                    pl.when(jnp.logical_not(edge))(rows_of(source, index, tile.row - 1 + to, to, 1))

            if past:
                pl.when(frame < past)(lambda: load(operands.history, frame))
                pl.when(frame >= past)(lambda: load(operands.x, frame - past))
            else:
                load(operands.x, frame)
            bank = (_divmod(tile.frame, job.banks)[1] * job.phases + tile.phase[0]) * job.phases + tile.phase[1]
            block = pl.ds(pl.multiple_of(tile.block * self.tiles.channels, 8), self.tiles.channels)
            copy(filters.kernel.at[bank * job.steps + step, :, block], scratch.filters.at[slot])

        def load_residual(part: jax.Array) -> None:
            slot, copy = claim(job.steps + part)
            region = self._region(tile, 0, rows, part * job.depth, job.depth)
            copy(operands.residual.at[region], box.at[slot, pl.ds(0, rows)])
            copy(filters.identity.at[part], scratch.filters.at[slot, 0])
            for _ in range(self._loads - 2):
                plgpu.barrier_arrive(scratch.filled.at[slot])

        if extra:
            pl.loop(0, extra)(load_residual)

    def _multiply(
        self, tile: _Tile, warpgroup: jax.Array, begun: jax.Array, extra: int, filters: Filters, scratch: _Scratch
    ) -> jax.Array:
        rows, columns, channels, stages = self.tiles
        shape = (rows * columns // _MULTIPLIERS, channels)

        def release(step: Any) -> None:
            plgpu.barrier_arrive(scratch.emptied.at[lax.rem(begun + step, stages)])

        def consume(sums: Any, taps: int, first_row: Any, step: jax.Array) -> None:
            slot = lax.rem(begun + step, stages)
            plgpu.barrier_wait(scratch.filled.at[slot])
            for tap in range(taps):
                start = pl.multiple_of(warpgroup * shape[0] + (first_row + tap) * columns, 8)
                pixels = scratch.pixels[1].at[slot, pl.ds(start, shape[0])]
                plgpu.wgmma(sums, pixels, scratch.filters.at[slot, tap].transpose((1, 0)))
                if tap == 0:  # With only this product in flight, the previous stage has been read.
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: release(step - 1))

        def accumulate(sums: Any) -> None:
            pl.loop(0, self.job.steps)(functools.partial(consume, sums, self.job.taps[1], tile.phase[0]))
            if extra:
                pl.loop(self.job.steps, self.job.steps + extra)(functools.partial(consume, sums, 1, 0))

        if filters.bias is None:
            start = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
        else:
            start = _per_channel(filters.bias, tile.block, shape)
        sums = pl.run_state(accumulate)(plgpu.ACC.init(start))
        release(self.job.steps + extra - 1)
        return sums

    def _store(
        self, sums: jax.Array, tile: _Tile, done: jax.Array, filters: Filters, outputs: Any, scratch: _Scratch
    ) -> None:
        """Sends this warpgroup's half of a tile out through shared memory, after `done` earlier tiles."""
        (box, matrix), warpgroup = scratch.staging, lax.axis_index("warpgroup")
        strips, rows, _, strip = box.shape[1:]
        pieces = [sums[first : first + _PIECE] for first in range(0, len(sums), _PIECE)]
        groups = range(0, self.tiles.channels, strips * strip)

        def send(y: jax.Array, output: int, piece: jax.Array) -> None:
            y, row = y.astype(matrix.dtype), warpgroup * (self.tiles.rows // _MULTIPLIERS) + piece * rows
            for group, first in enumerate(groups):
                # Two buffers alternate, so only the copy before last has to be out of the way.
                sent = ((done * len(pieces) + piece) * len(outputs) + output) * len(groups) + group
                slot = 2 * warpgroup + lax.rem(sent, 2)
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                for i in range(strips):
                    matrix[slot, i] = y[:, first + i * strip : first + (i + 1) * strip]
                plgpu.commit_smem()
                for i in range(strips):
                    region = self._region(tile, row, rows, first + i * strip, strip)
                    plgpu.copy_smem_to_gmem(box.at[slot, i], outputs[output].at[region], commit_group=False)
                plgpu.commit_smem_to_gmem_group()

        def finish(piece: jax.Array, waiting: list[jax.Array]) -> list[jax.Array]:
            if self.keep_raw:
                send(waiting[0], 0, piece)
            if self.next_norm is not None:
                gain = _per_channel(filters.next_gain, 0, waiting[0].shape)
                send(normalize(self.next_norm, waiting[0], gain, plgpu.Layout.WGMMA), len(outputs) - 1, piece)
            # Registers cannot be indexed, so the pieces move up. Unrolling instead makes compiling far slower.
            return waiting[1:] + waiting[-1:]

        lax.fori_loop(0, len(pieces), finish, pieces)


def normalize(norm: Norm, y: jax.Array, gain: jax.Array, layout: Any) -> jax.Array:
    """`norm` on (pixels, channels) in registers. With h = y / 2, SiLU is h + h tanh(h): one special-function step."""
    factor = norm.inverse_rms(y) * (0.5 if norm.silu else 1.0)
    y = y * plgpu.layout_cast(lax.broadcast_in_dim(factor, y.shape, [0]), layout) * gain
    return y + y * jnp.tanh(y) if norm.silu else y


def load_as(layout: Any, ref: Any) -> jax.Array:
    """Reads global memory straight into registers."""
    load: Any = plgpu.load  # Its signature is another in the oldest JAX that we are type-checked against.
    return load(ref, layout=layout, optimized=False)


def _per_channel(ref: Any, block: Any, shape: tuple[int, ...]) -> jax.Array:
    vector = load_as(plgpu.Layout.WGMMA.reduce(0), ref.at[block])
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [1]), plgpu.Layout.WGMMA)


def _divmod(index: Any, count: int) -> tuple[Any, Any]:
    """For indices that are not negative, which spares the sign fix-ups of `divmod`."""
    return lax.div(index, count), lax.rem(index, count)
