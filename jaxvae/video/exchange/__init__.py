"""Latents as other tools store them: ComfyUI, musubi-tuner, and bare tensors."""

from jaxvae.video.exchange._reading import Foreign, is_own, is_preview
from jaxvae.video.exchange._writing import Format, Writer, exchange_of, format_for

__all__ = ["Foreign", "Format", "Writer", "exchange_of", "format_for", "is_own", "is_preview"]
