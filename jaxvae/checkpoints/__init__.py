"""Loading and saving checkpoints."""

from jaxvae.checkpoints._load import from_torch, load
from jaxvae.checkpoints._load import load_later as load_later
from jaxvae.checkpoints._save import save
from jaxvae.checkpoints._state_dict import load_state_dict, state_dict
from jaxvae.checkpoints.errors import CheckpointError

__all__ = ["CheckpointError", "from_torch", "load", "load_state_dict", "save", "state_dict"]
