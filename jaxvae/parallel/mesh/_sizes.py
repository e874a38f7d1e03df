"""Checks and converts the sizes and axes that the collectives take."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

AxisName = str | tuple[str, ...]


def axis_names(axis_name: AxisName | Sequence[str]) -> tuple[str, ...]:
    """Returns one mesh axis name, or several with the outermost first, as a tuple."""
    return (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)


def axis_size(axis_name: AxisName) -> int:
    """Returns how many devices lie along `axis_name` in the enclosing `shard_map`."""
    names = axis_names(axis_name)
    try:
        return int(lax.axis_size(names)) if names else 1
    except NameError as error:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map. This function works on one device's "
            "block: call it inside jax.shard_map, over a mesh that has this axis."
        ) from error


def dimension(axis: int, shape: Sequence[int], argument: str = "axis") -> int:
    """Returns `axis` counted from the front, or raises a `ValueError` if `shape` has no such axis."""
    axis = operator.index(axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{argument}={axis} is out of range for an array of shape {tuple(shape)}.")
    return axis % len(shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Appends zeros to `x` along `axis`, up to `size`."""
    if x.shape[axis] == size:
        return x
    return jnp.pad(x, [(0, size - length if index == axis else 0) for index, length in enumerate(x.shape)])


def strip_to(x: jax.Array, axis: int, size: int | None, argument: str = "size") -> jax.Array:
    """Returns the first `size` entries of `x` along `axis`, or all of them for None."""
    if size is None or size == x.shape[axis]:
        return x
    check_size(x.shape, axis, size, argument)
    return lax.slice_in_dim(x, 0, size, axis=axis)


def check_size(shape: Sequence[int], axis: int, size: int, argument: str) -> None:
    """Refuses a true length that the padded dimension cannot hold."""
    if not 0 <= size <= shape[axis]:
        raise ValueError(
            f"{argument}={size}, but dimension {axis} has {shape[axis]} entries, padding included. "
            "Pass the length that the dimension had before it was split."
        )
