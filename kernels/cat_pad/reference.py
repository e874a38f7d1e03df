"""The causal cat+pad in XLA. It defines the right answer, and its gradient serves every back end."""

import jax
import jax.numpy as jnp

Padding = tuple[tuple[int, int], ...]
"""Pairs (before, after) for time, height and width. The cache takes the end of the padding before time."""


def cat_pad(x: jax.Array, cache: jax.Array | None, padding: Padding) -> jax.Array:
    frames = x if cache is None else jnp.concatenate([cache, x], 1)
    zeros = padding[0][0] - (frames.shape[1] - x.shape[1])
    return jnp.pad(frames, ((0, 0), (zeros, padding[0][1]), *padding[1:], (0, 0)))


def padded_type(x: jax.Array, padding: Padding) -> jax.ShapeDtypeStruct:
    sizes = (size + sum(pair) for size, pair in zip(x.shape[1:4], padding, strict=True))
    return jax.ShapeDtypeStruct((x.shape[0], *sizes, x.shape[4]), x.dtype)
