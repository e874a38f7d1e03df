"""A warp-specialised matrix product in Mosaic GPU, with SwiGLU in its epilogue.

Each multiprocessor works through a list of tiles. A producer warpgroup loads the tokens and the matching columns of
values and gates by TMA, and two consumers multiply, each taking half of the tile's tokens.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.hopper.pipeline import CONSUMERS, PIPELINE_PARAMS, Ring, split
from jaxvae.kernels.conv.hopper.registers import load_as, silu_of_twice

_ROWS, _COLUMNS, _DEPTH = 64, 128, 64
"""A consumer's tile, and the channels in one step of its loop."""
_SLOTS = 4


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The order of the tiles, which decides how often the operands are read."""

    cluster: tuple[int, int] = (1, 2)
    """The tiles, as (rows, columns), whose multiprocessors share the loads of one operand. One of the two is 1."""
    band: int = 8
    """The columns of clusters that are visited together, row by row, while their part of the matrix stays in L2."""


SCHEDULE = Schedule()


def by_kernel(x: jax.Array, matrix: jax.Array, bias: jax.Array, *, target: Target) -> jax.Array:
    return _launch((SCHEDULE, target.cores), x, matrix, bias)


@exported_kernel
def _launch(settings: tuple[Schedule, int], x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
    (schedule, cores), hidden, steps = settings, matrix.shape[1] // 2, x.shape[1] // _DEPTH
    (tall, wide), together = schedule.cluster, math.prod(schedule.cluster)
    counts = math.ceil(len(x) / (tall * CONSUMERS * _ROWS)), hidden // (wide * _COLUMNS)
    workers = min(cores // together, math.prod(counts))

    def gated_product(x: Any, matrix: Any, bias: Any, out: Any, staging: Any, halves: Any, ring: Ring) -> None:
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        place = split(lax.axis_index("cluster"), wide)
        tiles = lax.div(math.prod(counts) - worker + workers - 1, workers)

        def each_tile(task: Callable[[Any, Any, list[Any]], None]) -> None:
            @pl.loop(0, tiles)
            def _(done: jax.Array) -> None:
                row, column = plgpu.planar_snake(done * workers + worker, counts, 1, schedule.band)
                row, column = (row * tall + place[0]) * CONSUMERS * _ROWS, (column * wide + place[1]) * _COLUMNS
                task(done * steps, row, [pl.ds(start + column, _COLUMNS) for start in (0, hidden)])

        def produce(first_load: Any, row: Any, columns: list[Any]) -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                load, channels = first_load + step, pl.ds(step * _DEPTH, _DEPTH)
                tokens, barrier = ring.acquire(load)
                _load(x.at[pl.ds(row, CONSUMERS * _ROWS), channels], tokens, barrier, is_shared=wide > 1)
                for half, its_columns in zip(halves, columns, strict=True):
                    _load(matrix.at[channels, its_columns], half.at[ring.slot(load)], barrier, is_shared=tall > 1)

        def consume(first_load: Any, row: Any, columns: list[Any]) -> None:
            biases = [load_as(plgpu.Layout.WGMMA.reduce(0), bias.at[its_columns]) for its_columns in columns]
            products = _multiply(ring, halves, first_load, steps, pl.ds(warpgroup * _ROWS, _ROWS))
            value, gate = (y + _for_each_row(b.astype(y.dtype)) for y, b in zip(products, biases, strict=True))
            y = (value * silu_of_twice(0.5 * gate)).astype(out.dtype)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[warpgroup] = y
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.at[warpgroup], out.at[pl.ds(row + warpgroup * _ROWS, _ROWS), columns[0]])

        @pl.when(warpgroup == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_tile(produce)

            # No multiprocessor may leave while another of its cluster has still to signal its barriers.
            @pl.loop(tiles * steps, tiles * steps + _SLOTS)
            def _(load: jax.Array) -> None:
                ring.acquire(load)

        @pl.when(warpgroup < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            each_tile(consume)
            plgpu.wait_smem_to_gmem(0)

    def buffers(*shape: int) -> Any:
        return plgpu.SMEM(shape, x.dtype, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))

    shared_barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
    full = plgpu.Barrier(num_arrivals=3, num_barriers=_SLOTS)
    empty = (shared_barrier if together > 1 else plgpu.Barrier)(num_arrivals=CONSUMERS, num_barriers=_SLOTS)
    return plgpu.kernel(
        gated_product,
        out_type=jax.ShapeDtypeStruct((len(x), hidden), x.dtype),
        scratch_types=[
            buffers(CONSUMERS, _ROWS, _COLUMNS),
            [buffers(_SLOTS, _DEPTH, _COLUMNS) for _ in range(2)],
            Ring(buffers(_SLOTS, CONSUMERS * _ROWS, _DEPTH), full, empty),
        ],
        grid=(workers,),
        grid_names=("worker",),
        cluster=(together,),
        cluster_names=("cluster",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=PIPELINE_PARAMS,
    )(x, matrix, bias)


def _load(source: Any, buffer: Any, barrier: Any, *, is_shared: bool) -> None:
    plgpu.copy_gmem_to_smem(source, buffer, barrier, collective_axes="cluster" if is_shared else None)


def _multiply(ring: Ring, halves: list[Any], first_load: Any, steps: int, rows: Any) -> list[jax.Array]:
    """Returns the products of these rows of the next `steps` loads with the values' columns and with the gates'."""

    def accumulate(*sums: Any) -> list[jax.Array]:
        @pl.loop(first_load, first_load + steps)
        def _(load: jax.Array) -> None:
            ring.wait(load)
            for total, half in zip(sums, halves, strict=True):
                plgpu.wgmma(total, ring.buffer(load).at[rows], half.at[ring.slot(load)])
            plgpu.wgmma_wait(len(sums))  # With only these in flight, the previous step's buffers have been read.
            pl.when(load > first_load)(lambda: ring.release(load - 1))

        plgpu.wgmma_wait(0)
        ring.release(first_load + steps - 1)
        return [total[...] for total in sums]

    return pl.run_scoped(accumulate, *(plgpu.ACC((_ROWS, _COLUMNS), jnp.float32) for _ in halves))


def _for_each_row(vector: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (_ROWS, _COLUMNS), [1]), plgpu.Layout.WGMMA)
