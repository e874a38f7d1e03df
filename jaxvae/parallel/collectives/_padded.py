"""Splits, gathers and swaps a dimension of a whole array, at sizes that the mesh does not divide.

A split dimension carries zero padding at its end. Its true length is an argument of whatever strips the padding, never
stored, so arrays of different lengths can be in flight together. Dimensions that a call does not name keep their
sharding. With no mesh at all, nothing is padded and nothing moves.
"""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxvae.parallel.mesh import (
    AxisName,
    axis_names,
    check_dtype,
    check_size,
    concrete_mesh,
    defensive_copy,
    devices_along,
    dimension,
    pad_to,
    reshard_dimensions,
    round_up,
    run_on_mesh,
    strip_to,
    using_mesh,
)


def padded_split(x: ArrayLike, axis_name: AxisName, *, axis: int, mesh: Mesh | None = None) -> jax.Array:
    """Splits `axis` over the devices, after appending zeros to make it divide. Global.

    Over 4 devices, `a b c d e` becomes `a b | c d | e . | . .`, where `.` is zero padding. Keep the true length: an
    operation that mixes entries along `axis`, such as attention or a norm, must leave the padding out.

    Args:
        x: A whole array, of any sharding.
        axis_name: The mesh axis to split over, or a tuple of them, outermost first.
        axis: The dimension to split.
        mesh: By default the mesh of `jax.set_mesh`, or else the one that `x` lies on.
    """
    axis, names = dimension(axis, np.shape(x)), axis_names(axis_name)
    if isinstance(x, np.ndarray) and (target := concrete_mesh(mesh)) is not None:
        # Each device is sent its own block, so that none ever holds the whole.
        x = check_dtype(defensive_copy(x))
        padding = -x.shape[axis] % devices_along(names, target)
        x = np.pad(x, [(0, padding * (index == axis)) for index in range(x.ndim)])
        with using_mesh(target):
            return jax.device_put(x, NamedSharding(target, PartitionSpec(*[None] * axis, names)))
    return run_on_mesh(functools.partial(_split, names=names, axis=axis), [x], mesh)


def padded_gather(x: ArrayLike, *, axis: int, size: int | None = None, mesh: Mesh | None = None) -> jax.Array:
    """Makes `axis` whole on every device and drops its padding: undoes `padded_split`. Global.

    Args:
        x: A whole array, of any sharding.
        axis: The dimension to gather.
        size: Its true length; by default nothing is dropped.
        mesh: By default the mesh of `jax.set_mesh`, or else the one that `x` lies on.
    """
    return run_on_mesh(functools.partial(_gather, axis=dimension(axis, np.shape(x)), size=size), [x], mesh)


def padded_swap(
    x: ArrayLike,
    axis_name: AxisName,
    *,
    split_axis: int,
    concat_axis: int,
    concat_size: int | None = None,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Trades a split along `concat_axis` for a split along `split_axis`, in one all-to-all. Global.

    This is how a model alternates between spatial and temporal layers. The values are those of `padded_gather` and
    then `padded_split`, but no device ever holds more than its share.

    Args:
        x: A whole array, with `concat_axis` split over `axis_name`.
        axis_name: The mesh axis, or a tuple of them, outermost first.
        split_axis: The dimension to pad and split.
        concat_axis: The dimension to make whole.
        concat_size: The true length of `concat_axis`; by default nothing is dropped.
        mesh: By default the mesh of `jax.set_mesh`, or else the one that `x` lies on.
    """
    split_axis = dimension(split_axis, np.shape(x), "split_axis")
    concat_axis = dimension(concat_axis, np.shape(x), "concat_axis")
    if split_axis == concat_axis:
        raise ValueError(f"split_axis and concat_axis must differ, but both are dimension {split_axis}.")
    names = axis_names(axis_name)
    swap = functools.partial(_swap, names=names, split_axis=split_axis, concat_axis=concat_axis, size=concat_size)
    return run_on_mesh(swap, [x], mesh)


@functools.partial(jax.jit, static_argnames=("names", "axis"))
def _split(x: jax.Array, *, names: tuple[str, ...], axis: int) -> jax.Array:
    return reshard_dimensions(_pad(x, names, axis), {axis: names})


@functools.partial(jax.jit, static_argnames=("axis", "size"))
def _gather(x: jax.Array, *, axis: int, size: int | None) -> jax.Array:
    return reshard_dimensions(strip_to(reshard_dimensions(x, {axis: ()}), axis, size), {axis: ()})


@functools.partial(jax.jit, static_argnames=("names", "split_axis", "concat_axis", "size"))
def _swap(x: jax.Array, *, names: tuple[str, ...], split_axis: int, concat_axis: int, size: int | None) -> jax.Array:
    size = x.shape[concat_axis] if size is None else size
    check_size(x.shape, concat_axis, size, "concat_size")
    before, after = {concat_axis: names, split_axis: ()}, {concat_axis: (), split_axis: names}
    x = reshard_dimensions(_pad(_pad(x, names, concat_axis), names, split_axis), before)
    return reshard_dimensions(strip_to(reshard_dimensions(x, after), concat_axis, size), after)


def _pad(x: jax.Array, names: tuple[str, ...], axis: int) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    size = round_up(x.shape[axis], devices_along(names, mesh))
    if size > x.shape[axis] and jax.typeof(x).sharding.spec[axis] is not None:
        x = reshard_dimensions(x, {axis: ()})  # An Explicit axis refuses to pad a dimension that it splits.
    return pad_to(x, axis, size)
