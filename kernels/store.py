"""Shortens the wait for Mosaic GPU kernels, by exporting each as soon as it is traced.

JAX looks a program up in its persistent cache only after lowering it, and lowering the kernels is most of what a warm
start then costs. So exports are kept in the cache's folder, and later processes read them from there.

On a cold start XLA would compile a program's kernels one after another. So each new export is compiled at once, on
another thread; Mosaic remembers it, and XLA finds it ready.
"""

import concurrent.futures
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

from jaxvae.kernels.autodiff import varying_axes

_compilers = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "jaxvae-compile")


def stored(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `kernel(settings, *arrays)`, where the `repr` of `settings` must tell all that they are."""

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(kernel)
    def call(settings: Any, *arrays: Any) -> Any:
        (leaves, structure), folder, mesh = jax.tree.flatten(arrays), _folder(), jax.sharding.get_abstract_mesh()
        # An export knows one device only, and forgets which axes of a mesh its values vary over.
        alone = (mesh.empty or mesh.are_all_axes_manual) and not any(map(varying_axes, leaves))
        if not alone or not (folder or _has_gpu()):
            return kernel(settings, *arrays)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        key = repr((_versions(), kernel.__qualname__, settings, structure, types))
        path = folder and folder / hashlib.sha256(key.encode()).hexdigest()
        if path and (data := _read(path)):
            return export.deserialize(data).call(*leaves)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            flat = jax.jit(lambda *leaves: kernel(settings, *jax.tree.unflatten(structure, leaves)))
            exported = export.export(flat, platforms=["cuda"])(*types)
        if path:
            _write(path, exported.serialize())
        if _has_gpu():
            _compilers.submit(_compile, exported, types)
        return exported.call(*leaves)

    return call


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _compile(exported: export.Exported, types: list[jax.ShapeDtypeStruct]) -> None:
    """Nobody waits for this. If it fails, so will the program itself, with the same error."""
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    jax.jit(exported.call).lower(*types).compile(options)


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
