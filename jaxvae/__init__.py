"""Video autoencoders in JAX and Flax."""

from jaxvae import models, nn, parallel
from jaxvae.checkpoints import from_torch
from jaxvae.models import VAE
from jaxvae.parallel import shard

__version__ = "0.1.0"

__all__ = ["VAE", "from_torch", "models", "nn", "parallel", "shard"]
