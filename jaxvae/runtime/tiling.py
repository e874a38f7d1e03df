"""Describes a call's work as steps or as tiles, and has the arithmetic that cuts tiles out and blends their results."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvae.parallel.mesh import BATCH, HEIGHT, TIME, WIDTH, Layout, Placement, constrain
from jaxvae.runtime.schedule import Schedule
from jaxvae.runtime.step import Epilogue, Output, StepFunction
from jaxvae.runtime.tiles import Grid


class Steps(NamedTuple):
    """The work of an untiled call, or of one round of tiles."""

    step: StepFunction
    schedule: Schedule


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The work of a tiled call. Tiles run in rounds, as a batch, and their weighted results are added into one sum."""

    grid: Grid
    layout: Layout
    """How a round lies on the mesh."""
    steps: tuple[Steps, ...]
    """The work of a round, for each of the grid's groups."""
    clamps: bool
    dtype: np.dtype
    due: int | None = None
    """The frames of the sum that make the result; by default all."""
    carries: bool = False
    """Whether the frames after those become the state, which the next call fades out."""

    def sum_like(self, batch: int, result: jax.ShapeDtypeStruct | jax.Array) -> jax.ShapeDtypeStruct:
        """Returns the shape of the sum, given that of any tile's result."""
        return jax.ShapeDtypeStruct((batch, *self.grid.out_size[5 - result.ndim :], result.shape[-1]), np.float32)


def sample_layout(place: Placement, batch: int) -> Layout:
    """Returns how the input and the sum of a tiled call lie: split by samples if the mesh divides them, else whole."""
    return Layout() if batch % place.layout.counts[BATCH] else place.layout.without(TIME, HEIGHT, WIDTH)


def tile_layout(place: Placement, batch: int, tiles: float = math.inf) -> Layout:
    """Splits a round's batch over as many devices as so many `tiles` keep busy, and its height over the other axes."""
    by_sample = sample_layout(place, batch).axes[BATCH]
    names = tuple(name for names in place.layout.axes for name in names if name not in by_sample)

    def devices(axes: tuple[str, ...]) -> int:
        return math.prod(place.mesh.shape[name] for name in axes) if place.mesh else 1

    subsets = (by_sample + axes for count in range(len(names) + 1) for axes in itertools.combinations(names, count))
    by_tile = max((axes for axes in subsets if devices(axes) <= tiles), key=devices)
    by_height = tuple(name for name in names if name not in by_tile)
    return Layout((by_tile, (), by_height, ()), (devices(by_tile), 1, devices(by_height), 1))


def start_sum(total: jax.ShapeDtypeStruct, fade_out: tuple[float, ...], carried: jax.Array | None) -> jax.Array:
    """Returns zeros, or the frames that the last call carried over, weighted, and followed by zeros."""
    zeros = jnp.zeros(total.shape, total.dtype)
    if carried is None:
        return zeros
    return zeros.at[:, : len(fade_out)].set(carried * np.array(fade_out, np.float32).reshape(1, -1, 1, 1, 1))


def cut_tiles(size: tuple[int, ...], dtype: np.dtype, x: jax.Array, tiles: jax.Array) -> jax.Array:
    """Returns a round's tiles along the batch, with those of one sample next to each other."""
    absent = 5 - x.ndim
    sizes = (len(x), *size[absent:], x.shape[-1])
    parts = lax.map(lambda tile: lax.dynamic_slice(x, _corner(tile[absent:3]), sizes), tiles)
    return parts.swapaxes(0, 1).reshape(-1, *sizes[1:]).astype(dtype)


def add_tiles(total: jax.Array, y: jax.Array, tiles: jax.Array, ramps: jax.Array, maps: jax.Array) -> jax.Array:
    """Adds a round's results into the sum, under the sum's layout. The tables are those of a `TileGroup`."""
    absent = 5 - y.ndim

    def add_one(total: jax.Array, one: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        result, tile = one
        weight = ramps[tile[6]][:, None, None] * maps[tile[7]][None]
        weight = lax.broadcast_to_rank(weight[..., None], y.ndim)
        corner = _corner(tile[3 + absent : 6])
        added = lax.dynamic_slice(total, corner, result.shape) + weight * result.astype(total.dtype)
        return lax.dynamic_update_slice(total, added, corner), None

    results = constrain(y).reshape(-1, len(tiles), *y.shape[1:]).swapaxes(0, 1)
    return lax.scan(add_one, total, (results, tiles))[0]


def finish_sum(tiling: Tiling, epilogue: Epilogue, total: jax.Array) -> tuple[Output, jax.Array | None]:
    """Returns the call's result, and the frames to carry over to the next call."""
    y = lax.slice_in_dim(total, 0, tiling.due, axis=TIME)
    y = jnp.clip(y, -1, 1) if tiling.clamps else y
    return epilogue(y.astype(tiling.dtype)), total[:, tiling.due :] if tiling.carries else None


def _corner(start: jax.Array) -> tuple[jax.Array | np.int32, ...]:
    return (np.int32(0), *start, np.int32(0))
