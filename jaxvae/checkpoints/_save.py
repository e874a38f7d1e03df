"""Writes a VAE in diffusers' format."""

import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxvae.checkpoints._config import is_vae_config
from jaxvae.checkpoints._slots import export
from jaxvae.checkpoints._sources import CONFIG_NAME, WEIGHTS_STEM
from jaxvae.checkpoints.errors import CheckpointError
from jaxvae.checkpoints.formats import read_json
from jaxvae.families import record_of
from jaxvae.families.common.base import ConfiguredVAE
from jaxvae.files import atomic_write
from jaxvae.models import VAE

_FORMAT_VERSION = "0.43.0"  # the diffusers release whose format is written
_WEIGHTS_NAME = f"{WEIGHTS_STEM}.safetensors"
_INDEX_NAME = f"{_WEIGHTS_NAME}.index.json"


class OccupiedError(FileExistsError, ValueError):
    """Saving would destroy something."""


def save(vae: VAE, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes config.json and the weights, in their stored dtype, so that diffusers and `jaxvae.load` can read them.

    The files appear only once both are complete, so a failure or an interruption spoils nothing. Other files in the
    folder are left alone. With several processes, call it from one.

    Args:
        vae: The model, on any device or mesh.
        folder: Made if need be.
        overwrite: Replace a VAE that the folder already holds. Any other kind of model is never replaced.

    Raises:
        FileExistsError: Also a `ValueError`. The folder holds a model.
    """
    if isinstance(vae, nnx.Module) and record_of(vae) is None:
        raise ValueError(
            f"save writes the models of jaxvae's families, but got a {type(vae).__name__} of your own. "
            "jaxvae.checkpoints.state_dict(model) gives its weights for PyTorch or safetensors.numpy.save_file."
        )
    if not isinstance(vae, VAE):
        raise ValueError(f"save takes a jaxvae model and then a folder, but got a {type(vae).__name__} first.")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    _check_target(target, overwrite)
    if isinstance(vae, ConfiguredVAE) and vae._not_in_config:
        message = f"diffusers' format has no place for {vae._not_in_config}, so the saved model has the usual ones."
        warnings.warn(message, stacklevel=2)

    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(target) if target.is_dir() else atomic_write(target, folder=True) as place:
        try:
            _write(vae, place)
        except SafetensorError as error:
            raise OSError(f"{target / _WEIGHTS_NAME} could not be written: {error}") from error


def _check_target(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise OccupiedError(f"{target} is a file, but a model is saved as a folder. Choose another name.")
    if (target / "vae" / CONFIG_NAME).exists():
        raise OccupiedError(f"{target} is a pipeline, whose VAE is read from {target / 'vae'}. Save there instead.")
    if not any(os.path.lexists(target / name) for name in (CONFIG_NAME, _WEIGHTS_NAME, _INDEX_NAME)):
        return
    with contextlib.suppress(FileNotFoundError, CheckpointError):
        if is_vae_config(read_json(target / CONFIG_NAME)):
            if overwrite:
                return
            raise OccupiedError(f"{target} already holds a model. Choose another folder, or pass overwrite=True.")
    raise OccupiedError(
        f"{target} holds a {CONFIG_NAME} or weights that are not known to be a VAE's. Choose another folder."
    )


def _write(vae: VAE, folder: Path) -> None:
    """Once the new weights are in, their config follows, even after Ctrl-C.

    Links are replaced, not followed: in a copy of a folder from the Hub's cache, they point at files that others share.
    """
    config = {**vae.config, "_diffusers_version": _FORMAT_VERSION}
    weights = folder / _WEIGHTS_NAME
    with contextlib.ExitStack() as waiting:
        config_draft = waiting.enter_context(atomic_write(folder / CONFIG_NAME, follow_link=False))
        config_draft.write_text(json.dumps(config, indent=2, sort_keys=True, default=_plain) + "\n")
        before = _identity(weights)
        try:
            with atomic_write(weights, follow_link=False) as draft:
                save_file(dict(export(vae)), draft, metadata={"format": "pt"})
        finally:
            if _identity(weights) != before:
                waiting.close()
                # diffusers would prefer the replaced model's shards to the new file.
                for stale in (folder / _INDEX_NAME, *folder.glob(f"{WEIGHTS_STEM}-?????-of-?????.safetensors")):
                    stale.unlink(missing_ok=True)


def _identity(file: Path) -> int | None:
    return file.stat().st_ino if file.exists() else None


def _plain(value: Any) -> Any:
    """A NumPy number in a config, as JSON can hold it."""
    return np.asarray(value).item()
