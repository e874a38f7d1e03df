"""Attention over the positions of a sharded video, and over the tokens of a transformer inside a video model."""

import contextlib
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from einops.array_api import rearrange
from jax import lax
from jaxtyping import Array, Float

from jaxvae.compilation.target import MAX_GRID
from jaxvae.kernels.attention import attend_by_heads, attention_in_float16
from jaxvae.kernels.long_attention import long_attention
from jaxvae.kernels.transformer.rotary import Rotary, rotary_attention
from jaxvae.parallel.collectives._per_device import all_to_all
from jaxvae.parallel.mesh import BATCH, HEIGHT, TIME, WIDTH, Layout, settings, using
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding

TokenHeads = Float[Array, "batch 1 tokens heads channels"]

_FUSED_KEYS = 512
"""The keys from which a fused kernel for many heads is worth compiling."""


def frame_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int = 1, *, causal: bool = False, start: jax.Array | int = 0
) -> jax.Array:
    """Attends from each position of a whole video to its own frame and, if `causal`, to all earlier ones.

    If `causal`, `k` and `v` may have more frames than `q`, whose first is then their frame `start`.
    """
    layout, shape, key_shape = settings().layout, q.shape, k.shape
    frames, devices = math.prod(layout.block(shape)[:2]), layout.counts[HEIGHT] * layout.counts[WIDTH]
    # Gathering brings a device 2 tensors from each of the others; trading its split for whole frames moves 4 tensors
    # in all. Frames that do not go round would leave devices idle, so one head makes only an even trade.
    # Several heads count as that many times the frames, and always trade, so that no device holds a whole picture.
    by_frames = devices > 1 if heads > 1 else devices > 2 and frames % devices == 0
    hides_nothing = isinstance(start, int) and start >= key_shape[TIME] - 1

    def local(blocks: Sequence[jax.Array], start: jax.Array) -> jax.Array:
        q, k, v = (rearrange(x, "b t h w (heads c) -> (heads b) t h w c", heads=heads) for x in blocks)
        if causal:
            k, v = (_gather(x, key_shape, HEIGHT, WIDTH, TIME) for x in (k, v))
            clips = [x.reshape(len(x), 1, -1, 1, x.shape[4]) for x in (q, k, v)]
            y = _attend(clips, heads, () if hides_nothing else _frame_numbers(q, k, start)).reshape(q.shape)
        elif by_frames:
            y = _attend_by_frames(q, k, v, heads, shape)
        else:
            y = _attend((q, _gather(k, shape, HEIGHT, WIDTH), _gather(v, shape, HEIGHT, WIDTH)), heads)
        return rearrange(y, "(heads b) t h w c -> b t h w (heads c)", heads=heads)

    return strip_padding(
        per_device(local, (pad_to_blocks(q), pad_to_blocks(k), pad_to_blocks(v)), jnp.int32(start)), shape
    )


def _gather(x: jax.Array, shape: tuple[int, ...], *dimensions: int) -> jax.Array:
    """Makes dimensions whole and drops their padding, which must not become a key."""
    for dimension in dimensions:
        if names := settings().layout.axes[dimension]:
            x = lax.all_gather(x, names, axis=dimension, tiled=True)
            x = lax.slice_in_dim(x, 0, shape[dimension], axis=dimension)
    return x


def _attend(arrays: Sequence[jax.Array], heads: int, frames: Sequence[jax.Array] = ()) -> jax.Array:
    """Attends within each picture, causally if given its positions' frame numbers. The heads lie along the batch."""
    q, k, v = (x.reshape(math.prod(x.shape[:2]), -1, x.shape[4]) for x in arrays)
    attend = functools.partial(long_attention, target=settings().target, implementation=settings().implementation)
    if settings().scales_to_float16:
        y = attention_in_float16(q, k, v, *frames, attend=attend)
    elif heads > 1 and not frames and k.shape[1] >= _FUSED_KEYS and len(k) <= MAX_GRID:
        y = attend_by_heads(q[:, :, None], k[:, :, None], v[:, :, None], settings().target)
    else:
        y = attend(q, k, v, *frames)
    return y.reshape(arrays[0].shape)


def _attend_by_frames(q: jax.Array, k: jax.Array, v: jax.Array, heads: int, shape: tuple[int, ...]) -> jax.Array:
    x, trades = jnp.concatenate([q, k, v], 4).reshape(1, -1, *q.shape[2:4], 3 * q.shape[4]), []
    for dimension in (HEIGHT, WIDTH):
        if names := settings().layout.axes[dimension]:
            trades.append((dimension, names, x.shape[TIME]))
            x = all_to_all(x, names, split_axis=TIME, concat_axis=dimension, concat_size=shape[dimension])
    y = _attend(jnp.split(x, 3, 4), heads)
    for dimension, names, frames in reversed(trades):
        y = all_to_all(y, names, split_axis=dimension, concat_axis=TIME, concat_size=frames)
    return y.reshape(q.shape)


def _frame_numbers(q: jax.Array, k: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the frame of each of this device's queries, and of each of a whole clip's keys."""
    names = settings().layout.axes[TIME]
    first = start + (lax.axis_index(names) * q.shape[TIME] if names else 0)
    q_frames, k_frames = (lax.broadcasted_iota(jnp.int32, x.shape[1:4], 0).ravel() for x in (q, k))
    return first + q_frames, k_frames


def splitting_tokens() -> contextlib.AbstractContextManager[None]:
    """Splits the tokens over all the devices that shared a sample's time, height and width, for a `with` block.

    The tokens must lie along the height, as (batch, 1, tokens, 1, channels).
    """
    axes, counts = settings().layout.axes, settings().layout.counts
    names = tuple(name for names in axes[TIME:] for name in names)
    return using(layout=Layout((axes[BATCH], (), names, ()), (counts[BATCH], 1, math.prod(counts[TIME:]), 1)))


def token_attention(
    q: TokenHeads, k: TokenHeads, v: TokenHeads, rotary: Rotary, length: int, epsilon: float
) -> TokenHeads:
    """Does `rotary_attention` under `splitting_tokens`. The rotations may have a batch axis in front.

    Each device trades its tokens for a share of the heads, and back.
    """
    names, target, implementation = settings().layout.axes[HEIGHT], settings().target, settings().implementation
    tokens, heads, batch_names = q.shape[HEIGHT], q.shape[WIDTH], settings().layout.axes[BATCH]

    def local(blocks: tuple[jax.Array, ...], rotary: Rotary) -> jax.Array:
        q, k, v = (all_to_all(x, names, split_axis=WIDTH, concat_axis=HEIGHT, concat_size=tokens)[:, 0] for x in blocks)
        if rotary.cos.ndim == 3 and batch_names:
            samples = len(q) * lax.axis_index(batch_names) + jnp.arange(len(q))
            rotary = Rotary(*(jnp.take(table, samples, 0, mode="clip") for table in rotary))
        y = rotary_attention(q, k, v, rotary, length, epsilon, target, implementation)[:, None]
        return all_to_all(y, names, split_axis=HEIGHT, concat_axis=WIDTH, concat_size=heads)

    return strip_padding(per_device(local, (pad_to_blocks(q), pad_to_blocks(k), pad_to_blocks(v)), rotary), q.shape)
