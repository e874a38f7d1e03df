"""The warp-specialised pipeline that the Hopper convolutions share: an implicit matrix product in Mosaic GPU.

Each multiprocessor works through a list of output tiles. A producer warpgroup fills ring buffers in shared memory by
TMA, and two consumers multiply, each taking half of the tile. One ring holds patches: the tile and its border, for one
frame and one slice of channels. Another holds filters, one column of taps at a time.

Nothing is concatenated or padded first. Each load picks its source among history, input and halo rows, and TMA fills
what lies outside the picture with zeros.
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
from jax.typing import DTypeLike

from jaxvae.kernels.conv.hopper import wgmma
from jaxvae.kernels.conv.hopper.tiles import ConvShape, TileShape
from jaxvae.kernels.conv.hopper.wgmma import WINDOW
from jaxvae.kernels.conv.problem import Operands, count_frames, join, widen

CONSUMERS = 2
PIPELINE_PARAMS = plgpu.CompilerParams(
    approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
)


class Ring(NamedTuple):
    """Buffers that the producer fills in turn, with their barriers. Loads are numbered from the kernel's start."""

    buffers: Any
    full: Any
    empty: Any

    def slot(self, load: Any) -> Any:
        return lax.rem(load, self.buffers.shape[0])

    def acquire(self, load: Any) -> tuple[Any, Any]:
        """Waits until a load's buffer is free, and returns it with the barrier that its copies report to."""
        slot = self.slot(load)
        pl.when(load >= self.buffers.shape[0])(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return self.buffers.at[slot], self.full.at[slot]

    def wait(self, load: Any) -> None:
        plgpu.barrier_wait(self.full.at[self.slot(load)])

    def buffer(self, load: Any) -> Any:
        return self.buffers.at[self.slot(load)]

    def release(self, load: Any) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(load)])


class Rings(NamedTuple):
    patches: Ring
    filters: Ring
    vectors: Ring
    """The ring for `Filters.vectors`, which takes one load for each tile."""


class Filters(NamedTuple):
    kernel: jax.Array
    """The weights, as (block of channels, load, row tap and channel, depth)."""
    vectors: jax.Array
    """Two numbers for each channel, such as its bias, as ([sample,] block of channels, 2, channel)."""
    extra: Any = None


