"""The autoencoder class, what its methods take and return, and a way to build one with random weights."""

from jaxvae.families import build
from jaxvae.nn.streaming import StreamState
from jaxvae.runtime.posterior import Posterior
from jaxvae.runtime.tiles import Tiles
from jaxvae.vae.model import VAE

__all__ = ["VAE", "Posterior", "StreamState", "Tiles", "build"]
