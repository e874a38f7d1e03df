"""Converts between pixels in [-1, 1] and other scales."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, UInt8


def to_uint8(pixels: Float[Array, " *shape"]) -> UInt8[Array, " *shape"]:
    """Returns the nearest of the 256 levels."""
    return jnp.round((jnp.clip(pixels.astype(jnp.float32), -1, 1) + 1) * 127.5).astype(jnp.uint8)


def from_uint8(levels: UInt8[Array, " *shape"]) -> Float32[Array, " *shape"]:
    return levels.astype(jnp.float32) / 127.5 - 1


@dataclasses.dataclass(frozen=True)
class PixelScale:
    """Pixels that are standardised, by each colour's `mean` and `std` on a scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, pixels: Float[Array, "*positions colours"]) -> Float[Array, "*positions colours"]:
        """Standardises pixels in [-1, 1]. Like `undo`, it takes NumPy's arrays too."""
        centre, spread = self._in_pixels(pixels.ndim)
        return ((pixels - centre) / spread).astype(pixels.dtype)

    def undo(self, standardised: Float[Array, "*positions colours"]) -> Float[Array, "*positions colours"]:
        centre, spread = self._in_pixels(standardised.ndim)
        return (standardised * spread + centre).astype(standardised.dtype)

    def _in_pixels(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        mean, std = (np.array(values, np.float32, ndmin=rank) for values in (self.mean, self.std))
        return 2 * mean - 1, 2 * std
