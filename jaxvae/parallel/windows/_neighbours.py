"""Exchanges halos and history in users' own per-device code, by the same plans and routes as the layers."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.parallel.mesh import AxisName, axis_names, axis_size, dimension
from jaxvae.parallel.windows._halo import SplitAxis, fetch, to_first_device, whole_window
from jaxvae.parallel.windows._window import Window, plan_window


def halo_exchange(
    x: jax.Array,
    axis_name: AxisName,
    *,
    axis: int,
    halo: int | tuple[int, int] = 1,
    mode: str = "zeros",
    size: int | None = None,
) -> jax.Array:
    """Widens this device's block by the rows before and after it. Per device: call it inside `shard_map`.

    With `halo=1`, `size=5` and `mode="replicate"`, where `.` is padding:

        1 2 3 | 4 5 .     ->     1 1 2 3 4 | 3 4 5 5 0

    An unpadded convolution of stride 1 on the result is this device's block of the padded convolution of the whole.
    A halo may be wider than a block. Call it once for each split dimension; the second call brings the corners.

    Args:
        x: This device's block.
        axis_name: The mesh axis that splits `axis`, or a tuple of them, outermost first.
        axis: The split dimension.
        halo: Rows to add on each side, or a pair (before, after).
        mode: What lies beyond the true edges of the whole array: "zeros", "replicate", "reflect" or "circular".
        size: The true length of the whole, if its blocks end in padding. What the padding holds is ignored.
    """
    before, after = (halo, halo) if isinstance(halo, int) else halo
    if min(before, after) < 0:
        raise ValueError(f"halo={halo} must not be negative.")
    x, along, devices, size = _block(x, axis_name, axis, size)
    return whole_window(x, along, plan_window(size, devices, Window(before + 1 + after, 1, 1, (before, after), mode)))


def pass_history(
    x: jax.Array,
    axis_name: AxisName,
    *,
    frames: int,
    axis: int = 1,
    history: jax.Array | None = None,
    mode: str = "zeros",
    size: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Puts the frames that precede this device's run in front of it. Per device: call it inside `shard_map`.

    With `frames=2` and the history `x y`:

        a b c | d e f     ->     x y a b c | b c d e f        and the next history, e f

    Args:
        x: This device's run of frames.
        axis_name: The mesh axis that splits time, or a tuple of them, outermost first.
        frames: How many earlier frames are needed: a causal kernel's reach less one. With 0, nothing travels.
        axis: The time dimension.
        history: The second result of the call on the previous chunk; None at the start of a clip.
        mode: What precedes a clip: "zeros", or "replicate" for copies of its first frame.
        size: The true number of frames in the chunk, if its blocks end in padding. What the padding holds is ignored.

    Returns:
        The run, longer by `frames`; and the history for the next chunk, which is the same on every device.
    """
    if frames < 0 or mode not in ("zeros", "replicate"):
        raise ValueError(f"frames={frames} must not be negative, and mode={mode!r} must be 'zeros' or 'replicate'.")
    x, along, devices, size = _block(x, axis_name, axis, size)
    shape = (*x.shape[: along.axis], frames, *x.shape[along.axis + 1 :])
    if history is not None and (history.shape, history.dtype) != (shape, x.dtype):
        raise ValueError(
            f"history must be {x.dtype} of shape {shape}, but is {history.dtype} of shape {history.shape}. "
            "Pass what the previous call returned, or None to start a clip."
        )
    if not frames:
        return x, jnp.zeros(shape, x.dtype)
    plan = plan_window(size, devices, Window(frames + 1, 1, 1, (frames, 0), mode), None if history is None else frames)
    # Only the first device gets the frames and the others zeros, so the sum is a broadcast.
    last = fetch(x, along, to_first_device(plan.unfinished, devices), history)
    return whole_window(x, along, plan, history), lax.psum(last, along.names).astype(x.dtype)


def _block(x: jax.Array, axis_name: AxisName, axis: int, size: int | None) -> tuple[jax.Array, SplitAxis, int, int]:
    """Returns `x` with its padding zeroed, the axis that is split, the devices along it, and its true size."""
    along, devices = SplitAxis(dimension(axis, x.shape), axis_names(axis_name)), axis_size(axis_name)
    block = x.shape[along.axis]
    size = block * devices if size is None else size
    if size < 1 or math.ceil(size / devices) != block:
        raise ValueError(
            f"A block must hold ceil(size / devices) entries, at least 1, as padded_split leaves it. But size={size} "
            f"lies on {devices} devices in blocks of {block} along axis {axis}."
        )
    if size < block * devices:
        rows = lax.axis_index(along.names) * block + lax.broadcasted_iota(jnp.int32, x.shape, along.axis)
        x = jnp.where(rows < size, x, jnp.zeros((), x.dtype))
    return x, along, devices, size
