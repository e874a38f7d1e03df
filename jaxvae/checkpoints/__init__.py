"""Loading and saving checkpoints."""

from jaxvae.checkpoints._torch import from_torch

__all__ = ["from_torch"]
