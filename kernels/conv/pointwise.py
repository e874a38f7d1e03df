"""The pointwise layers on either side of a convolution, which a kernel may apply as it loads and stores."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxvae.kernels.norm import Norm


def swiglu(x: jax.Array) -> jax.Array:
    """Gates the first half of the channels by the second, with a single rounding."""
    value, gate = jnp.split(x.astype(jnp.promote_types(x.dtype, jnp.float32)), 2, -1)
    return (value * jax.nn.silu(gate)).astype(x.dtype)


def shifted_norm(norm: Norm, x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    """Normalises `x` and adds a bias, with a single rounding."""
    y = norm(x.astype(jnp.promote_types(x.dtype, jnp.float32)), gain)
    return (y + jax.lax.broadcast_to_rank(shift.astype(y.dtype), y.ndim)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Pointwise:
    """Turns a convolution into `after(convolve(silu(x)) + bias) + residual`. The default changes nothing.

    SiLU maps zero to zero, so it commutes with every kind of border.
    """

    silu_before: bool = False
    after: Literal["silu", "swiglu"] | Norm | None = None
    """A norm takes the weights' `next_gain`, and then their bias, which the convolution goes without."""

    def out_channels(self, convolved: int) -> int:
        return convolved // 2 if self.after == "swiglu" else convolved
