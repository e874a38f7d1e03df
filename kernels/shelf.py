"""Exported programs, kept in a folder inside JAX's persistent cache."""

import contextlib
import functools
import hashlib
import warnings
from pathlib import Path

import jax
import jaxlib.version
from jax import export

from jaxvae.files import atomic_write


def folder() -> Path | None:
    """None unless JAX's cache is on, and local."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    usable = cache and "://" not in str(cache) and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache) / "jaxvae" if usable else None


def name_for(description: str) -> str:
    """Of the file for what `description` tells, under this JAX and with this source of the kernels."""
    return hashlib.sha256(repr((_versions(), description)).encode()).hexdigest()


def source_digest(package: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


def read(path: Path | None) -> export.Exported | None:
    """A file is its data's digest and then the data. One that is missing or damaged is made again."""
    with contextlib.suppress(OSError):
        content = path.read_bytes() if path else b""
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return export.deserialize(bytearray(content[32:]))
    return None


def keep(path: Path | None, exported: export.Exported) -> export.Exported:
    """Stores the export, unless another has been stored meanwhile, and gives the one that later processes will read.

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


@functools.cache
def _versions() -> tuple[str, ...]:
    return jax.__version__, jaxlib.version.__version__, source_digest(Path(__file__).parent)
