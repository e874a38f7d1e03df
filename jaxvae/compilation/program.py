"""Compiles a function ahead of time on a thread of its own, so that the programs of a call compile side by side."""

import concurrent.futures
import functools
import importlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import export
from jax.extend.backend import register_backend_cache
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxvae.compilation import export_cache
from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_assembly import assemble_when_compiled

T = TypeVar("T")
XlaOptions = Mapping[str, Any]

NO_AUTOTUNING: XlaOptions = {"xla_gpu_autotune_level": 0}
"""These suit a program that takes little of a call's time. While XLA autotunes one program, all the others wait."""


class Signature(NamedTuple):
    """The structure of a pytree with the shape, dtype and sharding of each array, in a form that can be hashed."""

    structure: PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype, Sharding | None], ...]

    @property
    def tree(self) -> PyTree[jax.ShapeDtypeStruct]:
        leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    @property
    def bytes(self) -> int:
        """The bytes that one device holds of these arrays."""
        return sum(
            math.prod(shape if sharding is None else sharding.shard_shape(shape)) * dtype.itemsize
            for shape, dtype, sharding in self.leaves
        )


class WeakCache(weakref.WeakValueDictionary[Hashable, T]):
    """Finds programs again for as long as something else keeps them alive. `jax.clear_caches` empties it."""

    __hash__ = object.__hash__

    def __init__(self, name: str) -> None:
        super().__init__()
        register_backend_cache(self, name)

    def __eq__(self, other: object) -> bool:
        return self is other

    def cache_clear(self) -> None:
        self.clear()


class CacheEntry(NamedTuple):
    """Where a program belongs in the export cache, and the export if it was found there."""

    path: Path
    found: export.Exported | None


def cache_entries(count: int, description: object) -> Sequence[CacheEntry | None]:
    """Looks up programs that are traced together, and so are found either all together or not at all."""
    paths = [path for index in range(count) if (path := export_cache.path_for((index, count, description)))]
    found = [exported for path in paths if (exported := export_cache.read(path))]
    if len(found) < count:
        return [CacheEntry(path, None) for path in paths] or [None] * count
    if any(b"mosaic_gpu" in exported.mlir_module_serialized for exported in found):
        importlib.import_module("jax.experimental.mosaic.gpu")  # It tells Mosaic's compiler where CUDA is.
    return list(map(CacheEntry, paths, found))


class Program:
    """A function that is traced at once, lowered by `start`, and compiled in the background.

    Tracing and lowering hold Python's lock and read the calling thread's settings, so they stay on that thread.

    Attributes:
        name: What profiles and logs call it.
        results: The shapes and dtypes of what it returns.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., PyTree],
        arguments: Sequence[Signature],
        target: Target,
        *,
        donated: int | None = None,
        gpu_options: XlaOptions = NO_AUTOTUNING,
        entry: CacheEntry | None = None,
    ) -> None:
        self.name, self._donated = name, () if donated is None else donated
        self._arguments, self._entry, self._target = arguments, entry, target
        self._options = dict(gpu_options) if target.capability else None
        self._jitted = self._jit(entry.found.call if entry and entry.found else fn)
        self._traced = self._jitted.trace(*(signature.tree for signature in arguments))
        self.results = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), self._traced.out_info)
        self._attempt: concurrent.futures.Future[jax.stages.Compiled] | None = None
        self._compiled: jax.stages.Compiled | None = None
        self._lock = threading.Lock()

    def skip_cache(self) -> None:
        """Keeps this program out of the export cache, if it has not been lowered yet."""
        self._entry = None

    def start(self) -> concurrent.futures.Future[jax.stages.Compiled]:
        """Lowers the program and starts to compile it. The settings that it was traced under must be in force."""
        with self._lock:
            if self._attempt is None:
                compiler = concurrent.futures.ThreadPoolExecutor(1, "jaxvae-compile")
                self._attempt = compiler.submit(self.lowered.compile, self._options)
                compiler.shutdown(wait=False)
            return self._attempt

    def wait(self) -> jax.stages.Compiled:
        """Returns the compiled program. After a failure, such as a lack of memory, the next call tries again."""
        if self._compiled is None:
            try:
                self._compiled = self.start().result()
            except Exception:
                self._attempt = None
                raise
        return self._compiled

    def __call__(self, *arrays: PyTree) -> PyTree:
        return self.wait()(*arrays)

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        entry = self._entry
        lowered = self._traced.lower() if entry is None or entry.found else self._lower_through_cache(entry.path)
        if export_cache.folder():
            assemble_when_compiled(lowered, self._target)
        return lowered

    def _lower_through_cache(self, path: Path) -> jax.stages.Lowered:
        """Lowers the very export that later processes will read, or they would not find it in JAX's cache."""
        arguments = [signature.tree for signature in self._arguments]
        unchecked = [export.DisabledSafetyCheck.custom_call("ALL")]  # The cache's key holds the versions.
        try:
            exported = export_cache.write(path, export.export(self._jitted, disabled_checks=unchecked)(*arguments))
        except Exception:  # If the fault is the program's own, lowering it directly raises the same error.
            return self._traced.lower()
        return self._jit(exported.call).lower(*arguments)

    def _jit(self, fn: Callable[..., PyTree]) -> jax.stages.Wrapped:
        def program(*arrays: PyTree) -> PyTree:
            return fn(*arrays)

        program.__name__ = self.name
        return jax.jit(program, donate_argnums=self._donated)
