"""Attention with many narrow heads, on one device: cuDNN's fused kernel where it applies, else XLA's blocks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.compilation.target import Target
from jaxvae.kernels.attention.xla import attention

Heads = Float[Array, "batch tokens heads channels"]

_FIRST_FUSED_CAPABILITY = (8, 0)
_MOST_FUSED_CHANNELS = 128


def attend_by_heads(q: Heads, k: Heads, v: Heads, target: Target) -> Heads:
    """Every token attends to all. Neither way holds the scores of all heads at once."""
    batch, tokens, heads, channels = q.shape
    fits = q.dtype.itemsize == 2 and channels % 8 == 0 and channels <= _MOST_FUSED_CHANNELS
    if fits and target.capability >= _FIRST_FUSED_CAPABILITY:
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    y = attention(*(jnp.swapaxes(x, 1, 2).reshape(batch * heads, -1, channels) for x in (q, k, v)))
    return jnp.swapaxes(y.reshape(batch, heads, tokens, channels), 1, 2)
