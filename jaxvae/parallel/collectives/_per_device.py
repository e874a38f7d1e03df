"""All-to-all, scatter and gather at any size, on one device's block inside `shard_map`.

Every device's block has the same shape, as `shard_map` requires: the largest size, with zero padding after the true
entries. The sizes themselves are static.
"""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxvae.parallel.mesh import AxisName, axis_names, axis_size, dimension, pad_to, round_up, strip_to


def all_to_all(
    x: jax.Array, axis_name: AxisName, *, split_axis: int, concat_axis: int, concat_size: int | None = None
) -> jax.Array:
    """Trades a split along `concat_axis` for a split along `split_axis`. Per device: call it inside `shard_map`.

    With 2 devices, 3 frames (a, b, c) and 3 rows (0, 1, 2), going from a split by rows to one by frames, where `.` is
    zero padding:

        device 0: a0 a1 | b0 b1 | c0 c1     ->     a0 a1 a2 | b0 b1 b2
        device 1: a2 .  | b2 .  | c2 .      ->     c0 c1 c2 | .  .  .

    The gradient is the all-to-all in the other direction.

    Args:
        x: This device's block: all of `split_axis` and its own part of `concat_axis`.
        axis_name: The mesh axis that the devices lie along, or a tuple of them, outermost first.
        split_axis: The dimension to split. Zeros are appended to make it a multiple of the number of devices.
        concat_axis: The dimension to make whole.
        concat_size: The true length of `concat_axis`. What lies beyond it is padding, and is dropped.

    Returns:
        A block of `x`'s dtype with `ceil(x.shape[split_axis] / devices)` entries along `split_axis`, and `concat_size`
        (by default `devices * x.shape[concat_axis]`) along `concat_axis`.
    """
    split_axis = dimension(split_axis, x.shape, "split_axis")
    concat_axis = dimension(concat_axis, x.shape, "concat_axis")
    devices = axis_size(axis_name)
    if devices > 1:
        x = pad_to(x, split_axis, round_up(x.shape[split_axis], devices))
        x = lax.all_to_all(x, axis_names(axis_name), split_axis, concat_axis, tiled=True)
    return strip_to(x, concat_axis, concat_size, "concat_size")


def even_sizes(length: int, devices: int) -> tuple[int, ...]:
    """Returns sizes that add up to `length` and differ by at most one: 10 over 4 gives `(3, 3, 2, 2)`.

    Args:
        length: The number of entries to share out.
        devices: The number of parts.
    """
    if length < 0 or devices < 1:
        raise ValueError(f"Cannot share length={length} among devices={devices}: need length >= 0 and devices >= 1.")
    size, larger = divmod(length, devices)
    return (size + 1,) * larger + (size,) * (devices - larger)


def scatter(tree: PyTree, axis_name: AxisName, *, axis: int = 0, sizes: Sequence[int] | None = None) -> PyTree:
    """Returns this device's part of every array in `tree`. Per device: call it inside `shard_map`.

    With `sizes=(3, 0, 2)`, the entries `a b c d e` become `a b c`, `. . .` and `d e .`, where `.` is zero padding.
    Nothing travels: every device already holds the whole of `tree`.

    Args:
        tree: A pytree of arrays.
        axis_name: The mesh axis that the devices lie along, or a tuple of them, outermost first.
        axis: The dimension to cut.
        sizes: How many entries each device gets. They must add up to the length of `axis`. By default all get the same
            number, and the length must divide; `even_sizes` gives sizes for one that does not.

    Returns:
        A tree like `tree`, whose arrays have `max(sizes)` entries along `axis`.
    """
    devices = axis_size(axis_name)

    def scatter_leaf(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        along = dimension(axis, jnp.shape(x))
        length = x.shape[along]
        if sizes is None and length % devices:
            raise ValueError(
                f"tree{jax.tree_util.keystr(path)} has {length} entries along axis {axis}, which {devices} devices "
                f"cannot share equally. Pass sizes=even_sizes({length}, {devices}) to both scatter and gather."
            )
        parts = _checked(even_sizes(length, devices) if sizes is None else sizes, devices)
        if sum(parts) != length:
            raise ValueError(
                f"sizes={parts} add up to {sum(parts)}, but tree{jax.tree_util.keystr(path)} has {length} entries "
                f"along axis {axis}."
            )
        return x if devices == 1 else _local_part(x, axis_names(axis_name), along, parts)

    return jax.tree.map_with_path(scatter_leaf, tree)


def gather(tree: PyTree, axis_name: AxisName, *, axis: int = 0, sizes: Sequence[int] | None = None) -> PyTree:
    """Joins every device's part of every array in `tree`, in order, which undoes `scatter`. Per device.

    Args:
        tree: A pytree of this device's blocks, each with `max(sizes)` entries along `axis`.
        axis_name: The mesh axis that the devices lie along, or a tuple of them, outermost first.
        axis: The dimension to join.
        sizes: How many entries at the front of each device's block are true. By default all of them.

    Returns:
        A tree like `tree`, the same on every device, whose arrays have `sum(sizes)` entries along `axis`.
    """
    devices = axis_size(axis_name)

    def gather_leaf(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        along = dimension(axis, jnp.shape(x))
        block = x.shape[along]
        parts = _checked((block,) * devices if sizes is None else sizes, devices)
        if max(parts) != block:
            raise ValueError(
                f"With sizes={parts} every block has {max(parts)} entries along axis {axis}, padding included, but "
                f"tree{jax.tree_util.keystr(path)} has {block}."
            )
        if not axis_names(axis_name):
            return x
        if block == 0:  # XLA cannot gather along an empty dimension.
            return jnp.zeros(x.shape, x.dtype)
        blocks = _all_gather(x, axis_names(axis_name), along)
        if min(parts) == block:
            return blocks
        true = [lax.slice_in_dim(blocks, i * block, i * block + size, axis=along) for i, size in enumerate(parts)]
        return jnp.concatenate(true, axis=along)

    return jax.tree.map_with_path(gather_leaf, tree)


def _checked(sizes: Sequence[int], devices: int) -> tuple[int, ...]:
    try:
        parts = tuple(operator.index(size) for size in sizes)
    except TypeError as error:
        raise ValueError(f"sizes={sizes!r} must be a sequence of plain integers, known when tracing.") from error
    if len(parts) != devices or min(parts) < 0:
        raise ValueError(f"sizes={parts} must hold one size, zero or more, for each of the {devices} devices.")
    return parts


def _local_part(x: jax.Array, names: tuple[str, ...], axis: int, sizes: tuple[int, ...]) -> jax.Array:
    index, block = lax.axis_index(names), max(sizes)
    starts = np.cumsum((0, *sizes[:-1]))
    # A dynamic slice that would run past the end is moved back instead, so the last ones need room.
    x = pad_to(x, axis, max(x.shape[axis], int(starts[-1]) + block))
    part = lax.dynamic_slice_in_dim(x, jnp.asarray(starts)[index], block, axis=axis)
    if min(sizes) == block:
        return part
    is_true = lax.broadcasted_iota(jnp.int32, part.shape, axis) < jnp.asarray(sizes, jnp.int32)[index]
    return jnp.where(is_true, part, jnp.zeros((), part.dtype))


def _all_gather(x: jax.Array, names: tuple[str, ...], axis: int) -> jax.Array:
    """Gathers `x` and marks it as replicated, except under `check_vma=False`, where the mark spoils gradients."""
    tracked = bool(jax.typeof(lax.axis_index(names)).manual_axis_type.varying)
    return lax.all_gather(x, names, axis=axis, tiled=True, to="invarying" if tracked else "varying")
