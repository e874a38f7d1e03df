"""From what the caller names, be it a file, a folder, a Hub id or "demo", to a config and a list of tensors."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from jaxvae.checkpoints._config import check_class, is_vae_config
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._files import read_json, read_shards, read_weights
from jaxvae.checkpoints._stores import Folder, HubRepository, Store
from jaxvae.checkpoints._tensor import Contents

CONFIG_NAME = "config.json"
WEIGHTS_STEM = "diffusion_pytorch_model"

_DEMO = Path(__file__).parent.parent / "data" / "demo"
_SUFFIXES = (".safetensors", ".sft", ".pth", ".pt", ".bin", ".ckpt")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")
_VAE_FILE = re.compile(r"vae|^ae\.", re.IGNORECASE)
_STANDARD_FILE = re.compile(rf"({WEIGHTS_STEM}|pytorch_model)\.")  # a config.json beside such a file describes it


@dataclasses.dataclass(frozen=True)
class Located:
    """A checkpoint's tensors, its config.json if it has one, and what to call it in errors."""

    contents: Contents
    config: dict[str, Any]
    where: str
    files: tuple[Path, ...] = ()


def locate(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
) -> Located:
    """Finds the VAE's files, downloading them if need be, and reads their headers."""
    if filename is not None and variant is not None:
        raise CheckpointError(f"filename={filename!r} already picks a file. Leave variant={variant!r} out.")
    path = local_path(source)
    store: Store
    if path is None:
        store = HubRepository(str(source), revision)
    elif path.is_dir():
        _refuse_options(f"the local folder {path}", revision=revision)
        store = Folder(path)
    else:
        _refuse_options(f"the file {path}", revision=revision, subfolder=subfolder, variant=variant, filename=filename)
        store, filename = Folder(path.parent), path.name

    if filename is not None:
        return _open_file(store, posixpath.normpath(posixpath.join(subfolder or "", filename)))
    folders = ("vae", "") if subfolder is None else (posixpath.normpath(subfolder).strip("/").removesuffix("."),)
    return _search(store, folders, variant)


def local_path(source: str | os.PathLike[str]) -> Path | None:
    """The source as a path that exists, or None for a Hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CheckpointError(
            f"source must be a path, a Hub id or 'demo', but got {repr(source)[:60]}. "
            "For a PyTorch module, use jaxvae.from_torch."
        )
    path = _DEMO if source == "demo" else Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith((*_SUFFIXES, ".json")):
        return None
    raise FileNotFoundError(
        f"{path} does not exist. Give a file, a folder, or a Hub id of the form 'owner/name'; "
        "subfolder= and filename= reach inside a repository."
    )


def _refuse_options(what: str, **options: str | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise CheckpointError(f"{name}={value!r} does not apply to {what}. Leave it out.")


def _search(store: Store, folders: tuple[str, ...], variant: str | None) -> Located:
    """Looks for diffusers' layout, and then for a lone weights file, as in the authors' own repositories."""
    other_model: tuple[dict[str, Any], str] | None = None
    for folder in folders:
        name = posixpath.join(folder, CONFIG_NAME)
        if path := store.find(name):
            config = read_json(path)
            if is_vae_config(config):
                return _open(store, _weights_beside_config(store, folder, variant), config)
            if folder == "vae":
                check_class(config, _where(store, name))
            other_model = config, _where(store, name)

    files = [name for folder in folders for name in _weights_files(store, folder)]
    vaes = [name for name in files if _VAE_FILE.search(name)]
    if not vaes and other_model:
        check_class(*other_model)
    candidates = vaes or (files if store.is_local else [])  # on the Hub, a file of another name could be very large
    if variant is not None:
        candidates = [name for name in candidates if f".{variant}." in name]
    if len(candidates) == 1:
        return _open_file(store, candidates[0])
    if candidates:
        raise CheckpointError(f"{store.label} has several weights files: {listing(candidates)}. Choose with filename=.")
    places = " or ".join(f"{folder}/" if folder else "its top folder" for folder in folders)
    raise store.missing(
        f"has no VAE in {places}: no {CONFIG_NAME} that describes one, and no weights file named like one"
        f"{f' of variant {variant!r}' if variant else ''}. Point to it with subfolder= or filename=."
    )


def _weights_beside_config(store: Store, folder: str, variant: str | None) -> str:
    tag = f".{variant}" if variant else ""
    for suffix in ("safetensors", "bin"):
        for ending in (f"{tag}.{suffix}", f".{suffix}.index{tag}.json", f".{suffix}{tag}.index.json"):
            if store.find(name := posixpath.join(folder, WEIGHTS_STEM + ending)):
                return name
    files = _weights_files(store, folder)
    if variant is None and len(files) == 1 and WEIGHTS_STEM not in files[0]:
        return files[0]
    raise store.missing(
        f"has no {posixpath.join(folder, WEIGHTS_STEM)}{tag}.safetensors, nor its shards or .bin. "
        + (f"It has {listing(files)}: choose with variant= or filename=." if files else "Download the weights too.")
    )


def _weights_files(store: Store, folder: str) -> list[str]:
    """Whole files and shard indexes, but not single shards or hidden files."""
    names = [name for name in store.names(folder) if not posixpath.basename(name).startswith(".")]
    return [name for name in names if _is_index(name) or (name.endswith(_SUFFIXES) and not _SHARD.search(name))]


def _is_index(name: str) -> bool:
    return name.endswith(".json") and ".index." in posixpath.basename(name)


def _open_file(store: Store, name: str) -> Located:
    folder, base = posixpath.split(name)
    if _SHARD.search(base):
        raise CheckpointError(f"{_where(store, name)} is one shard of several. Load its folder instead.")
    if base == CONFIG_NAME:
        raise CheckpointError(f"{_where(store, name)} is a config, and holds no weights. Load its folder instead.")
    config_name, config = posixpath.join(folder, CONFIG_NAME), {}
    if _STANDARD_FILE.match(base) and (path := store.find(config_name)):
        config = read_json(path)
        check_class(config, _where(store, config_name))
    return _open(store, name, config)


def _open(store: Store, name: str, config: dict[str, Any]) -> Located:
    files = []

    def fetch(base: str) -> Path:
        sibling = posixpath.join(posixpath.dirname(name), base)
        if (path := store.find(sibling)) is None:
            raise store.missing(f"has no file {sibling}.")
        files.append(path)
        return path

    path = fetch(posixpath.basename(name))
    contents = read_shards(path, fetch) if _is_index(name) else read_weights(path)
    return Located(contents, config, _where(store, name), tuple(files))


def _where(store: Store, name: str) -> str:
    return str(Path(store.label, name))
