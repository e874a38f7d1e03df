"""Reads safetensors files."""

import functools
from pathlib import Path

import jax.numpy  # noqa: F401  (teaches NumPy the name "bfloat16", which safetensors looks up)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxvae.checkpoints._errors import check_header_size, truncated
from jaxvae.checkpoints.formats._tensor import Contents, LazyTensor, PinnedFile

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool"}


def read_safetensors(path: Path) -> Contents:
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
                tensors[name] = LazyTensor(tuple(entry.get_shape()), dtype, functools.partial(_read, file, name), name)
            return Contents(tensors, handle.metadata() or {})
    except SafetensorError as error:
        raise truncated(path, str(error)) from error


def _read(file: PinnedFile, name: str) -> np.ndarray:
    # The library maps the file, and its pages count as our memory until it is closed. So each tensor opens it anew.
    file.check_unchanged()
    with safe_open(file.path, "numpy") as handle:
        return handle.get_tensor(name)
