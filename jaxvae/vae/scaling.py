"""Converts between a model's raw latents and the normalised ones that a diffusion model works on."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.nn import PixelShuffle, PixelUnshuffle
from jaxvae.nn.streaming import Frames
from jaxvae.parallel.mesh import defensive_copy
from jaxvae.runtime.options import float_array
from jaxvae.runtime.spec import Model, Spec


def normalize(spec: Spec, model: Model, z: Frames) -> jax.Array:
    """Shifts and scales raw latents, after moving each patch into the channels if the model has patches."""
    rows, columns = spec.checked(np.shape(z), spec.latent_channels, "latents", fewest_frames=0)[-3:-1]
    if spec.patch and (rows % spec.patch[0] or columns % spec.patch[1]):
        height, width = (side * spec.space_ratio for side in spec.patch)
        raise ValueError(
            f"Latents of {rows}x{columns} cannot be normalised: {spec.family} packs them in patches of "
            f"{spec.patch}. Encode a picture whose height is a multiple of {height}, and its width of {width}."
        )
    x = jnp.asarray(defensive_copy(float_array(z)))
    x = PixelUnshuffle(spec.patch)(x) if spec.patch else x
    shift, scale = _shift_and_scale(spec, model, x.ndim)
    return ((x - shift) * scale).astype(x.dtype)


def denormalize(spec: Spec, model: Model, z: Frames) -> jax.Array:
    """Undoes `normalize`."""
    what = "normalised latents" if spec.patch else "latents"
    spec.checked(np.shape(z), spec.normalized_channels, what, fewest_frames=0)
    x = jnp.asarray(defensive_copy(float_array(z)))
    shift, scale = _shift_and_scale(spec, model, x.ndim)
    x = (x / scale + shift).astype(x.dtype)
    return PixelShuffle(spec.patch)(x) if spec.patch else x


def _shift_and_scale(spec: Spec, model: Model, rank: int) -> list[jax.Array]:
    statistics = spec.stored_scaling(model) if spec.stored_scaling else (spec.shift, spec.scale)
    if any(value is None for value in statistics):
        raise ValueError(f"The checkpoint does not say how its latents are scaled. {spec.scaling_hint}")
    for name in () if spec.stored_scaling else ("latents_mean", "latents_std"):
        if (values := spec.config.get(name)) is not None and len(values) != spec.latent_channels:
            raise ValueError(
                f"The config's {name} has {len(values)} values, but needs one for each of "
                f"{spec.latent_channels} channels."
            )
    return [jnp.asarray(value, jnp.float32).reshape((1,) * (rank - 1) + (-1,)) for value in statistics]
