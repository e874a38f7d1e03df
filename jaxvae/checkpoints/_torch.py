"""Copies a live diffusers model."""

from typing import Any

from jax.sharding import Mesh

from jaxvae.checkpoints._fill import fill
from jaxvae.models import VAE


def from_torch(
    module: Any, *, dtype: Any = "float32", param_dtype: Any = None, precision: Any = None, mesh: Mesh | None = None
) -> VAE:
    """The jaxvae model with the config and weights of a diffusers autoencoder."""
    config = {**module.config, "_class_name": type(module).__name__}
    tensors = {name: tensor.detach().float().cpu().numpy() for name, tensor in module.state_dict().items()}
    return fill(config, tensors, dtype=dtype, param_dtype=param_dtype, precision=precision, mesh=mesh)
