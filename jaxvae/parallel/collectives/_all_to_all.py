"""The padded all-to-all on one device's block."""

import jax
from jax import lax

from jaxvae.parallel.mesh import AxisName, axis_names, dimension, pad_to, participants, round_up, strip_to


def all_to_all(
    x: jax.Array, axis_name: AxisName, *, split_axis: int, concat_axis: int, concat_size: int | None = None
) -> jax.Array:
    """Trades a split along `concat_axis` for a split along `split_axis`. Per device: call it inside `shard_map`.

    With 2 devices, 3 frames (a, b, c) and 3 rows (0, 1, 2), going from a split by rows to one by frames, where `.` is
    zero filler::

        device 0: a0 a1 | b0 b1 | c0 c1     ->     a0 a1 a2 | b0 b1 b2
        device 1: a2 .  | b2 .  | c2 .      ->     c0 c1 c2 | .  .  .

    The gradient is the all-to-all in the other direction.

    Args:
        x: This device's block: all of `split_axis` and its own part of `concat_axis`.
        axis_name: The mesh axis that the devices lie along, or a tuple of them, outermost first.
        split_axis: The dimension to split. Zeros are appended to make it a multiple of the number of devices.
        concat_axis: The dimension to make whole.
        concat_size: The true length of `concat_axis`. What lies beyond it is filler, and is dropped.

    Returns:
        A block of `x`'s dtype with `ceil(x.shape[split_axis] / devices)` entries along `split_axis`, and `concat_size`
        (by default `devices * x.shape[concat_axis]`) along `concat_axis`.
    """
    split_axis = dimension(split_axis, x.shape, "split_axis")
    concat_axis = dimension(concat_axis, x.shape, "concat_axis")
    devices = participants(axis_name)
    if devices > 1:
        x = pad_to(x, split_axis, round_up(x.shape[split_axis], devices))
        x = lax.all_to_all(x, axis_names(axis_name), split_axis, concat_axis, tiled=True)
    return strip_to(x, concat_axis, concat_size, "concat_size")
