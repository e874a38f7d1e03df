"""Opens weights, shard indexes and JSON by what a file holds, whatever it is called. Nothing in a file is run."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy  # noqa: F401  (teaches NumPy the name "bfloat16", which safetensors looks up)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxvae.checkpoints._errors import CheckpointError, check_header_size, listing, truncated
from jaxvae.checkpoints._pth import ZIP_MAGIC, read_pth
from jaxvae.checkpoints._tensors import Contents, LazyTensor, PinnedFile

# What people end up with instead of weights, by how it begins.
_NOT_CHECKPOINTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or load the Hub id.",
    b"<!doctype": "is a web page, not a checkpoint. On the Hub, download from /resolve/ rather than /blob/.",
    b"<html": "is a web page, not a checkpoint. On the Hub, download from /resolve/ rather than /blob/.",
    b"gguf": "is a GGUF file, which is not supported. Use the VAE's safetensors file.",
}


def read_weights(path: Path) -> Contents:
    """Lists the tensors of a safetensors or PyTorch file."""
    head = _head(path)
    if head.startswith(ZIP_MAGIC):
        return read_pth(path)
    if head[8:9] == b"{":  # before the test for a pickle, since a header's length can begin with the same byte
        return _read_safetensors(path)
    if head.startswith(b"\x80") or _is_text_pickle(head):
        return read_pth(path)
    if len(head) <= 8:
        raise truncated(path, f"it holds only {len(head)} bytes")
    raise CheckpointError(
        f"{path} is neither a safetensors file nor a PyTorch checkpoint: it begins with {head[:16]!r}. "
        "Give a VAE's weights file, a diffusers folder or a Hub id."
    )


def read_shards(index: Path, fetch: Callable[[str], Path]) -> Contents:
    """Lists the tensors of a sharded checkpoint. `fetch` gives the path of a file that lies beside the index."""
    shard_of = read_json(index).get("weight_map")
    if not (isinstance(shard_of, dict) and shard_of and all(isinstance(shard, str) for shard in shard_of.values())):
        raise CheckpointError(f"{index} is not an index of shards: it needs a 'weight_map' from tensors to files.")
    tensors: dict[str, LazyTensor] = {}
    for shard in sorted(set(shard_of.values())):
        if shard in ("", ".", "..") or "/" in shard or "\\" in shard:
            raise CheckpointError(f"{index} names the shard {shard!r}, but shards must lie in the index's own folder.")
        held = read_weights(fetch(shard)).tensors
        promised = {name for name, file in shard_of.items() if file == shard}
        if disputed := sorted(promised ^ held.keys()):
            raise CheckpointError(
                f"{index} and its shard {shard} disagree about {listing(disputed)}. "
                "They may come from different revisions: download both again."
            )
        tensors |= held
    return Contents(tensors)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a config or a shard index."""
    _head(path)
    check_header_size(path.stat().st_size, str(path))
    return parse_json(path.read_bytes(), str(path))


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """Parses a JSON object; `what` names it in errors."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise truncated(what, f"it is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object, but holds a {type(value).__name__}.")
    return value


def _head(path: Path) -> bytes:
    """Returns the first bytes of a file, after ruling out the usual mishaps of downloading."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    with path.open("rb") as stream:
        head = stream.read(64)
    if not head:
        raise CheckpointError(f"{path} is empty. Download it again.")
    for start, explanation in _NOT_CHECKPOINTS.items():
        if head.lstrip().lower().startswith(start):
            raise CheckpointError(f"{path} {explanation}")
    return head


def _is_text_pickle(head: bytes) -> bool:
    """Recognises protocols 0 and 1, which have no magic, if they begin by naming code: "c", a module and a name."""
    lines = head[1:].split(b"\n")
    return head.startswith(b"c") and len(lines) > 2 and lines[1].isalnum()


_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool"}


def _read_safetensors(path: Path) -> Contents:
    """Lists a file's tensors without reading them. The library checks every offset against the file's size."""
    file = PinnedFile(path)
    with path.open("rb") as stream:
        check_header_size(int.from_bytes(stream.read(8), "little"), f"The header of {path}")
    try:
        with safe_open(path, "numpy") as handle:
            tensors = {}
            for name in handle.keys():  # noqa: SIM118  (not a mapping)
                entry = handle.get_slice(name)
                dtype = _DTYPES.get(entry.get_dtype(), entry.get_dtype())
                tensors[name] = LazyTensor(
                    tuple(entry.get_shape()), dtype, functools.partial(_read_tensor, file, name), name
                )
            return Contents(tensors, handle.metadata() or {})
    except SafetensorError as error:
        raise truncated(path, str(error)) from error


def _read_tensor(file: PinnedFile, name: str) -> np.ndarray:
    # The library maps the file, and its pages count as our memory until it is closed. So each tensor opens it anew.
    file.check_unchanged()
    with safe_open(file.path, "numpy") as handle:
        return handle.get_tensor(name)
