"""Writes a VAE in diffusers' format."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxvae.checkpoints._config import is_vae_config
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._files import read_json
from jaxvae.checkpoints._fill import export
from jaxvae.checkpoints._sources import CONFIG_NAME, WEIGHTS_STEM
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
    if not isinstance(vae, VAE):
        raise ValueError(f"save takes a jaxvae model and then a folder, but got a {type(vae).__name__} first.")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    _check_target(target, overwrite)

    # Drafts lie on the target's own file system, where renaming is atomic.
    exists = target.is_dir()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = (target if exists else target.parent) / f".jaxvae-{secrets.token_hex(6)}.partial"
    try:
        draft.mkdir()
        _write(vae, draft, target)
        if exists:
            _move_in(draft, target)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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


def _write(vae: VAE, draft: Path, target: Path) -> None:
    config = {**vae.config, "_diffusers_version": _FORMAT_VERSION}
    (draft / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True, default=_plain) + "\n")
    try:
        save_file(dict(export(vae)), draft / _WEIGHTS_NAME, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{target / _WEIGHTS_NAME} could not be written: {error}") from error
    shutil.copymode(draft / CONFIG_NAME, draft / _WEIGHTS_NAME)  # the library makes its file private
    for name in (CONFIG_NAME, _WEIGHTS_NAME):
        with (draft / name).open("r+b") as file:
            os.fsync(file.fileno())


def _move_in(draft: Path, target: Path) -> None:
    """Once the new weights are in, their config follows, even after Ctrl-C."""
    try:
        os.replace(draft / _WEIGHTS_NAME, target / _WEIGHTS_NAME)
    finally:
        if not (draft / _WEIGHTS_NAME).exists():
            os.replace(draft / CONFIG_NAME, target / CONFIG_NAME)
            # diffusers would prefer the replaced model's shards to the new file.
            for stale in (target / _INDEX_NAME, *target.glob(f"{WEIGHTS_STEM}-?????-of-?????.safetensors")):
                stale.unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    """A NumPy number in a config, as JSON can hold it."""
    return np.asarray(value).item()
