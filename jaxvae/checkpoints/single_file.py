"""Writes a VAE as the one file that ComfyUI loads."""

import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxvae.checkpoints._slots import export
from jaxvae.families import record_of
from jaxvae.files import atomic_write
from jaxvae.models import VAE


def save_single_file(vae: VAE, path: Path) -> None:
    """Makes or replaces a safetensors file with the weights, in their stored dtype and under ComfyUI's names."""
    record = record_of(vae)
    if record is None or record.exchange.single_file is None:
        raise ValueError(f"ComfyUI's names for {vae.family} are not known; save it as a diffusers folder instead")
    layout, tensors = record.exchange.single_file(vae.config), {}
    for name, tensor in export(vae):
        added = sum(count for pattern, count in layout.unit_axes.items() if re.search(pattern, name))
        tensors[layout.names(name)] = tensor.reshape(tensor.shape + (1,) * added)
    with atomic_write(path, follow_link=False) as draft:
        try:
            save_file(tensors, draft, metadata={"format": "pt", **layout.metadata})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
