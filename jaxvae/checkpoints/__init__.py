"""Loading and saving checkpoints."""

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._load import load
from jaxvae.checkpoints._save import save
from jaxvae.checkpoints._torch import from_torch

__all__ = ["CheckpointError", "from_torch", "load", "save"]
