"""Writes a VAE as the one file that ComfyUI loads."""

import json
import os
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxvae.checkpoints._changes import check_unchanged
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._read import CONFIG_KEY
from jaxvae.checkpoints._save import config_json
from jaxvae.checkpoints._select import holds_only_a_vae
from jaxvae.checkpoints._slots import export
from jaxvae.checkpoints.formats import read_weights
from jaxvae.families import family_of
from jaxvae.families.common.interop import SingleFile
from jaxvae.files import OutputExistsError, atomic_write
from jaxvae.models import VAE

_WAY_OUT = "Save it as a folder instead"


def save_single_file(vae: VAE, path: Path, *, overwrite: bool = False) -> None:
    """Writes the weights in their stored dtype and under ComfyUI's names, with the whole config in the metadata."""
    check_single_file(vae, path, overwrite=overwrite)
    layout, tensors = _layout(vae), {}
    for name, tensor in export(vae):
        added = sum(count for pattern, count in layout.unit_axes.items() if re.search(pattern, name))
        tensors[layout.names(name)] = tensor.reshape(tensor.shape + (1,) * added)
    metadata = {"format": "pt", CONFIG_KEY: json.dumps(config_json(vae)), **layout.metadata}
    with atomic_write(path, follow_link=False) as draft:
        try:
            save_file(tensors, draft, metadata=metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error


def check_single_file(vae: VAE, path: Path, *, overwrite: bool) -> None:
    """Refuses a file that would destroy something, or that ComfyUI would load and then run wrongly."""
    _check_target(path, overwrite)
    check_unchanged(vae)
    if not loads_in_comfyui(vae):
        return
    network = _layout(vae).network
    assumed = [
        f"{name}={value!r}, not {vae.config[name]!r}"
        for name, value in network.settings.items()
        if vae.config.get(name, value) != value
    ]
    if reason := f"it assumes {listing(assumed)}" if assumed else network.refusal(path.name):
        raise ValueError(f"ComfyUI would run this {vae.family} wrongly: {reason}. {_WAY_OUT}.")
    if vae.dtype.name not in network.dtypes:
        raise ValueError(
            f"ComfyUI would scale the latents of this {vae.family} wrongly if its weights were {vae.dtype.name}, "
            f"since it goes by their dtype. Choose {' or '.join(network.dtypes)}."
        )


def loads_in_comfyui(vae: VAE) -> bool:
    """Returns whether the model's tensors have the shapes of the network that ComfyUI builds for its family."""
    return all(vae.config.get(name) == value for name, value in _layout(vae).network.widths.items())


def default_dtype(vae: VAE) -> str:
    """Returns float32, unless ComfyUI runs the model rightly only from weights of another dtype."""
    return _layout(vae).network.dtypes[0] if loads_in_comfyui(vae) else "float32"


def _layout(vae: VAE) -> SingleFile:
    record = family_of(vae)
    if record is None or record.interop.single_file is None:
        raise ValueError(f"ComfyUI's names for {vae.family} are not known. {_WAY_OUT}.")
    return record.interop.single_file(vae.config)


def _check_target(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.exists() and path.stat().st_size and not _is_vae_file(path):
        raise OutputExistsError(f"{path} exists, and holds something other than one VAE. Choose another name.")
    if not overwrite:
        raise OutputExistsError(f"{path} already exists. Choose another name, or pass overwrite=True.")


def _is_vae_file(path: Path) -> bool:
    try:
        return holds_only_a_vae(read_weights(path).tensors)
    except CheckpointError:
        return False
