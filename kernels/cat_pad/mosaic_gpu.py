"""The causal cat+pad for Hopper. TMA does all the work, since its reads outside an array give the zeros."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels.cat_pad.reference import Padding, padded_type

# Small enough for many blocks per multiprocessor, whose loads and stores then overlap.
_TILE_BYTES = 16 * 1024


def cat_pad(x: jax.Array, cache: jax.Array | None, padding: Padding) -> jax.Array:
    out = padded_type(x, padding)
    batch, frames, height, width, channels = out.shape
    (front, _), (top, _), (left, _) = padding
    # Mosaic does not clip a store that is contiguous in memory. So the last strip of a row moves back to end with it,
    # and where even one strip is too wide, the tile gets a depth that makes it not contiguous.
    depth = min(channels, 256) if width >= 8 else 16 if channels == 8 else 8
    strips = pl.cdiv(width, min(_TILE_BYTES // (depth * x.dtype.itemsize) // 8 * 8, 256, max(width // 8 * 8, 8)))
    columns = 8 * pl.cdiv(width, 8 * strips)
    grid = (batch, frames, height, strips, pl.cdiv(channels, depth))

    def causal_cat_pad(x_ref: Any, *refs: Any) -> None:
        out_ref, tile, loaded = refs[-3:]
        index = lax.axis_index("tile")
        place: list[jax.Array] = []
        for count in reversed(grid):
            index, place = lax.div(index, count), [lax.rem(index, count), *place]
        sample, frame, row, column, part = place[0], place[1], place[2], place[3] * columns, place[4] * depth
        column = jnp.minimum(column, max(width - columns, 0))

        def box(sample: Any, frame: Any, row: Any, column: Any) -> tuple[Any, ...]:
            return sample, pl.ds(frame, 1), pl.ds(row, 1), pl.ds(column, columns), pl.ds(part, depth)

        def load(ref: Any, first: int) -> None:
            # Mosaic ignores the index into a dimension of size 1, so zeros are always read from beyond the last column.
            inside = (frame >= first) & (frame < first + ref.shape[1]) & (row >= top) & (row < top + ref.shape[2])
            source = [jnp.where(inside, index, 0) for index in (frame - first, row - top)]
            beyond = jnp.where(inside, column - left, ref.shape[3])
            plgpu.copy_gmem_to_smem(ref.at[box(sample, source[0], source[1], beyond)], tile, loaded)

        if cache is None:
            load(x_ref, front)
        else:
            pl.when(frame < front)(lambda: load(refs[0], front - cache.shape[1]))
            pl.when(frame >= front)(lambda: load(x_ref, front))
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(tile, out_ref.at[box(sample, frame, row, column)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return plgpu.kernel(
        causal_cat_pad,
        out_type=out,
        scratch_types=[plgpu.SMEM((1, 1, columns, depth), x.dtype), plgpu.Barrier()],
        grid=(batch * frames * height * strips * grid[4],),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(x, *([] if cache is None else [cache]))
