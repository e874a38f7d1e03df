"""Finds the files of a source, which is a file, a folder, a Hub id or "demo", and reads their headers."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from jaxvae.checkpoints._config import check_class, is_vae_config, names_an_autoencoder
from jaxvae.checkpoints._errors import CheckpointError, NoFamily, listing
from jaxvae.checkpoints._formats import read_json, read_shards, read_weights
from jaxvae.checkpoints._stores import Folder, HubRepository, Store
from jaxvae.checkpoints._tensors import Contents, LazyTensor

CONFIG_NAME = "config.json"
WEIGHTS_STEM = "diffusion_pytorch_model"

_DEMO = Path(__file__).parent.parent / "data" / "demo"
WEIGHTS_SUFFIXES = (".safetensors", ".sft", ".pth", ".pt", ".bin", ".ckpt")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")
_VAE_FILE = re.compile(r"vae|^ae\.", re.IGNORECASE)
_STANDARD_FILE = re.compile(rf"({WEIGHTS_STEM}|pytorch_model)\.")  # a config.json beside such a file describes it

# In the order in which each library looks, with a place for the variant. In diffusers, shards win over a whole file.
_DIFFUSERS_FILES = tuple(
    WEIGHTS_STEM + ending
    for ending in (
        *(".safetensors.index{}.json", ".safetensors{}.index.json", "{}.safetensors"),
        *("{}.bin", ".bin.index{}.json", ".bin{}.index.json"),
    )
)
_ANY_MODELS_FILES = (
    *("model{}.safetensors", "model.safetensors.index{}.json"),
    *_DIFFUSERS_FILES,
    *("pytorch_model{}.bin", "pytorch_model.bin.index{}.json"),
)


@dataclasses.dataclass(frozen=True)
class OpenedCheckpoint:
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
    any_model: bool = False,
) -> OpenedCheckpoint:
    """Finds the files of a VAE, or of `any_model`, downloading them if need be, and reads their headers."""
    store, folders, filename = _store(source, revision, subfolder, variant, filename)
    if filename is not None:
        return _open_file(store, posixpath.normpath(posixpath.join(subfolder or "", filename)), any_model)
    return _search_any(store, folders[::-1], variant) if any_model else _search(store, folders, variant)


def locate_any_class(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
) -> OpenedCheckpoint:
    """Does `locate` for a model in diffusers' layout, whatever class its config names."""
    store, folders, filename = _store(source, revision, subfolder, variant, filename)
    name = filename and posixpath.normpath(posixpath.join(subfolder or "", filename))
    for folder in [posixpath.dirname(name)] if name else folders:
        if path := store.find(posixpath.join(folder, CONFIG_NAME)):
            return _open(store, name or _weights_beside_config(store, folder, variant), read_json(path))
    raise store.missing(f"has no {CONFIG_NAME} in {_places(folders)}, which a class without a family needs.")


def _store(
    source: str | os.PathLike[str],
    revision: str | None,
    subfolder: str | None,
    variant: str | None,
    filename: str | None,
) -> tuple[Store, tuple[str, ...], str | None]:
    """Returns where a source's files are, the folders in which to look, and the one file to take, if there is one."""
    if filename is not None and variant is not None:
        raise CheckpointError(f"filename={filename!r} already picks a file. Leave variant={variant!r} out.")
    path = _local_path(source)
    folders = ("vae", "") if subfolder is None else (posixpath.normpath(subfolder).strip("/").removesuffix("."),)
    if path is None:
        return HubRepository(str(source), revision), folders, filename
    if path.is_dir():
        refuse_options(f"the local folder {path}", revision=revision)
        return Folder(path), folders, filename
    refuse_options(f"the file {path}", revision=revision, subfolder=subfolder, variant=variant, filename=filename)
    return Folder(path.parent), folders, path.name


