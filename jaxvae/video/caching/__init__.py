"""Encodes a tree of videos and pictures to a tree of latent files."""

from jaxvae.video.caching._encoding import BatchEncoder
from jaxvae.video.caching._jobs import CacheSettings
from jaxvae.video.caching._run import CacheRun, CacheStats
from jaxvae.video.caching._sources import SourceFolder

__all__ = ["BatchEncoder", "CacheRun", "CacheSettings", "CacheStats", "SourceFolder"]
