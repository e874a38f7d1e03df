"""What every autoencoder does with its two networks."""

from jaxvae.models._base import VAE
from jaxvae.models._build import build
from jaxvae.models._posterior import Posterior
from jaxvae.models._stream import StreamState
from jaxvae.models._tiles import Tiles

__all__ = ["VAE", "Posterior", "StreamState", "Tiles", "build"]
