"""Between pixels in [-1, 1] and 8-bit levels."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, UInt8


def to_uint8(pixels: Float[Array, " *shape"]) -> UInt8[Array, " *shape"]:
    """The nearest of the 256 levels."""
    return jnp.round((jnp.clip(pixels.astype(jnp.float32), -1, 1) + 1) * 127.5).astype(jnp.uint8)


def from_uint8(levels: UInt8[Array, " *shape"]) -> Float32[Array, " *shape"]:
    return levels.astype(jnp.float32) / 127.5 - 1
