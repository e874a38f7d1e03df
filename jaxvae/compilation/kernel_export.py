"""Shortens the wait for GPU kernels, by exporting each on its own.

On a warm start, the exports are read from the export cache. On a cold start, Python would lower a program's kernels
one after another, and XLA would compile them likewise. So worker processes export them side by side, and each is then
compiled on a thread of its own. Mosaic remembers the result, and XLA finds it ready::

    this thread   trace a, b, c            lower the program
    workers             export a, b, c
    other threads              compile a, b, c               compile the program

Tracing alone, as in `jax.eval_shape`, neither lowers nor compiles anything.
"""

import collections
import contextlib
import contextvars
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from jax import export
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxvae.compilation import export_cache, workers
from jaxvae.compilation.jax_internals import varying_axes

Launcher = Callable[..., Any]
"""A function `kernel(settings, *arrays)` that launches one kernel."""

_WORTH_WORKERS = 8
"""Fewer kernels than this are lowered sooner than a worker starts."""

_launchers: dict[tuple[str, str], Launcher] = {}
_recently_traced: collections.deque[weakref.ref["_PendingExport"]] = collections.deque(maxlen=256)
_compiled_in_this_process: set[Hashable] = set()
_will_lower = contextvars.ContextVar("will_lower", default=False)


def exported_kernel(kernel: Launcher, *, compile_key: Callable[[Any], Hashable] | None = None) -> Launcher:
    """Wraps `kernel(settings, *arrays)` as `jax.jit` would. The `repr` of `settings` must describe them fully.

    Args:
        compile_key: For a kernel that is compiled as it is lowered, as Triton's are: a function of the settings that is
            equal wherever one compilation serves.
    """
    name = kernel.__module__, kernel.__qualname__
    _launchers[name] = kernel

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(kernel)
    def call(settings: Hashable, *arrays: PyTree) -> PyTree:
        (leaves, structure), mesh = jax.tree.flatten(arrays), jax.sharding.get_abstract_mesh()
        # An export knows one device only, and forgets which axes of a mesh its values vary over.
        can_export = (mesh.empty or mesh.are_all_axes_manual) and not any(map(varying_axes, leaves))
        gains = export_cache.folder() or (_has_gpu() and (compile_key is None or workers.count()))
        if not (can_export and gains):
            return kernel(settings, *arrays)
        request = _ExportRequest(name, settings, structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
        pending = _PendingExport(kernel, request, compile_key and compile_key(settings))
        return jax.tree.unflatten(pending.result_structure, _export_when_lowered.bind(*leaves, pending=pending))

    return call


@contextlib.contextmanager
def lowering_soon(modules: Sequence[str]) -> Iterator[None]:
    """Marks a trace that is sure to be lowered, so that workers start on each kernel from `modules` as it is traced."""
    start_workers(modules)
    token = _will_lower.set(True)
    try:
        yield
    finally:
        _will_lower.reset(token)


def start_workers(modules: Sequence[str]) -> None:
    """Has the workers import `modules` while this process does, unless the export cache may make them needless."""
    folder = export_cache.folder()
    if modules and _has_gpu() and not (folder and folder.exists()):
        _start_workers_once(tuple(modules))


_start_workers_once = functools.cache(workers.start)


class _ExportRequest(NamedTuple):
    """One kernel with its settings and shapes, in a form that can be sent to a worker."""

    name: tuple[str, str]
    settings: Hashable
    structure: PyTreeDef
    types: list[jax.ShapeDtypeStruct]

    @property
    def description(self) -> object:
        return jax.config.values["jax_enable_x64"], *self

    def trace(self, kernel: Launcher) -> tuple[ClosedJaxpr, PyTree]:
        def flat(*leaves: jax.Array) -> PyTree:
            return kernel(self.settings, *jax.tree.unflatten(self.structure, leaves))

        with _without_a_mesh():
            return jax.make_jaxpr(flat, return_shape=True)(*self.types)

    def export(self, program: ClosedJaxpr, results: PyTree) -> export.Exported:
        @jax.jit
        def kernel(*leaves: jax.Array) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(program)(*leaves))

        # An export promises to outlive its versions, which Triton's call cannot. The cache's key holds those versions.
        unchecked = [export.DisabledSafetyCheck.custom_call("triton_kernel_call")]
        with _without_a_mesh():
            return export.export(kernel, platforms=["cuda"], disabled_checks=unchecked)(*self.types)


