"""What the tiny autoencoders share. Their author's code is a `Sequential` for each half, on pixels in [0, 1]."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.nn import Chain, Conv, Layer, LayerLike, Residual

Members = Sequence[LayerLike | None]
"""Layers in the checkpoint's order. None takes up the number of a layer whose work is done elsewhere."""

BODY = (r"\.body\.", ".")
"""A block's sum has no name of its own in checkpoints."""


def numbered(members: Members) -> dict[str, LayerLike | None]:
    """Returns the members as the keywords of a `Chain`: `layers_0`, `layers_1` and so on."""
    return {f"layers_{i}": member for i, member in enumerate(members)}


def conv(in_width: int, width: int, rngs: nnx.Rngs) -> Conv:
    return Conv(in_width, width, (3, 3), rngs=rngs)


def pointwise(in_width: int, width: int, rngs: nnx.Rngs) -> Conv:
    return Conv(in_width, width, (1, 1), use_bias=False, rngs=rngs)


def downsampler(in_width: int, width: int, rngs: nnx.Rngs) -> Conv:
    return Conv(in_width, width, (3, 3), 2, padding=1, use_bias=False, rngs=rngs)


def block(first: Conv, rngs: nnx.Rngs, pool: Layer | None = None, activation: LayerLike = jax.nn.relu) -> Chain:
    """Builds `f(x + conv(f(conv(f(first(x))))))` for the activation `f`. `x` first goes through any `pool`."""
    width = first.out_features
    convs: list[LayerLike] = [first, activation, conv(width, width, rngs), activation, conv(width, width, rngs)]
    return Chain(pool=pool, body=Residual(conv=convs), fuse=activation)


def soft_clamp(z: jax.Array) -> jax.Array:
    """Squeezes values smoothly into (-3, 3)."""
    return (3 * jnp.tanh(z.astype(jnp.float32) / 3)).astype(z.dtype)


def to_unit_range(x: jax.Array) -> jax.Array:
    return (x + 1) / 2
