"""Encodes a tree of videos and pictures to a tree of latent files."""

from jaxvae.video.caching._encoding import BatchEncoder
from jaxvae.video.caching._jobs import CacheSettings
from jaxvae.video.caching._jobs import TooShort as TooShort
from jaxvae.video.caching._jobs import check_fits_in_memory as check_fits_in_memory
from jaxvae.video.caching._jobs import excerpts as excerpts
from jaxvae.video.caching._jobs import padded_size as padded_size
from jaxvae.video.caching._run import CacheRun, CacheStats
from jaxvae.video.caching._sources import SourceFolder
from jaxvae.video.caching._sources import reason_for_skipping as reason_for_skipping

__all__ = ["BatchEncoder", "CacheRun", "CacheSettings", "CacheStats", "SourceFolder"]
