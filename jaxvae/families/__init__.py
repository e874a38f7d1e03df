"""The published autoencoders, each with its network and all else that is known about it."""

from jaxvae.families._registry import build

__all__ = ["build"]
