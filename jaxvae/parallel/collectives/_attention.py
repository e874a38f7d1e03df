"""Single-head attention over the positions of a split video."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.attention.xla import attention
from jaxvae.parallel.collectives._all_to_all import all_to_all
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows import fill_blocks, per_device, strip_filler

Blocks = tuple[jax.Array, jax.Array, jax.Array]


def frame_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool = False, start: jax.Array | int = 0
) -> jax.Array:
    """Each position attends to its own frame and, if `causal`, to all earlier ones. Arrays are global videos.

    If `causal`, `k` and `v` may have more frames than `q`, whose first is then their frame `start`.
    """
    layout, shape = settings().layout, q.shape
    frames, devices = math.prod(layout.block(shape)[:2]), layout.counts[HEIGHT] * layout.counts[WIDTH]
    # Gathering brings a device 2 tensors from each of the others; trading its split for whole frames moves 4 tensors
    # in all. Frames that do not go round would leave devices idle, so only an even trade is made.
    by_frames = not causal and devices > 2 and frames % devices == 0

    def local(blocks: Blocks, start: jax.Array) -> jax.Array:
        if causal:
            return _causal(*blocks, k.shape, start)
        return _by_frames(*blocks, shape) if by_frames else _by_gathering(*blocks, shape)

    return strip_filler(per_device(local, (fill_blocks(q), fill_blocks(k), fill_blocks(v)), jnp.int32(start)), shape)


def _gather(x: jax.Array, shape: tuple[int, ...], *dimensions: int) -> jax.Array:
    """Makes dimensions whole and drops their filler, which must not become a key."""
    for dimension in dimensions:
        if names := settings().layout.axes[dimension]:
            x = lax.all_gather(x, names, axis=dimension, tiled=True)
            x = lax.slice_in_dim(x, 0, shape[dimension], axis=dimension)
    return x


def _each_frame(*arrays: jax.Array) -> jax.Array:
    flat = [x.reshape(x.shape[0] * x.shape[1], -1, x.shape[4]) for x in arrays]
    return attention(*flat).reshape(arrays[0].shape)


def _by_gathering(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _each_frame(q, _gather(k, shape, HEIGHT, WIDTH), _gather(v, shape, HEIGHT, WIDTH))


def _by_frames(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    split = [(d, names) for d in (HEIGHT, WIDTH) if (names := settings().layout.axes[d])]
    x = jnp.concatenate([q, k, v], 4).reshape(1, -1, *q.shape[2:4], 3 * q.shape[4])
    for dimension, names in split:
        x = all_to_all(x, names, split_axis=TIME, concat_axis=dimension, concat_size=shape[dimension])
    y = _each_frame(*jnp.split(x, 3, 4))
    for dimension, names in reversed(split):
        y = all_to_all(y, names, split_axis=dimension, concat_axis=TIME)
    return y.reshape(q.shape)


def _causal(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...], start: jax.Array) -> jax.Array:
    k, v = (_gather(x, shape, HEIGHT, WIDTH, TIME) for x in (k, v))
    names = settings().layout.axes[TIME]
    first = start + (lax.axis_index(names) * q.shape[TIME] if names else 0)

    def frame_numbers(x: jax.Array) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, x.shape[1:4], 0).ravel()

    flat = [x.reshape(x.shape[0], -1, x.shape[4]) for x in (q, k, v)]
    return attention(flat[0], flat[1], flat[2], first + frame_numbers(q), frame_numbers(k)).reshape(q.shape)