def _local_path(source: str | os.PathLike[str]) -> Path | None:
    """Returns the source as a path that exists, or None for a Hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CheckpointError(
            f"source must be a path, a Hub id or 'demo', but got {repr(source)[:60]}. "
            "For a PyTorch module, use jaxvae.from_torch."
        )
    path = _DEMO if source == "demo" else Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith((*WEIGHTS_SUFFIXES, ".json")):
        return None
    raise FileNotFoundError(
        f"{path} does not exist. Give a file, a folder, or a Hub id of the form 'owner/name'; "
        "subfolder= and filename= reach inside a repository."
    )


def refuse_options(what: str, **options: str | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise CheckpointError(f"{name}={value!r} does not apply to {what}. Leave it out.")


def _search(store: Store, folders: tuple[str, ...], variant: str | None) -> OpenedCheckpoint:
    """Looks for diffusers' layout, and then for a lone weights file, as in the authors' own repositories."""
    configs = {}
    for folder in folders:
        if path := store.find(posixpath.join(folder, CONFIG_NAME)):
            configs[folder] = read_json(path)
    described = [folder for folder, config in configs.items() if is_vae_config(config)]
    if len(described) > 1 and not store.find("model_index.json"):
        raise CheckpointError(
            f"{store.label} holds two VAEs, one at its top and one in vae/. "
            "Choose with subfolder='.' or subfolder='vae'."
        )
    if "vae" in configs:
        check_class(configs["vae"], _where(store, f"vae/{CONFIG_NAME}"))
    if described:
        return _open(store, _weights_beside_config(store, described[0], variant), configs[described[0]])

    files = [name for folder in folders for name in _weights_files(store, folder)]
    vaes = [name for name in files if _VAE_FILE.search(name)]
    if not vaes:
        for folder, config in configs.items():
            check_class(config, _where(store, posixpath.join(folder, CONFIG_NAME)))
    # On the Hub, a file of another name could be very large.
    candidates = vaes or (files if store.is_local or _are_halves(files) else [])
    wanted = f"VAE in {_places(folders)}: no {CONFIG_NAME} that describes one, and no weights file named like one"
    return _open_one_of(store, candidates, variant, wanted, any_model=False)


def _search_any(store: Store, folders: tuple[str, ...], variant: str | None) -> OpenedCheckpoint:
    """Looks for the file names of diffusers and transformers, and then for a lone weights file."""
    for folder in folders:
        if name := _standard_file(store, folder, _ANY_MODELS_FILES, variant):
            return _open(store, name, {})
    files = [name for folder in folders for name in _weights_files(store, folder)]
    return _open_one_of(store, files, variant, f"weights file in {_places(folders)}", any_model=True)


def _open_one_of(store: Store, names: list[str], variant: str | None, wanted: str, any_model: bool) -> OpenedCheckpoint:
    names = [name for name in names if variant is None or f".{variant}." in name]
    if len(names) == 1:
        return _open_file(store, names[0], any_model)
    if _are_halves(names):
        return _open_halves(store, names)
    if names:
        raise CheckpointError(f"{store.label} has several weights files: {listing(names)}. Choose with filename=.")
    raise store.missing(
        f"has no {wanted}{f' of variant {variant!r}' if variant else ''}. Point to it with subfolder= or filename=."
    )


def _places(folders: tuple[str, ...]) -> str:
    return " or ".join(f"{folder}/" if folder else "its top folder" for folder in folders)


def _standard_file(store: Store, folder: str, forms: tuple[str, ...], variant: str | None) -> str | None:
    names = (posixpath.join(folder, form.format(f".{variant}" if variant else "")) for form in forms)
    return next((name for name in dict.fromkeys(names) if store.find(name)), None)


def _weights_beside_config(store: Store, folder: str, variant: str | None) -> str:
    if name := _standard_file(store, folder, _DIFFUSERS_FILES, variant):
        return name
    files, tag = _weights_files(store, folder), f".{variant}" if variant else ""
    if variant is None and len(files) == 1 and WEIGHTS_STEM not in files[0]:
        return files[0]
    raise store.missing(
        f"has no {posixpath.join(folder, WEIGHTS_STEM)}{tag}.safetensors, nor its shards or .bin. "
        + (f"It has {listing(files)}: choose with variant= or filename=." if files else "Download the weights too.")
    )


def _weights_files(store: Store, folder: str) -> list[str]:
    """Returns the names of whole weights files and shard indexes, but not of single shards or hidden files."""
    names = [name for name in store.names(folder) if not posixpath.basename(name).startswith(".")]
    return [name for name in names if _is_index(name) or (name.endswith(WEIGHTS_SUFFIXES) and not _SHARD.search(name))]


def _is_index(name: str) -> bool:
    return name.endswith(".json") and ".index." in posixpath.basename(name)


def _open_file(store: Store, name: str, any_model: bool) -> OpenedCheckpoint:
    folder, base = posixpath.split(name)
    if _SHARD.search(base):
        raise CheckpointError(f"{_where(store, name)} is one shard of several. Load its folder instead.")
    if base == CONFIG_NAME:
        raise CheckpointError(f"{_where(store, name)} is a config, and holds no weights. Load its folder instead.")
    config_name, config = posixpath.join(folder, CONFIG_NAME), {}
    if not any_model and _STANDARD_FILE.match(base) and (path := store.find(config_name)):
        config = read_json(path)
        check_class(config, _where(store, config_name))
    return _open(store, name, config)


def _open(store: Store, name: str, config: dict[str, Any]) -> OpenedCheckpoint:
    files = []

    def fetch(base: str) -> Path:
        sibling = posixpath.join(posixpath.dirname(name), base)
        if (path := store.find(sibling)) is None:
            raise store.missing(f"has no file {sibling}.")
        files.append(path)
        return path

    path = fetch(posixpath.basename(name))
    contents = read_shards(path, fetch) if _is_index(name) else read_weights(path)
    return OpenedCheckpoint(contents, config, _where(store, name), tuple(files))


def _are_halves(names: list[str]) -> bool:
    """Returns whether there are two files, whose names differ in that one says "encoder" and the other "decoder"."""
    return len(names) == 2 and max(names).replace("encoder", "decoder") == min(names)


def _open_halves(store: Store, names: list[str]) -> OpenedCheckpoint:
    """Joins the two files into one model, whose tensors' names begin with their half."""
    tensors: dict[str, LazyTensor] = {}
    files: tuple[Path, ...] = ()
    for half, name in zip(("decoder.", "encoder."), sorted(names), strict=True):
        opened = _open(store, name, {})
        held = opened.contents.tensors
        start = "" if any(key.startswith(half) for key in held) else half
        tensors |= {start + key: dataclasses.replace(tensor, name=start + key) for key, tensor in held.items()}
        files += opened.files
    return OpenedCheckpoint(Contents(tensors), {}, store.label, files)


