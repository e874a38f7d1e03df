"""Fine-tunes an autoencoder on a folder of videos and pictures."""

from jaxvae.training._finetune import Progress, Result, finetune
from jaxvae.training._losses import Reconstruction, ReconstructionLoss
from jaxvae.training._recipe import Recipe

__all__ = ["Progress", "Recipe", "Reconstruction", "ReconstructionLoss", "Result", "finetune"]
