"""Keeps exported kernels and steps on disk, in a folder inside JAX's persistent cache.

JAX looks a program up in that cache only after tracing and lowering it, which is most of what a warm start then costs.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import warnings
from pathlib import Path

import jax
from jax import export

from jaxvae.compilation import versions
from jaxvae.files import atomic_write

_PACKAGES = ("jax", "jaxlib", "flax", "numpy", "triton", "jax-triton")
_DIGEST_BYTES = 32


def folder() -> Path | None:
    """Returns the cache's folder, or None unless JAX's persistent cache is on and local."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    usable = cache and "://" not in str(cache) and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache) / "jaxvae" if usable else None


def key_for(description: object) -> str:
    """Returns a file name for whatever has this `repr`, under the installed versions and this source of jaxvae."""
    return hashlib.sha256(repr((_environment(), description)).encode()).hexdigest()


def path_for(description: object) -> Path | None:
    """Returns where the entry with this description belongs, or None if there is no cache."""
    cache = folder()
    return cache and cache / key_for(description)


def read(path: Path | None) -> export.Exported | None:
    """Returns the export at `path`, or None if it is missing or does not match the digest that precedes it."""
    with contextlib.suppress(OSError):
        content = path.read_bytes() if path else b""
        if content[:_DIGEST_BYTES] == hashlib.sha256(content[_DIGEST_BYTES:]).digest():
            return export.deserialize(bytearray(content[_DIGEST_BYTES:]))
    return None


def write(path: Path | None, exported: export.Exported) -> export.Exported:
    """Stores the export unless another has been stored meanwhile, and returns the one that later processes will read.

    Two exports of one thing differ in their source locations, and JAX finds a program again only with the same bytes.
    """
    if path is None:
        return exported
    if first := read(path):
        return first
    data = exported.serialize()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_bytes(hashlib.sha256(data).digest() + data)
    except OSError as error:
        warnings.warn(f"Could not keep a program in {path.parent}, so it will be lowered again: {error}", stacklevel=1)
    return export.deserialize(data)


def is_marked(description: object) -> bool:
    """Returns whether any process has marked this description, under the installed versions and this source."""
    path = path_for(description)
    return path is not None and os.path.exists(path)


def mark(description: object) -> None:
    """Leaves an empty file for this description, if there is a cache that can be written."""
    if path := path_for(description):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def unmark(description: object) -> None:
    if path := path_for(description):
        with contextlib.suppress(OSError):
            path.unlink()


def trim(most_bytes: int) -> None:
    """Deletes the oldest entries until the rest fit in `most_bytes`. JAX's own limit does not count them."""
    cache = folder()
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        files = [path for path in cache.iterdir() if path.is_file()] if cache else []
        files.sort(key=lambda path: -path.stat().st_mtime)
        for path, total in zip(files, itertools.accumulate(path.stat().st_size for path in files), strict=True):
            if total > most_bytes:
                path.unlink()


@functools.cache
def _environment() -> tuple[str | None, ...]:
    package = Path(__file__).parents[1]
    sources = sorted({*package.rglob("*.py"), *(package / "kernels").rglob("*.py")})  # That one may be a link.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return digest, *map(versions.installed, _PACKAGES)
