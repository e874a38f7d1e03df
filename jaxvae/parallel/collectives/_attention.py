"""Attention over the positions of a split video."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.attention.xla import attention
from jaxvae.parallel.collectives._all_to_all import all_to_all
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding

Blocks = tuple[jax.Array, jax.Array, jax.Array]


def frame_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int = 1, *, causal: bool = False, start: jax.Array | int = 0
) -> jax.Array:
    """Each position attends to its own frame and, if `causal`, to all earlier ones. Arrays are global videos.

    If `causal`, `k` and `v` may have more frames than `q`, whose first is then their frame `start`.
    """
    layout, shape = settings().layout, q.shape
    frames, devices = math.prod(layout.block(shape)[:2]), layout.counts[HEIGHT] * layout.counts[WIDTH]
    # Gathering brings a device 2 tensors from each of the others; trading its split for whole frames moves 4 tensors
    # in all. Frames that do not go round would leave devices idle, so one head makes only an even trade.
    # Several heads count as that many times the frames, and always trade, so that no device holds a whole picture.
    by_frames = devices > 1 if heads > 1 else devices > 2 and frames % devices == 0

    def local(blocks: Blocks, start: jax.Array) -> jax.Array:
        query, key, value = (_heads_into_batch(x, heads) for x in blocks)
        if causal:
            return _heads_into_channels(_causal(query, key, value, k.shape, start), heads)
        return _heads_into_channels((_by_frames if by_frames else _by_gathering)(query, key, value, shape), heads)

    return strip_padding(
        per_device(local, (pad_to_blocks(q), pad_to_blocks(k), pad_to_blocks(v)), jnp.int32(start)), shape
    )


def _gather(x: jax.Array, shape: tuple[int, ...], *dimensions: int) -> jax.Array:
    """Makes dimensions whole and drops their filler, which must not become a key."""
    for dimension in dimensions:
        if names := settings().layout.axes[dimension]:
            x = lax.all_gather(x, names, axis=dimension, tiled=True)
            x = lax.slice_in_dim(x, 0, shape[dimension], axis=dimension)
    return x


def _attend(arrays: Sequence[jax.Array], frames: Sequence[jax.Array] = ()) -> jax.Array:
    """Attention within each entry of the first two axes; with the positions' `frames`, of the first axis."""
    entries = math.prod(arrays[0].shape[: 1 if frames else 2])
    flat = [x.reshape(entries, -1, x.shape[4]) for x in arrays]
    return attention(*flat, *frames).reshape(arrays[0].shape)


def _heads_into_batch(x: jax.Array, heads: int) -> jax.Array:
    x = jnp.moveaxis(x.reshape(*x.shape[:4], heads, -1), 4, 0)
    return x.reshape(-1, *x.shape[2:])


def _heads_into_channels(x: jax.Array, heads: int) -> jax.Array:
    x = jnp.moveaxis(x.reshape(heads, -1, *x.shape[1:]), 0, 4)
    return x.reshape(*x.shape[:4], -1)


def _by_gathering(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _attend((q, _gather(k, shape, HEIGHT, WIDTH), _gather(v, shape, HEIGHT, WIDTH)))


def _by_frames(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    x, trades = jnp.concatenate([q, k, v], 4).reshape(1, -1, *q.shape[2:4], 3 * q.shape[4]), []
    for dimension in (HEIGHT, WIDTH):
        if names := settings().layout.axes[dimension]:
            trades.append((dimension, names, x.shape[TIME]))
            x = all_to_all(x, names, split_axis=TIME, concat_axis=dimension, concat_size=shape[dimension])
    y = _attend(jnp.split(x, 3, 4))
    for dimension, names, frames in reversed(trades):
        y = all_to_all(y, names, split_axis=dimension, concat_axis=TIME, concat_size=frames)
    return y.reshape(q.shape)


def _causal(q: jax.Array, k: jax.Array, v: jax.Array, shape: tuple[int, ...], start: jax.Array) -> jax.Array:
    k, v = (_gather(x, shape, HEIGHT, WIDTH, TIME) for x in (k, v))
    names = settings().layout.axes[TIME]
    first = start + (lax.axis_index(names) * q.shape[TIME] if names else 0)

    def frame_numbers(x: jax.Array) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, x.shape[1:4], 0).ravel()

    return _attend((q, k, v), (first + frame_numbers(q), frame_numbers(k)))
