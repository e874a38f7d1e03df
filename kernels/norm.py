"""The per-position norm that a convolution can absorb."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Norm:
    """Computes `x / sqrt(max(sum(x²), floor) / channels + epsilon) * gain` in float32 or wider, and then any SiLU.

    It maps zero to zero, so it commutes with every kind of border, and the gain bounds its result.
    """

    epsilon: float = 0.0
    floor: float = 1e-24
    silu: bool = True

    def inverse_rms(self, x: jax.Array) -> jax.Array:
        """Returns the factor for each position, without the channel axis."""
        return self.inverse_rms_of((x * x).sum(-1), x.shape[-1])

    def inverse_rms_of(self, squares: jax.Array, channels: int) -> jax.Array:
        """Returns that factor from each position's sum of squares."""
        # A reciprocal root keeps gradients finite at zero, where dividing by a floored norm does not.
        return lax.rsqrt(jnp.maximum(squares, self.floor) * (1 / channels) + self.epsilon)

    def __call__(self, x: jax.Array, gain: jax.Array, factors: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, by the given `factors` if its `inverse_rms` is known already."""
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        factors = self.inverse_rms(y) if factors is None else factors
        y = y * factors[..., None] * lax.broadcast_to_rank(gain.astype(y.dtype), y.ndim)
        return (jax.nn.silu(y) if self.silu else y).astype(x.dtype)
