"""From a tree of videos and pictures to a tree of latent files."""

from jaxvae.video.caching._inputs import Inputs
from jaxvae.video.caching._jobs import Settings
from jaxvae.video.caching._run import Tally, cache

__all__ = ["Inputs", "Settings", "Tally", "cache"]
