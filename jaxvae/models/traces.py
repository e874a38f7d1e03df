"""Keeps whole steps on disk as they were lowered, so that a command with a warm cache has nothing to trace.

This is for the commands alone. Their models follow from a config and from this package's source, which a file's name
can stand for, whereas a library's caller may have put any code into a layer.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax import export

from jaxvae.kernels import shelf

_LIBRARIES = ("flax", "numpy", "triton", "jax-triton")
_IS_ON = threading.Event()


@contextlib.contextmanager
def keeping_traces() -> Iterator[None]:
    """For all threads, wherever JAX's persistent cache is a local folder."""
    _IS_ON.set()
    try:
        yield
    finally:
        _IS_ON.clear()


def are_kept() -> bool:
    return _IS_ON.is_set() and shelf.folder() is not None


class Slot(NamedTuple):
    """Where a program is kept, and what was found there."""

    path: Path | None = None
    found: export.Exported | None = None


def slots(count: int, *inputs: Any) -> list[Slot]:
    """For programs that are traced together, from `inputs`. They are found all together or not at all."""
    folder = shelf.folder()
    if folder is None or not are_kept():
        return [Slot()] * count
    description = re.sub(r" at 0x[0-9a-f]+", "", repr((_versions(), inputs)))
    paths = [folder / shelf.name_for(f"{index} of {count}: {description}") for index in range(count)]
    found = [exported for path in paths if (exported := shelf.read(path))]
    if len(found) < count:
        return [Slot(path) for path in paths]
    if any(b"mosaic_gpu" in exported.mlir_module_serialized for exported in found):
        importlib.import_module("jax.experimental.mosaic.gpu")  # It tells Mosaic's compiler where CUDA is.
    return list(map(Slot, paths, found))


@functools.cache
def _versions() -> tuple[Any, ...]:
    libraries = [[found.version for found in importlib.metadata.distributions(name=name)] for name in _LIBRARIES]
    return shelf.source_digest(Path(__file__).parents[1]), libraries