def _export_in_worker(request: _ExportRequest, key: str) -> bytearray:
    if export_cache.key_for(request.description) != key:
        raise RuntimeError("This worker has other versions or settings than the process that it works for.")
    importlib.import_module(request.name[0])
    return request.export(*request.trace(_launchers[request.name])).serialize()


class _PendingExport:
    """A kernel that is read from the cache or traced at once, and exported by the time that it is lowered."""

    def __init__(self, kernel: Launcher, request: _ExportRequest, compile_key: Hashable) -> None:
        self._request, self._compile_key = request, compile_key
        self._path = export_cache.path_for(request.description)
        self._future: Future[bytearray] | None = None
        self._exported, self._lock = export_cache.read(self._path), threading.Lock()
        if self._exported is not None:
            self.results, self.result_structure = list(self._exported.out_avals), self._exported.out_tree
            return
        if _will_lower.get():
            self.send_to_worker()
        else:
            _recently_traced.append(weakref.ref(self))
        self._traced = request.trace(kernel)
        self.results, self.result_structure = jax.tree.flatten(self._traced[1])

    def send_to_worker(self) -> None:
        is_needless = self._future or self._exported or self._compile_key in _compiled_in_this_process
        if not is_needless and _has_gpu() and workers.count():
            task = functools.partial(_export_in_worker, self._request, export_cache.key_for(self._request.description))
            self._future = workers.submit(task, self._compile_key)
            self._future.add_done_callback(self._receive)

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        if self._exported is None:
            _send_recently_traced()
            # A worker that has compiled the same kernel at other sizes is worth waiting for.
            if self._future and (self._compile_key is not None or not self._future.cancel()):
                self._receive(self._future)
        try:
            exported = self._exported or self._accept(export_cache.read(self._path) or self._export_here())
        except Exception:  # If the fault is the kernel's own, lowering it in place raises the same error.
            return jaxpr_as_fun(self._traced[0])(*leaves)
        return jax.tree.leaves(exported.call(*leaves))

    def _receive(self, future: Future[bytearray]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._accept(export.deserialize(future.result()))

    def _export_here(self) -> export.Exported:
        if self._compile_key is not None:
            _compiled_in_this_process.add(self._compile_key)
        return self._request.export(*self._traced)

    def _accept(self, exported: export.Exported) -> export.Exported:
        """Stores the first export to arrive, starts to compile it, and returns it."""
        with self._lock:
            if self._exported is None:
                self._exported = export_cache.write(self._path, exported)
                if self._compile_key is None and _has_gpu():
                    arguments = self._exported, self._request.types
                    threading.Thread(target=_precompile, args=arguments, name="jaxvae-compile", daemon=False).start()
            return self._exported


def _send_recently_traced() -> None:
    """Sends workers the kernels that were traced with one that is being lowered, since they are likely to follow."""
    if len(_recently_traced) >= _WORTH_WORKERS:
        with contextlib.suppress(IndexError):
            while True:
                if pending := _recently_traced.popleft()():
                    pending.send_to_worker()


_export_when_lowered = Primitive("exported_kernel")
_export_when_lowered.multiple_results = True
_export_when_lowered.def_impl(lambda *leaves, pending: pending(*leaves))
_export_when_lowered.def_abstract_eval(
    lambda *_, pending: [jax.core.ShapedArray(y.shape, y.dtype) for y in pending.results]
)
mlir.register_lowering(_export_when_lowered, mlir.lower_fun(lambda *leaves, pending: pending(*leaves)))


def _without_a_mesh() -> contextlib.AbstractContextManager[object]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _precompile(exported: export.Exported, types: list[jax.ShapeDtypeStruct]) -> None:
    """Compiles a kernel only to fill Mosaic's cache. If the kernel is at fault, its program will report that."""
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    with contextlib.suppress(Exception):
        jax.jit(exported.call).lower(*types).compile(options)
