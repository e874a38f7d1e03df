"""Latents as other tools store them: ComfyUI, musubi-tuner, and bare tensors."""

from jaxvae.video.exchange._reading import Foreign, is_own
from jaxvae.video.exchange._writing import Format, Writer

__all__ = ["Foreign", "Format", "Writer", "is_own"]
