"""Video autoencoders in JAX and Flax."""

from jaxvae import models, nn, parallel, testing
from jaxvae.checkpoints import from_torch, load, save
from jaxvae.models import VAE
from jaxvae.nn.streaming import stream
from jaxvae.parallel import shard
from jaxvae.planning import plan

__version__ = "0.1.0"

__all__ = ["VAE", "from_torch", "load", "models", "nn", "parallel", "plan", "save", "shard", "stream", "testing"]
