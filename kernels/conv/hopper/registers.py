"""Operations on (pixels, channels) in a warpgroup's registers, for the kernels' prologues and epilogues."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels.norm import Norm

PASS_PARAMS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
)
"""The compiler's parameters for a pass over memory, in which no two threads share an element or need a barrier."""


def normalize(norm: Norm, y: jax.Array, gain: jax.Array, layout: Any) -> jax.Array:
    factor = norm.inverse_rms(y) * (0.5 if norm.silu else 1.0)
    y = y * plgpu.layout_cast(lax.broadcast_in_dim(factor, y.shape, [0]), layout) * gain
    return silu_of_twice(y) if norm.silu else y


def silu_of_twice(half: jax.Array) -> jax.Array:
    """Computes `silu(2 * half)` with one special-function instruction."""
    return half + half * jnp.tanh(half)


def load_as(layout: Any, ref: Any) -> jax.Array:
    """Reads memory that is not tiled straight into registers."""
    load: Any = plgpu.load  # Its signature is another in the oldest JAX that we are type-checked against.
    return load(ref, layout=layout, optimized=False)


def store_scattered(ref: Any, y: jax.Array) -> None:
    """Writes registers to memory in pieces smaller than a sector, which newer JAX must be told to allow."""
    if store := getattr(plgpu, "store", None):
        store(ref, y, optimized=False)
    else:
        ref[...] = y


def per_channel(layout: Any, ref: Any, shape: tuple[int, ...]) -> jax.Array:
    """Loads a vector, repeated for each pixel."""
    return plgpu.layout_cast(lax.broadcast_in_dim(load_as(layout.reduce(0), ref), shape, [1]), layout)


def zeros(layout: Any, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
