"""Runs a function on each device's block of a whole video, of any size, at once or chunk by chunk.

XLA keeps an uneven array in ceiling-sized blocks, so padding it to whole blocks and slicing that off moves no data.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, ambient_mesh, constrain, settings
from jaxvae.parallel.windows._halo import SplitAxis, fetch, to_first_device, whole_window
from jaxvae.parallel.windows._window import Rows, Window, plan_window


def split_axis(dimension: int) -> SplitAxis:
    """Returns a dimension of a video with the mesh axes that split it in the current layout."""
    return SplitAxis(dimension, settings().layout.axes[dimension])


def pad_to_blocks(x: jax.Array, block: Sequence[int] | None = None) -> jax.Array:
    """Appends zeros until every device has a whole block."""
    layout = settings().layout
    sizes = [length * count for length, count in zip(block or layout.block(x.shape), layout.counts, strict=True)]
    if tuple(sizes) == x.shape[:4]:
        return x
    return jnp.pad(constrain(x), [(0, size - have) for size, have in zip(sizes, x.shape, strict=False)] + [(0, 0)])


def strip_padding(y: jax.Array, shape: Sequence[int]) -> jax.Array:
    if tuple(shape[:4]) == y.shape[:4]:
        return y
    return constrain(lax.slice(y, (0,) * 5, (*shape[:4], y.shape[4])))


def per_device(fn: Callable[..., PyTree], videos: PyTree, *replicated: PyTree) -> PyTree:
    """Runs `fn(blocks, *replicated)` on each device. `videos` and the result hold 5-D arrays in whole blocks."""
    mesh = ambient_mesh()
    if mesh is None:
        return fn(videos, *replicated)
    layout = settings().layout
    spec = PartitionSpec(*(names or None for names in layout.axes))
    leaves, structure = jax.tree.flatten(videos)

    # In JAX 0.11.2, an empty operand of a `shard_map` can crash the compiler. So each device makes its own.
    def local(blocks: list[jax.Array | None], replicated: tuple[PyTree, ...]) -> PyTree:
        pairs = zip(leaves, blocks, strict=True)
        blocks = [block if x.size else jnp.zeros((*layout.block(x.shape), x.shape[4]), x.dtype) for x, block in pairs]
        return fn(jax.tree.unflatten(structure, blocks), *replicated)

    mapped = jax.shard_map(local, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False)
    return mapped([x if x.size else None for x in leaves], replicated)


def map_windows(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    windows: Sequence[Window] = (Window(),) * 3,
    scale: Sequence[int] = (1, 1, 1),
) -> jax.Array:
    """Applies a local operation to a whole video.

    Along time, height and width, `fn` gets all the rows of its windows, padding included, and must return `scale`
    rows for each window.
    """
    counts = settings().layout.counts
    plans = {d: plan_window(x.shape[d], counts[d], w) for d, w in zip((TIME, HEIGHT, WIDTH), windows, strict=True)}

    def local(block: jax.Array) -> jax.Array:
        for dimension, plan in plans.items():
            block = whole_window(block, split_axis(dimension), plan)
        return fn(block)

    sizes = [plan.out_size * factor for plan, factor in zip(plans.values(), scale, strict=True)]
    if not sizes[0]:
        cell = jax.ShapeDtypeStruct((1, *(window.reach for window in windows), x.shape[4]), x.dtype)
        y = jax.eval_shape(fn, cell)
        return jnp.zeros((len(x), *sizes, y.shape[4]), y.dtype)
    return strip_padding(per_device(local, pad_to_blocks(x)), (x.shape[0], *sizes))


def take(x: jax.Array, dimension: int, rows: Sequence[int | None]) -> jax.Array:
    """Picks rows of a whole video along one dimension, with None for zeros, without gathering the video."""
    shape = (*x.shape[:dimension], len(rows), *x.shape[dimension + 1 :])
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    wanted = _in_blocks(rows, settings().layout.counts[dimension])
    return strip_padding(per_device(lambda block: fetch(block, split_axis(dimension), wanted), pad_to_blocks(x)), shape)


def _in_blocks(rows: Sequence[int | None], devices: int) -> list[Rows]:
    """Deals rows out to the devices in equal blocks, with rows of zeros at the end."""
    block = math.ceil(len(rows) / devices)
    padded = (*rows, *[None] * (block * devices - len(rows)))
    return [padded[d * block : (d + 1) * block] for d in range(devices)]


def centre(x: jax.Array, dimensions: Sequence[int]) -> jax.Array:
    """Returns the middle entry of a video along each of `dimensions`. Indexing would send a whole block."""
    for dimension in sorted(dimensions, key=settings().layout.counts.__getitem__):
        x = take(x, dimension, [x.shape[dimension] // 2])
    return x


def slide(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    windows: Sequence[Window],
    history: jax.Array | None,
    *,
    first: bool,
    last: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Does `map_windows` on one chunk of a clip, and also returns the next history. `fn` keeps channels and dtype."""
    counts, time = settings().layout.counts, windows[0]
    time = time if last else dataclasses.replace(time, padding=(time.padding[0], 0))
    frames = plan_window(x.shape[TIME], counts[TIME], time, None if first else held_frames(history))
    rows, columns = (plan_window(x.shape[d], counts[d], windows[d - 1]) for d in (HEIGHT, WIDTH))
    if not (rows.out_size and columns.out_size) or (first and last and not frames.out_size):
        raise ValueError(
            f"An input of {x.shape[1:4]} (time, height, width) is smaller than the window of "
            f"{tuple(w.reach for w in windows)}, padding included. Use a larger input or more padding."
        )
    kept = to_first_device(() if last else frames.unfinished, counts[TIME])

    def local(blocks: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array | None, jax.Array | None]:
        block, history = blocks
        next_history = fetch(block, split_axis(TIME), kept, history)
        if not frames.out_size:
            return None, next_history
        block = whole_window(block, split_axis(TIME), frames, history)
        return fn(whole_window(whole_window(block, split_axis(HEIGHT), rows), split_axis(WIDTH), columns)), next_history

    y, history = per_device(local, (pad_to_blocks(x), history))
    shape = (len(x), frames.out_size, rows.out_size, columns.out_size, x.shape[4])
    return jnp.zeros(shape, x.dtype) if y is None else strip_padding(y, shape), history


def held_frames(held: jax.Array | None) -> int:
    """Returns how many frames a history holds."""
    return 0 if held is None else held.shape[TIME] // settings().layout.counts[TIME]


def delay(x: jax.Array, held: jax.Array | None, lag: int) -> tuple[jax.Array, jax.Array | None]:
    """Joins the frames `held` and `x`, and returns those that are due and the last `lag` ones, to be held.

    This lets a shortcut keep pace with layers that look ahead. Held frames are kept like a convolution's history:
    padded to whole blocks, on the first device along time.
    """
    if held is None and not lag:
        return x, None
    devices = settings().layout.counts[TIME]
    frames = range(-held_frames(held), x.shape[TIME])
    count = max(len(frames) - lag, 0)
    wanted = _in_blocks(frames[:count], devices), to_first_device(tuple(frames[count:]), devices)

    def local(blocks: tuple[jax.Array, jax.Array | None]) -> list[jax.Array | None]:
        return [fetch(blocks[0], split_axis(TIME), rows, blocks[1]) for rows in wanted]

    y, held = per_device(local, (pad_to_blocks(x), held))
    shape = (x.shape[0], count, *x.shape[2:])
    return jnp.zeros(shape, x.dtype) if y is None else strip_padding(y, shape), held