def _where(store: Store, name: str) -> str:
    return str(Path(store.label, name))


# The files of diffusers' and transformers' folders: configs, and weights with their variants, shards and indexes.
_PART_OF_A_MODEL = re.compile(
    r"(\w*config|model_index)\.json|((diffusion_)?pytorch_)?model[.-].*(safetensors|bin|json)"
)


def model_files(source: str | os.PathLike[str], *, config: object = None, **location: str | None) -> list[Path]:
    """Returns the files that `load` reads with these arguments, and the other configs and weights of the model.

    Those of a Hub id lie in the cache, and are downloaded if need be. Some may be links: compare with `Path.samefile`.
    """
    try:
        read = locate(source, any_model=False, **location).files
    except NoFamily as error:
        if not names_an_autoencoder(error.class_name):
            raise
        read = locate_any_class(source, **location).files
    nearby = [path for file in read for path in file.parent.iterdir()]
    if (folder := _local_path(source)) and folder.is_dir():
        nearby += [*folder.glob("*"), *folder.glob("*/*")]
    others = [path for path in nearby if _PART_OF_A_MODEL.fullmatch(path.name)]
    if isinstance(config, str | os.PathLike):
        others.append(Path(os.path.expanduser(config)))
    return sorted({path for path in (*read, *others) if path.is_file()})
