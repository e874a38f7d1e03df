"""Keeps lowered Pallas kernels beside JAX's persistent compilation cache.

JAX looks a program up in that cache only after lowering it, and lowering Mosaic GPU kernels is most of what a warm
start then costs. So each kernel is exported once, into the cache's folder, and later processes read it from there.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax import export


def stored(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `kernel(settings, *arrays)`, where the `repr` of `settings` must tell all that they are."""

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(kernel)
    def call(settings: Any, *arrays: Any) -> Any:
        folder = _folder()
        if folder is None or not jax.sharding.get_abstract_mesh().empty:  # An export forgets how it was sharded.
            return kernel(settings, *arrays)
        leaves, structure = jax.tree.flatten(arrays)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        key = repr((_versions(), kernel.__qualname__, settings, structure, types))
        path = folder / hashlib.sha256(key.encode()).hexdigest()
        if (data := _read(path)) is None:
            flat = jax.jit(lambda *leaves: kernel(settings, *jax.tree.unflatten(structure, leaves)))
            data = export.export(flat, platforms=["cuda"])(*types).serialize()
            _write(path, data)
        return export.deserialize(data).call(*leaves)

    return call


def _folder() -> Path | None:
    cache = jax.config.values["jax_compilation_cache_dir"]
    usable = cache and "://" not in str(cache) and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache) / "jaxvae" if usable else None


@functools.cache
def _versions() -> tuple[str, ...]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return jax.__version__, jaxlib.version.__version__, hashlib.sha256(source).hexdigest()


def _read(path: Path) -> bytearray | None:
    """A file is its data's digest and then the data. One that is missing or damaged is made again."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return bytearray(content[32:])
    return None


def _write(path: Path, data: bytearray) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts) / path.name
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            os.replace(draft, path)
    except OSError as error:
        warnings.warn(f"Could not keep a kernel in {path.parent}, so it will be lowered again: {error}", stacklevel=1)
