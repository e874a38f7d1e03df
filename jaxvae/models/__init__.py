"""The autoencoders: one base class, and a module for each family's architecture."""

from jaxvae.models._base import VAE
from jaxvae.models._posterior import Posterior
from jaxvae.models._registry import build
from jaxvae.models._stream import StreamState

__all__ = ["VAE", "Posterior", "StreamState", "build"]
