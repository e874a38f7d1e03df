"""Runs a function on each device's block of a global video, of any size.

XLA keeps an uneven array in ceiling-sized blocks, so padding it to whole blocks and slicing that off moves no data.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, ambient_mesh, constrain, settings
from jaxvae.parallel.windows._halo import Line, fetch, whole_window
from jaxvae.parallel.windows._window import Window, plan_window


def line(dimension: int) -> Line:
    return Line(dimension, settings().layout.axes[dimension])


def pad_to_blocks(x: jax.Array, block: Sequence[int] | None = None) -> jax.Array:
    """Appends zero filler until every device has a whole block."""
    layout = settings().layout
    sizes = [length * count for length, count in zip(block or layout.block(x.shape), layout.counts, strict=True)]
    if tuple(sizes) == x.shape[:4]:
        return x
    return jnp.pad(constrain(x), [(0, size - have) for size, have in zip(sizes, x.shape, strict=False)] + [(0, 0)])


def strip_padding(y: jax.Array, shape: Sequence[int]) -> jax.Array:
    if tuple(shape[:4]) == y.shape[:4]:
        return y
    return constrain(lax.slice(y, (0,) * 5, (*shape[:4], y.shape[4])))


def per_device(fn: Callable[[Any, Any], Any], videos: Any, shared: Any = None) -> Any:
    """`fn(blocks, shared)` on each device. `videos` and the result are pytrees of 5-D arrays in whole blocks."""
    mesh = ambient_mesh()
    if mesh is None:
        return fn(videos, shared)
    spec = PartitionSpec(*(names or None for names in settings().layout.axes))
    return jax.shard_map(fn, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False)(
        videos, shared
    )


def map_windows(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    windows: Sequence[Window] = (Window(),) * 3,
    scale: Sequence[int] = (1, 1, 1),
) -> jax.Array:
    """Applies a local operation to a global video.

    Along time, height and width, `fn` gets all the rows of its windows, padding included, and must return `scale`
    rows for each window.
    """
    counts = settings().layout.counts
    plans = {d: plan_window(x.shape[d], counts[d], w) for d, w in zip((TIME, HEIGHT, WIDTH), windows, strict=True)}

    def local(block: jax.Array, _: None) -> jax.Array:
        for dimension, plan in plans.items():
            block = whole_window(block, line(dimension), plan)
        return fn(block)

    sizes = [plan.out_size * factor for plan, factor in zip(plans.values(), scale, strict=True)]
    if not sizes[0]:
        cell = jax.ShapeDtypeStruct((1, *(window.reach for window in windows), x.shape[4]), x.dtype)
        y = jax.eval_shape(fn, cell)
        return jnp.zeros((len(x), *sizes, y.shape[4]), y.dtype)
    return strip_padding(per_device(local, pad_to_blocks(x)), (x.shape[0], *sizes))


def take(x: jax.Array, dimension: int, rows: Sequence[int | None]) -> jax.Array:
    """The given rows of a global video along one dimension, None for zeros: crops, repeats and shifts, ungathered."""
    shape = (*x.shape[:dimension], len(rows), *x.shape[dimension + 1 :])
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    count = settings().layout.counts[dimension]
    block = math.ceil(len(rows) / count)
    padded = (*rows, *[None] * (block * count - len(rows)))
    wanted = [padded[d * block : (d + 1) * block] for d in range(count)]
    return strip_padding(per_device(lambda block, _: fetch(block, line(dimension), wanted), pad_to_blocks(x)), shape)


def centre(x: jax.Array, dimensions: Sequence[int]) -> jax.Array:
    """The middle of a global video along `dimensions`, which stay with size 1. Indexing would send a whole block."""
    for dimension in sorted(dimensions, key=settings().layout.counts.__getitem__):
        x = take(x, dimension, [x.shape[dimension] // 2])
    return x
