"""What the Hopper convolutions share: an implicit matrix product in Pallas (Mosaic GPU).

Each multiprocessor works through a list of output tiles. One warpgroup feeds rings of shared-memory buffers through
the copy engine, and two multiply, each taking half of the tile. One ring holds patches: the tile and its border, for
one frame and one slice of channels. Another holds filters, one column of taps at a time.

Nothing is concatenated or padded first. Each load picks its source among history, input and halo rows, and the copy
engine fills what lies outside the picture with zeros.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels.conv.hopper import wgmma
from jaxvae.kernels.conv.hopper.tiles import Job, Tiles
from jaxvae.kernels.conv.hopper.wgmma import WINDOW
from jaxvae.kernels.conv.problem import Operands

MULTIPLIERS = 2


class Ring(NamedTuple):
    """Buffers that the feeding warpgroup fills in turn. Loads are numbered from the kernel's start."""

    buffers: Any
    filled: Any
    emptied: Any

    def slot(self, load: Any) -> Any:
        return lax.rem(load, self.buffers.shape[0])

    def claim(self, load: Any) -> tuple[Any, Any]:
        """The load's buffer, once it is free, and the barrier that its copies report to."""
        slot = self.slot(load)
        pl.when(load >= self.buffers.shape[0])(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
        return self.buffers.at[slot], self.filled.at[slot]

    def wait(self, load: Any) -> None:
        plgpu.barrier_wait(self.filled.at[self.slot(load)])

    def buffer(self, load: Any) -> Any:
        return self.buffers.at[self.slot(load)]

    def release(self, load: Any) -> None:
        plgpu.barrier_arrive(self.emptied.at[self.slot(load)])


class Rings(NamedTuple):
    patches: Ring
    filters: Ring
    vectors: Ring
    """One load for each tile."""


class Filters(NamedTuple):
    kernel: jax.Array
    """(block of channels, load, row tap and channel, depth)"""
    vectors: jax.Array
    """(block of channels, 2, channel): two numbers for each channel, such as its bias."""
    extra: Any = None


class Progress(NamedTuple):
    """How many loads have gone through the rings of patches and of filters."""

    patches: Any
    filters: Any

    def plus(self, more: "Progress", times: Any = 1) -> "Progress":
        return Progress(self.patches + more.patches * times, self.filters + more.filters * times)


class Tile(NamedTuple):
    sample: Any
    frame: Any
    row: Any
    column: Any
    phase: tuple[Any, Any]
    block: Any
    done: Any
    """How many tiles this multiprocessor has had before."""


@dataclasses.dataclass(frozen=True)
class Pipeline(abc.ABC):
    job: Job
    tiles: Tiles
    origin: tuple[int, int]
    """The input row and column under the first tap of output (0, 0)."""

    @abc.abstractmethod
    def feed(self, tile: Tile, rings: Rings, operands: Any, filters: Any) -> None:
        """Starts a tile's loads."""

    @abc.abstractmethod
    def work(self, tile: Tile, rings: Rings, operands: Any, filters: Any, outputs: Any, staging: Any) -> None:
        """Computes and stores this warpgroup's half of a tile."""

    def lay_out(self, kernel: jax.Array, *vectors: jax.Array | None) -> Filters:
        """`kernel` is (bank and phase, time, row, column, in_channels, out_channels), in the operands' dtype."""
        depth, channels = self.job.depth, self.tiles.channels
        kernel = jnp.pad(kernel, [(0, 0)] * 4 + [(0, -kernel.shape[4] % depth), (0, 0)])
        kernel = kernel.reshape(*kernel.shape[:4], -1, depth, kernel.shape[5] // channels, channels)
        kernel = kernel.transpose(6, 0, 1, 4, 3, 2, 7, 5).reshape(
            kernel.shape[6], -1, kernel.shape[2] * channels, depth
        )
        rows = [jnp.zeros(self.job.out_channels) if v is None else v for v in vectors]
        return Filters(kernel, jnp.stack([row.reshape(-1, channels) for row in rows], 1, dtype=jnp.float32))

    @property
    def convolution(self) -> Progress:
        """The loads of one tile's convolution."""
        return Progress(self.job.patches, self.job.patches * self.job.taps[2])

    @property
    def half(self) -> tuple[int, int]:
        """The shape of one warpgroup's sums."""
        return self.tiles.rows * self.tiles.columns // MULTIPLIERS, self.tiles.channels

    def corner(self) -> tuple[Any, Any]:
        """Where in the tile this warpgroup's window starts. The two lie side by side, or else one above the other."""
        warpgroup = lax.axis_index("warpgroup")
        return (0, warpgroup * WINDOW) if self.tiles.columns > WINDOW else (warpgroup * (self.half[0] // WINDOW), 0)

    def staging(self, count: tuple[int, ...], rows: int, channels: int, dtype: Any) -> Any:
        """Buffers for results, which the copy engine sees as (rows, 8, channels) and a warpgroup as a matrix.

        The two views coincide because the last dimension is exactly as wide as the swizzle.
        """
        matrix = as_matrix((*count, rows * WINDOW, channels), dtype)
        return plgpu.RefUnion(_as_box((*count, rows, WINDOW, channels), dtype), matrix)

    def launch(self, name: str, operands: Operands, filters: Filters, results: list[Any], staging: Any) -> Any:
        """Runs `feed` and `work` on every tile. `results` are shapes to make, or else references to update."""
        out_type = [y for y in results if isinstance(y, jax.ShapeDtypeStruct)]
        leaves, structure = jax.tree.flatten((operands, filters))
        total = math.prod(self.tiles.counts(self.job))
        workers = min(self.job.cores, total)

        def body(*refs: Any) -> None:
            *outputs, staging = refs[len(leaves) : -9]
            rings = Rings(Ring(*refs[-9:-6]), Ring(*refs[-6:-3]), Ring(*refs[-3:]))
            operands, filters = jax.tree.unflatten(structure, refs[: len(leaves)])
            worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")

            def feed(tile: Tile) -> None:
                plgpu.copy_gmem_to_smem(filters.vectors.at[tile.block], *rings.vectors.claim(tile.done))
                self.feed(tile, rings, operands, filters)

            def work(tile: Tile) -> None:
                rings.vectors.wait(tile.done)
                self.work(tile, rings, operands, filters, outputs or results, staging)
                rings.vectors.release(tile.done)

            def each_tile(task: Callable[[Tile], None]) -> None:
                count = lax.div(total - worker + workers - 1, workers)
                pl.loop(0, count)(lambda done: task(self._locate(done * workers + worker, done)))

            @pl.when(warpgroup == MULTIPLIERS)
            def _() -> None:
                plgpu.set_max_registers(40, action="decrease")
                each_tile(feed)

            @pl.when(warpgroup < MULTIPLIERS)
            def _() -> None:
                plgpu.set_max_registers(232, action="increase")
                each_tile(work)
                plgpu.wait_smem_to_gmem(0)

        body.__name__ = name
        return plgpu.kernel(
            body,
            out_type=out_type,
            scratch_types=[staging, *self._rings(operands.x.dtype)],
            grid=(workers,),
            grid_names=("worker",),
            num_threads=MULTIPLIERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(
                approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )(*leaves)

    def load_convolution(
        self, tile: Tile, frame: Any, bank: Any, begun: Progress, rings: Rings, operands: Any, filters: Any
    ) -> None:
        """Feeds the convolution of `bank`'s filters with the frames from `frame` on, counting the history."""
        job, past = self.job, 0 if operands.history is None else operands.history.shape[1]
        first = ((bank * job.phases + tile.phase[0]) * job.phases + tile.phase[1]) * self.convolution.filters

        @pl.loop(0, job.patches)
        def _(patch: jax.Array) -> None:
            time_tap, part = split(patch, job.patches // job.taps[0])
            target, now = rings.patches.claim(begun.patches + patch), frame + time_tap

            def load(source: Any, index: Any) -> None:
                self._load_patch(tile, part, source.at[tile.sample, index], operands, now, *target)

            if past:
                pl.when(now < past)(lambda: load(operands.history, now))
                pl.when(now >= past)(lambda: load(operands.x, now - past))
            else:
                load(operands.x, now)

            @pl.loop(patch * job.taps[2], (patch + 1) * job.taps[2])
            def _(step: jax.Array) -> None:
                source = filters.kernel.at[tile.block, first + step]
                plgpu.copy_gmem_to_smem(source, *rings.filters.claim(begun.filters + step))

    def load_whole_patch(self, source: Any, buffer: Any, barrier: Any) -> None:
        plgpu.copy_gmem_to_smem(source, buffer, barrier)
        for _ in range(self._copies_per_patch - 1):
            plgpu.barrier_arrive(barrier)

    def convolve(self, sums: jax.Array, tile: Tile, begun: Progress, rings: Rings) -> jax.Array:
        """Adds this warpgroup's half of what `load_convolution` feeds."""
        return self.multiply(sums, begun, rings, self.job.patches, self.job.taps[1:], tile.phase[0])

    def multiply(
        self, sums: jax.Array, begun: Progress, rings: Rings, patches: int, taps: tuple[int, ...], first_row: Any
    ) -> jax.Array:
        """Adds the next `patches`, each times its filters of (rows, columns) `taps`."""
        (row, column), steps, channels = self.corner(), patches * taps[1], self.tiles.channels

        def one_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            patch, column_tap = split(step, taps[1])
            patch, load = begun.patches + patch, begun.filters + step

            def release_previous() -> None:
                rings.filters.release(load - 1)
                pl.when(column_tap == 0)(lambda: rings.patches.release(patch - 1))

            pl.when(column_tap == 0)(lambda: rings.patches.wait(patch))
            rings.filters.wait(load)
            for tap in range(taps[0]):
                window = pl.ds(row + first_row + tap, len(sums) // WINDOW), pl.ds(column + column_tap, WINDOW)
                pixels = rings.patches.buffer(patch).at[window]
                filters = rings.filters.buffer(load).at[pl.ds(tap * channels, channels)]
                sums = wgmma.add_product(sums, pixels, filters)
                if tap == 0:  # With only this product in flight, the previous step's buffers have been read.
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(release_previous)
            return sums

        sums = wgmma.end(lax.fori_loop(0, steps, one_step, wgmma.begin(sums)))
        rings.filters.release(begun.filters + steps - 1)
        rings.patches.release(begun.patches + patches - 1)
        return sums

    @property
    def _copies_per_patch(self) -> int:
        return 3 if self.job.halos else 1

    def _rings(self, dtype: Any) -> list[Any]:
        job, tiles = self.job, self.tiles
        return [
            _as_box((tiles.patch_slots, *tiles.patch(job), job.depth), dtype),
            plgpu.Barrier(num_arrivals=self._copies_per_patch, num_barriers=tiles.patch_slots),
            plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=tiles.patch_slots),
            as_matrix((tiles.filter_slots, job.taps[1] * tiles.channels, job.depth), dtype),
            plgpu.Barrier(num_arrivals=1, num_barriers=tiles.filter_slots),
            plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=tiles.filter_slots),
            plgpu.SMEM((2, 2, tiles.channels), jnp.float32),
            plgpu.Barrier(num_arrivals=1, num_barriers=2),
            plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=2),
        ]

    def _locate(self, index: jax.Array, done: jax.Array) -> Tile:
        """Tiles that run at the same time share their inputs in L2: neighbours in time, or else one bank's filters."""
        counts, place = self.tiles.counts(self.job), {}
        for axis in (5, 4, 3, 2, 1, 0) if self.job.banks > 1 else (5, 4, 1, 3, 2, 0):
            index, place[axis] = split(index, counts[axis])
        row, column = place[2] * self.tiles.rows, place[3] * self.tiles.columns
        return Tile(place[0], place[1], row, column, split(place[4], self.job.phases), place[5], done)

    def _load_patch(
        self, tile: Tile, part: Any, picture: Any, operands: Any, frame: Any, buffer: Any, barrier: Any
    ) -> None:
        job, rows = self.job, self.tiles.rows
        column = tile.column + self.origin[1] + tile.phase[1]
        across = pl.ds(column, buffer.shape[1]), pl.ds(part * job.depth, job.depth)

        def copy(source: Any, row: Any, to: int, count: int) -> None:
            plgpu.copy_gmem_to_smem(source.at[(pl.ds(row, count), *across)], buffer.at[pl.ds(to, count)], barrier)

        if not job.halos:
            return copy(picture, tile.row + self.origin[0], 0, rows + 2)

        def rest(count: int, below: Any, row: Any) -> None:
            copy(picture, tile.row, 1, count)
            copy(below, row, 1 + count, 1)

        pl.when(tile.row == 0)(lambda: copy(operands.above.at[tile.sample, frame], 0, 0, 1))
        pl.when(tile.row != 0)(lambda: copy(picture, tile.row - 1, 0, 1))
        # In the last tile, stale rows follow the halo. They reach only results that lie outside the picture.
        last, remainder = divmod(job.positions[2] - 1, rows)
        pl.when(tile.row == last * rows)(lambda: rest(remainder + 1, operands.below.at[tile.sample, frame], 0))
        pl.when(tile.row != last * rows)(lambda: rest(rows, picture, tile.row + rows))


def split(index: Any, count: int) -> tuple[Any, Any]:
    """`divmod` for indices that are not negative, which spares its sign fix-ups."""
    return lax.div(index, count), lax.rem(index, count)


def _as_box(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(2 * shape[-1]),))


def as_matrix(shape: tuple[int, ...], dtype: Any) -> Any:
    transforms = plgpu.TilingTransform((8, shape[-1])), plgpu.SwizzleTransform(2 * shape[-1])
    return plgpu.SMEM(shape, dtype, transforms=transforms)