class LoadCounts(NamedTuple):
    """How many loads have gone through the rings of patches and of filters."""

    patches: Any
    filters: Any

    def plus(self, more: "LoadCounts", times: Any = 1) -> "LoadCounts":
        return LoadCounts(self.patches + more.patches * times, self.filters + more.filters * times)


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
    conv: ConvShape
    tiles: TileShape
    origin: tuple[int, int]
    """The input row and column under the first tap of output (0, 0)."""

    @abc.abstractmethod
    def produce(self, tile: Tile, rings: Rings, operands: Any, filters: Any) -> None:
        """Starts a tile's loads."""

    @abc.abstractmethod
    def consume(self, tile: Tile, rings: Rings, operands: Any, filters: Any, outputs: Any, staging: Any) -> None:
        """Computes and stores this warpgroup's half of a tile."""

    def lay_out(self, kernel: jax.Array, *vectors: jax.Array | None) -> Filters:
        """Packs a `kernel` of (bank and phase, time, row, column, in, out), in the operands' dtype, for loading."""
        depth, channels = self.conv.depth, self.tiles.channels
        kernel = jnp.pad(kernel, [(0, 0)] * 4 + [(0, -kernel.shape[4] % depth), (0, 0)])
        kernel = kernel.reshape(*kernel.shape[:4], -1, depth, kernel.shape[5] // channels, channels)
        kernel = kernel.transpose(6, 0, 1, 4, 3, 2, 7, 5).reshape(
            kernel.shape[6], -1, kernel.shape[2] * channels, depth
        )
        rows = [jnp.zeros(self.conv.out_channels) if v is None else v for v in vectors]
        return Filters(kernel, jnp.stack([row.reshape(-1, channels) for row in rows], 1, dtype=jnp.float32))

    def inputs(self, operands: Operands) -> Operands:
        """Returns the input, history and halos, copied only in the odd cases that the kernel cannot read in place."""
        x, history, above, below, *_ = operands
        if not self.conv.halos and (above is not None or below is not None):
            x, history, above, below = join(2, above, join(1, history, x), below), None, None, None
        return Operands(*(widen(video, self.conv.in_channels) for video in (x, history, above, below)))

    @property
    def convolution(self) -> LoadCounts:
        """The loads of one tile's convolution."""
        return LoadCounts(self.conv.patches, self.conv.patches * self.conv.taps[2])

    @property
    def half(self) -> tuple[int, int]:
        """The shape of one warpgroup's sums."""
        return self.tiles.rows * self.tiles.columns // CONSUMERS, self.tiles.channels

    def corner(self) -> tuple[Any, Any]:
        """Returns where in the tile this consumer's window starts. The two lie side by side, or one above the other."""
        warpgroup = lax.axis_index("warpgroup")
        return (0, warpgroup * WINDOW) if self.tiles.columns > WINDOW else (warpgroup * (self.half[0] // WINDOW), 0)

    def staging(self, count: tuple[int, ...], rows: int, channels: int, dtype: DTypeLike) -> Any:
        """Declares buffers for results, which TMA sees as (rows, 8, channels) and a warpgroup as a matrix.

        The two views coincide because the last dimension is exactly as wide as the swizzle.
        """
        matrix = as_matrix((*count, rows * WINDOW, channels), dtype)
        return plgpu.RefUnion(_as_box((*count, rows, WINDOW, channels), dtype), matrix)

    def launch(self, name: str, operands: Operands, filters: Filters, results: list[Any], staging: Any) -> Any:
        """Runs `produce` and `consume` on every tile. `results` are shapes to make, or else references to update."""
        out_type = [y for y in results if isinstance(y, jax.ShapeDtypeStruct)]
        leaves, structure = jax.tree.flatten((operands, filters))
        total = math.prod(self.tiles.counts(self.conv))
        workers = min(self.conv.cores, total)

        def body(*refs: Any) -> None:
            *outputs, staging = refs[len(leaves) : -9]
            rings = Rings(Ring(*refs[-9:-6]), Ring(*refs[-6:-3]), Ring(*refs[-3:]))
            operands, filters = jax.tree.unflatten(structure, refs[: len(leaves)])
            worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")

            def produce(tile: Tile) -> None:
                index = (tile.sample, tile.block) if self.conv.float32 else tile.block
                plgpu.copy_gmem_to_smem(filters.vectors.at[index], *rings.vectors.acquire(tile.done))
                self.produce(tile, rings, operands, filters)

            def consume(tile: Tile) -> None:
                rings.vectors.wait(tile.done)
                self.consume(tile, rings, operands, filters, outputs or results, staging)
                rings.vectors.release(tile.done)

            def each_tile(task: Callable[[Tile], None]) -> None:
                count = lax.div(total - worker + workers - 1, workers)
                pl.loop(0, count)(lambda done: task(self._locate(done * workers + worker, done)))

            @pl.when(warpgroup == CONSUMERS)
            def _() -> None:
                plgpu.set_max_registers(40, action="decrease")
                each_tile(produce)

            @pl.when(warpgroup < CONSUMERS)
            def _() -> None:
                plgpu.set_max_registers(232, action="increase")
                each_tile(consume)
                plgpu.wait_smem_to_gmem(0)

        body.__name__ = name
        return plgpu.kernel(
            body,
            out_type=out_type,
            scratch_types=[staging, *self._rings(operands.x.dtype)],
            grid=(workers,),
            grid_names=("worker",),
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            compiler_params=PIPELINE_PARAMS,
        )(*leaves)

    def load_convolution(
        self, tile: Tile, frame: Any, bank: Any, before: LoadCounts, rings: Rings, operands: Any, filters: Any
    ) -> None:
        """Loads the operands for `bank`'s filters and the frames from `frame` on, counting the history."""
        conv, past = self.conv, count_frames(operands.history)
        first = ((bank * conv.phases + tile.phase[0]) * conv.phases + tile.phase[1]) * self.convolution.filters

        @pl.loop(0, conv.patches)
        def _(patch: jax.Array) -> None:
            time_tap, part = split(patch, conv.patches // conv.taps[0])
            target, now = rings.patches.acquire(before.patches + patch), frame + time_tap

            def load(source: Any, index: Any) -> None:
                self._load_patch(tile, part, source.at[tile.sample, index], operands, now, *target)

            if past:
                pl.when(now < past)(lambda: load(operands.history, now))
                pl.when(now >= past)(lambda: load(operands.x, now - past))
            else:
                load(operands.x, now)

            @pl.loop(patch * conv.taps[2], (patch + 1) * conv.taps[2])
            def _(step: jax.Array) -> None:
                source = filters.kernel.at[tile.block, first + step]
                plgpu.copy_gmem_to_smem(source, *rings.filters.acquire(before.filters + step))

    def load_whole_patch(self, source: Any, buffer: Any, barrier: Any) -> None:
        plgpu.copy_gmem_to_smem(source, buffer, barrier)
        for _ in range(self._copies_per_patch - 1):
            plgpu.barrier_arrive(barrier)

    def convolve(self, sums: jax.Array, tile: Tile, before: LoadCounts, rings: Rings) -> jax.Array:
        """Adds this consumer's half of the convolution that `load_convolution` loads."""
        return self.multiply(sums, before, rings, self.conv.patches, self.conv.taps[1:], tile.phase[0])

    def multiply(
        self, sums: jax.Array, before: LoadCounts, rings: Rings, patches: int, taps: tuple[int, ...], first_row: Any
    ) -> jax.Array:
        """Adds the next `patches`, each times its filters of (rows, columns) `taps`."""
        (row, column), steps, channels = self.corner(), patches * taps[1], self.tiles.channels

        def one_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            patch, column_tap = split(step, taps[1])
            patch, load = before.patches + patch, before.filters + step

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
        rings.filters.release(before.filters + steps - 1)
        rings.patches.release(before.patches + patches - 1)
        return sums

    @property
    def _copies_per_patch(self) -> int:
        return 3 if self.conv.halos else 1

    def _rings(self, dtype: DTypeLike) -> list[Any]:
        conv, tiles = self.conv, self.tiles
        return [
            _as_box((tiles.patch_slots, *tiles.patch(conv), conv.depth), dtype),
            plgpu.Barrier(num_arrivals=self._copies_per_patch, num_barriers=tiles.patch_slots),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=tiles.patch_slots),
            as_matrix((tiles.filter_slots, conv.taps[1] * tiles.channels, conv.depth), dtype),
            plgpu.Barrier(num_arrivals=1, num_barriers=tiles.filter_slots),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=tiles.filter_slots),
            plgpu.SMEM((2, 2, tiles.channels), jnp.float32),
            plgpu.Barrier(num_arrivals=1, num_barriers=2),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2),
        ]

    def _locate(self, index: jax.Array, done: jax.Array) -> Tile:
        """Finds a tile, so that those that run together share inputs in L2: neighbours in time, or a bank's filters."""
        counts, place = self.tiles.counts(self.conv), {}
        for axis in (5, 4, 3, 2, 1, 0) if self.conv.banks > 1 else (5, 4, 1, 3, 2, 0):
            index, place[axis] = split(index, counts[axis])
        row, column = place[2] * self.tiles.rows, place[3] * self.tiles.columns
        return Tile(place[0], place[1], row, column, split(place[4], self.conv.phases), place[5], done)

    def _load_patch(
        self, tile: Tile, part: Any, picture: Any, operands: Any, frame: Any, buffer: Any, barrier: Any
    ) -> None:
        conv, rows = self.conv, self.tiles.rows
        column = tile.column + self.origin[1] + tile.phase[1]
        across = pl.ds(column, buffer.shape[1]), pl.ds(part * conv.depth, conv.depth)

        def copy(source: Any, row: Any, to: int, count: int) -> None:
            plgpu.copy_gmem_to_smem(source.at[(pl.ds(row, count), *across)], buffer.at[pl.ds(to, count)], barrier)

        if not conv.halos:
            return copy(picture, tile.row + self.origin[0], 0, rows + 2)

        def rest(count: int, below: Any, row: Any) -> None:
            copy(picture, tile.row, 1, count)
            copy(below, row, 1 + count, 1)

        pl.when(tile.row == 0)(lambda: copy(operands.above.at[tile.sample, frame], 0, 0, 1))
        pl.when(tile.row != 0)(lambda: copy(picture, tile.row - 1, 0, 1))
        # In the last tile, stale rows follow the halo. They reach only results that lie outside the picture.
        last, remainder = divmod(conv.positions[2] - 1, rows)
        pl.when(tile.row == last * rows)(lambda: rest(remainder + 1, operands.below.at[tile.sample, frame], 0))
        pl.when(tile.row != last * rows)(lambda: rest(rows, picture, tile.row + rows))


def split(index: Any, count: int) -> tuple[Any, Any]:
    """Does `divmod` for indices that are not negative, without its corrections for the sign."""
    return lax.div(index, count), lax.rem(index, count)


def _as_box(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(_swizzle(shape, dtype),))


def as_matrix(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, shape[-1])), _swizzle(shape, dtype)))


def _swizzle(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return plgpu.SwizzleTransform(jnp.dtype(dtype).itemsize * shape[-1])
