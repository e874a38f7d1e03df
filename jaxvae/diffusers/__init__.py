"""Stands in as `pipe.vae` in a diffusers pipeline. It needs PyTorch, so `import jaxvae` leaves it out."""

from jaxvae.diffusers._adapter import PipelineVAE

__all__ = ["PipelineVAE"]
