"""Models whose diffusion model takes patches of latents as its positions."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvae.families.common.base import ConfiguredVAE
from jaxvae.models.options import float_array
from jaxvae.nn import PixelShuffle, PixelUnshuffle


class PackedVAE(ConfiguredVAE):
    """`normalize` first moves each patch into the channels, and `_statistics` has a value for each of those."""

    _patch: tuple[int, int]
    """Rows and columns."""

    def normalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*patches packed"]:
        """Raw latents to the diffusion model's latent space, whose channels are ordered (channel, row, column)."""
        rows, columns = self._checked(np.shape(z), self.latent_channels, "latents")[-3:-1]
        if rows % self._patch[0] or columns % self._patch[1]:
            height, width = (side * self.space_ratio for side in self._patch)
            raise ValueError(
                f"Latents of {rows}x{columns} cannot be normalised: {self.family} packs them in patches of "
                f"{self._patch}. Encode a picture whose height is a multiple of {height}, and its width of {width}."
            )
        packed = PixelUnshuffle(self._patch)(float_array(z))
        shift, scale = self._packed_statistics(packed.ndim)
        return ((packed - shift) * scale).astype(packed.dtype)

    def denormalize(self, z: Float[Array | np.ndarray, "*patches packed"]) -> Float[Array, "*positions channels"]:
        """The diffusion model's latents to raw ones, for `decode`."""
        self._checked(np.shape(z), self._packed_channels, "normalised latents")
        packed = jnp.array(float_array(z))
        shift, scale = self._packed_statistics(packed.ndim)
        return PixelShuffle(self._patch)((packed / scale + shift).astype(packed.dtype))

    def pixel_shape(self, latent_shape: Sequence[int]) -> tuple[int, ...]:
        if tuple(latent_shape[-1:]) == (self._packed_channels,) != (self.latent_channels,):
            raise ValueError(
                f"{self.family} decodes latents of {self.latent_channels} channels, but got {tuple(latent_shape)}. "
                "Those look like the diffusion model's, which are packed: call decode(vae.denormalize(z))."
            )
        return super().pixel_shape(latent_shape)

    @property
    def _packed_channels(self) -> int:
        return self.latent_channels * math.prod(self._patch)

    def _packed_statistics(self, rank: int) -> list[Array]:
        return [jnp.asarray(each, jnp.float32).reshape((1,) * (rank - 1) + (-1,)) for each in self._statistics()]
