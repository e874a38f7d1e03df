"""Brings values into float16's range by powers of two, which change no digit."""

import jax
import jax.numpy as jnp

PEAK = 2.0**15
"""The largest power of two in float16. It leaves room for sums whose terms were all rounded up."""


def peak(x: jax.Array) -> jax.Array:
    """Returns each sample's largest magnitude, with as many axes as `x` has."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(range(1, x.ndim), keepdims=True)


def power_of_two(bound: float, size: jax.Array, least: float = 2.0**-40) -> jax.Array:
    """Returns the largest power of two that keeps `size` within `bound`."""
    most = bound / jnp.maximum(jax.lax.stop_gradient(size), least)
    return (most.view(jnp.int32) & 0x7F800000).view(jnp.float32)  # The exponent's bits; `frexp` is slow to compile.
