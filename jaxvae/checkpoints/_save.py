"""Writes a VAE as a folder in diffusers' format, or as the one file that ComfyUI loads."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxvae.checkpoints._changes import check_unchanged
from jaxvae.checkpoints._config import is_vae_config, names_an_autoencoder
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._formats import read_json, read_weights
from jaxvae.checkpoints._read import CONFIG_KEY
from jaxvae.checkpoints._select import holds_only_a_vae
from jaxvae.checkpoints._sources import CONFIG_NAME, WEIGHTS_STEM, WEIGHTS_SUFFIXES
from jaxvae.checkpoints._variables import export_tensors
from jaxvae.families import family_of
from jaxvae.families.common.interop import SingleFile
from jaxvae.files import OutputExistsError, atomic_write
from jaxvae.models import VAE

_USE_A_FOLDER = "Save it as a folder instead"
_FORMAT_VERSION = "0.43.0"  # the diffusers release whose format is written
_WEIGHTS_NAME = f"{WEIGHTS_STEM}.safetensors"
_INDEX_NAME = f"{_WEIGHTS_NAME}.index.json"
_SHARD_NAME = re.compile(rf"{WEIGHTS_STEM}-\d{{5}}-of-\d{{5}}\.safetensors")
# A loader pairs any file of such a name with the config.json beside it. They include variants such as fp16.
_ANY_WEIGHTS_NAME = re.compile(r"(diffusion_)?pytorch_model([.-].*)?\.(safetensors|bin|pt|json)")


def save(vae: VAE, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes config.json and the weights, in their stored dtype, so that diffusers and `jaxvae.load` can read them.

    The files appear only once both are complete, so a failure or an interruption spoils nothing. Other files in the
    folder are left alone. With several processes, call it from one.

    Args:
        vae: The model, on any device or mesh.
        folder: The folder, which is made if need be.
        overwrite: Replace a VAE that the folder already holds. Any other kind of model is never replaced.

    Raises:
        FileExistsError: Also a `ValueError`. The folder holds a model, or a second copy of one that would go stale.
        ValueError: The model was changed in a way that its config does not hold, such as a padding mode.
    """
    if isinstance(vae, nnx.Module) and not can_save(vae):
        raise ValueError(
            f"save writes the models of jaxvae's families and of diffusers' classes as their configs build them, but "
            f"got a {type(vae).__name__} of your own. "
            "jaxvae.checkpoints.state_dict(model) gives its weights for PyTorch or safetensors.numpy.save_file."
        )
    if not isinstance(vae, VAE):
        raise ValueError(f"save takes a jaxvae model and then a folder, but got a {type(vae).__name__} first.")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    _check_folder(target, overwrite)
    check_unchanged(vae)

    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(target) if target.is_dir() else atomic_write(target, folder=True) as place:
        _write(vae, place, target)


def can_save(model: object) -> bool:
    """Returns whether diffusers has a class for a model: that of its family, or the one that it is a translation of."""
    return isinstance(model, VAE) and "_class_name" in model.config


