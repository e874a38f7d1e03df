"""From a tree of videos and pictures to a tree of latent files."""

from jaxvae.video.caching._inputs import Inputs
from jaxvae.video.caching._jobs import CacheSettings
from jaxvae.video.caching._run import Tally, cache

__all__ = ["CacheSettings", "Inputs", "Tally", "cache"]