def _check_folder(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise OutputExistsError(f"{target} is a file, but a model is saved as a folder. Choose another name.")
    if target.suffix.lower() in (*WEIGHTS_SUFFIXES, ".gguf") and not target.is_dir():
        raise ValueError(
            f"{target} is named like a weights file, but a model is saved as a folder. Leave {target.suffix} out. "
            "For one file, run `jaxvae convert MODEL vae.safetensors`."
        )
    if (target / "vae" / CONFIG_NAME).exists():
        raise OutputExistsError(f"{target} is a pipeline, whose VAE is read from {target / 'vae'}. Save there instead.")
    weights = {path.name for path in target.glob("*") if _ANY_WEIGHTS_NAME.fullmatch(path.name)}
    if not weights and not os.path.lexists(target / CONFIG_NAME):
        return
    config = _json_or_nothing(target / CONFIG_NAME)
    if not (is_vae_config(config) or names_an_autoencoder(config.get("_class_name"))):
        raise OutputExistsError(
            f"{target} holds a {CONFIG_NAME} or weights that are not known to be a VAE's. Choose another folder."
        )
    if not overwrite:
        raise OutputExistsError(f"{target} already holds a model. Choose another folder, or pass overwrite=True.")
    if copies := sorted(weights - {_WEIGHTS_NAME, _INDEX_NAME, *_shards(target)}):
        raise OutputExistsError(
            f"{target} also holds {listing(copies, 4)}, which would go on loading as the old weights under the new "
            "config. Move or delete that first, or choose another folder."
        )


def _shards(folder: Path) -> list[str]:
    """Returns the names of the shards that the folder's index lists."""
    files = _json_or_nothing(folder / _INDEX_NAME).get("weight_map")
    return sorted(filter(_SHARD_NAME.fullmatch, set(map(str, files.values())))) if isinstance(files, dict) else []


def _json_or_nothing(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (FileNotFoundError, CheckpointError):
        return {}


def _config_json(vae: VAE, indent: int | None = None) -> str:
    return json.dumps({**vae.config, "_diffusers_version": _FORMAT_VERSION}, indent=indent, sort_keys=True)


def _write(vae: VAE, folder: Path, target: Path) -> None:
    """Writes both files into `folder`, which is `target` or its draft. The config follows the weights, even on Ctrl-C.

    Links are replaced, not followed: in a copy of a folder from the Hub's cache, they point at files that others share.
    """
    weights = folder / _WEIGHTS_NAME
    with contextlib.ExitStack() as waiting:
        config_draft = waiting.enter_context(atomic_write(folder / CONFIG_NAME, follow_link=False))
        config_draft.write_text(_config_json(vae, indent=2) + "\n")
        before = _identity(weights)
        try:
            _write_tensors(weights, dict(export_tensors(vae)), {}, target / _WEIGHTS_NAME)
        finally:
            if _identity(weights) != before:
                waiting.close()
                # diffusers would prefer the replaced model's shards to the new file.
                for stale in (_INDEX_NAME, *_shards(folder)):
                    (folder / stale).unlink(missing_ok=True)


def _identity(file: Path) -> int | None:
    return file.stat().st_ino if file.exists() else None


def save_single_file(vae: VAE, path: Path, *, overwrite: bool = False) -> None:
    """Writes the weights in their stored dtype and under ComfyUI's names, with the whole config in the metadata."""
    check_single_file(vae, path, overwrite=overwrite)
    layout, tensors = _single_file(vae), {}
    for name, tensor in export_tensors(vae):
        added = sum(count for pattern, count in layout.unit_axes.items() if re.search(pattern, name))
        tensors[layout.names(name)] = tensor.reshape(tensor.shape + (1,) * added)
    _write_tensors(path, tensors, {CONFIG_KEY: _config_json(vae), **layout.metadata}, path)


def _write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str], shown_as: Path) -> None:
    with atomic_write(path, follow_link=False) as draft:
        try:
            save_file(tensors, draft, metadata={"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(f"{shown_as} could not be written: {error}") from error


def check_single_file(vae: VAE, path: Path, *, overwrite: bool) -> None:
    """Refuses a file that would destroy something, or that ComfyUI would load and then run wrongly."""
    _single_file(vae)
    _check_file(path, overwrite)
    check_unchanged(vae)
    if not loads_in_comfyui(vae):
        return
    file = _single_file(vae)
    assumed = [
        f"{name}={value!r}, not {vae.config[name]!r}"
        for name, value in file.settings.items()
        if vae.config.get(name, value) != value
    ]
    if reason := f"it assumes {listing(assumed)}" if assumed else file.refusal(path.name):
        raise ValueError(f"ComfyUI would run this {vae.family} wrongly: {reason}. {_USE_A_FOLDER}.")
    if vae.dtype.name not in file.dtypes:
        raise ValueError(
            f"ComfyUI would scale the latents of this {vae.family} wrongly if its weights were {vae.dtype.name}, "
            f"since it goes by their dtype. Choose {' or '.join(file.dtypes)}."
        )


def loads_in_comfyui(vae: VAE) -> bool:
    """Returns whether the model's tensors have the shapes of the network that ComfyUI builds for its family."""
    if family_of(vae) is None:
        return False
    return all(vae.config.get(name) == value for name, value in _single_file(vae).widths.items())


def default_dtype(vae: VAE) -> str:
    """Returns float32, unless ComfyUI runs the model rightly only from weights of another dtype."""
    return _single_file(vae).dtypes[0] if loads_in_comfyui(vae) else "float32"


def _single_file(vae: VAE) -> SingleFile:
    family = family_of(vae)
    if family is None or family.interop.single_file is None:
        raise ValueError(f"ComfyUI's names for {vae.family} are not known. {_USE_A_FOLDER}.")
    return family.interop.single_file(vae.config)


def _check_file(path: Path, overwrite: bool) -> None:
    if path.exists() and path.stat().st_size and not _is_vae_file(path):
        raise OutputExistsError(f"{path} exists, and holds something other than one VAE. Choose another name.")
    if os.path.lexists(path) and not overwrite:
        raise OutputExistsError(f"{path} already exists. Choose another name, or pass overwrite=True.")


def _is_vae_file(path: Path) -> bool:
    try:
        return holds_only_a_vae(read_weights(path).tensors)
    except CheckpointError:
        return False
