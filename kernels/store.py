"""Shortens the wait for kernels, by exporting each on its own.

JAX looks a program up in its persistent cache only after lowering it, and lowering the kernels is most of what a warm
start then costs. So exports are kept on the shelf, and later processes read them from there.

On a cold start Python would lower a program's kernels one after another, and XLA would compile them likewise. So
workers export them side by side, and each is then compiled at once, on a thread of its own; Mosaic remembers it, and
XLA finds it ready::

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
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax import export
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxvae.kernels import shelf, workers
from jaxvae.kernels.autodiff import varying_axes

_WORTH_WORKERS = 8
"""Fewer kernels than this are lowered before a worker is ready."""

_KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}
_UNLOWERED: collections.deque[weakref.ref["_Export"]] = collections.deque(maxlen=256)
"""The latest kernels to have been traced, of which it is not known that they will be lowered."""
_COMPILED_HERE: set[Hashable] = set()
_WILL_LOWER = contextvars.ContextVar("will_lower", default=False)


def stored(kernel: Callable[..., Any], *, kin: Callable[[Any], Hashable] | None = None) -> Callable[..., Any]:
    """`jax.jit` for `kernel(settings, *arrays)`, where the `repr` of `settings` must tell all that they are.

    A kernel with `kin` is compiled as it is lowered, once for all settings with the same `kin(settings)`.
    """
    name = kernel.__module__, kernel.__qualname__
    _KERNELS[name] = kernel

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(kernel)
    def call(settings: Any, *arrays: Any) -> Any:
        (leaves, structure), folder, mesh = jax.tree.flatten(arrays), shelf.folder(), jax.sharding.get_abstract_mesh()
        # An export knows one device only, and forgets which axes of a mesh its values vary over.
        alone = (mesh.empty or mesh.are_all_axes_manual) and not any(map(varying_axes, leaves))
        if not alone or not (folder or (_has_gpu() and (kin is None or workers.count()))):
            return kernel(settings, *arrays)
        order = _Order(name, settings, structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
        job = _Export(kernel, order, folder and folder / order.key(), kin and kin(settings))
        return jax.tree.unflatten(job.result_structure, _export_when_lowered.bind(*leaves, job=job))

    return call


@contextlib.contextmanager
def about_to_lower(modules: Sequence[str]) -> Iterator[None]:
    """For tracing what is sure to be lowered, with kernels from `modules`. Workers start on each as it is traced."""
    get_ready(modules)
    before = _WILL_LOWER.set(True)
    try:
        yield
    finally:
        _WILL_LOWER.reset(before)


def get_ready(modules: Sequence[str]) -> None:
    """For kernels from `modules` that are likely to be lowered soon. This lowers nothing."""
    folder = shelf.folder()
    if modules and _has_gpu() and not (folder and folder.exists()):
        _start_workers(tuple(modules))


_start_workers = functools.cache(workers.start)
"""The first time, they get ready while this process imports the same. Later on, only a new kernel wakes them."""


class _Order(NamedTuple):
    """One kernel at one set of shapes, as it is sent to a worker."""

    name: tuple[str, str]
    settings: Any
    structure: Any
    types: list[jax.ShapeDtypeStruct]

    def key(self) -> str:
        return shelf.name_for(repr((jax.config.values["jax_enable_x64"], *self)))

    def trace(self, kernel: Callable[..., Any]) -> tuple[ClosedJaxpr, Any]:
        def flat(*leaves: jax.Array) -> Any:
            return kernel(self.settings, *jax.tree.unflatten(self.structure, leaves))

        with _without_a_mesh():
            return jax.make_jaxpr(flat, return_shape=True)(*self.types)

    def export(self, program: ClosedJaxpr, results: Any) -> export.Exported:
        @jax.jit
        def kernel(*leaves: jax.Array) -> Any:
            return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(program)(*leaves))

        # An export promises to outlive its versions, which Triton's call cannot. The key holds those versions.
        unchecked = [export.DisabledSafetyCheck.custom_call("triton_kernel_call")]
        with _without_a_mesh():
            return export.export(kernel, platforms=["cuda"], disabled_checks=unchecked)(*self.types)


def _fill(order: _Order, key: str) -> bytearray:
    """In a worker."""
    if order.key() != key:
        raise RuntimeError("This worker has other versions or settings than the process that it works for.")
    importlib.import_module(order.name[0])
    return order.export(*order.trace(_KERNELS[order.name])).serialize()


class _Export:
    """An order, which is read or traced at once, and exported by the time that it is first called."""

    def __init__(self, kernel: Callable[..., Any], order: _Order, path: Path | None, kin: Hashable) -> None:
        self._order, self._path, self._kin = order, path, kin
        self._offer: workers.Offer | None = None
        self._exported, self._lock = shelf.read(path), threading.Lock()
        if self._exported is not None:
            self.results, self.result_structure = list(self._exported.out_avals), self._exported.out_tree
            return
        if _WILL_LOWER.get():
            self.offer()
        else:
            _UNLOWERED.append(weakref.ref(self))
        self._traced = order.trace(kernel)
        self.results, self.result_structure = jax.tree.flatten(self._traced[1])

    def offer(self) -> None:
        """To a worker."""
        if self._offer or self._exported or self._kin in _COMPILED_HERE or not (_has_gpu() and workers.count()):
            return
        order = self._order
        self._offer = workers.submit(functools.partial(_fill, order, order.key()), order.name[:1], self._kin)
        self._offer.add_done_callback(self._take)

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        if self._exported is None:
            _offer_the_others()
            self._take(self._offer)
        exported = self._exported or self._settle(shelf.read(self._path) or self._export())
        return jax.tree.leaves(exported.call(*leaves))

    def _take(self, offer: Any) -> None:
        if data := offer and offer.outcome():
            self._settle(export.deserialize(data))

    def _export(self) -> export.Exported:
        if self._kin is not None:
            _COMPILED_HERE.add(self._kin)
        return self._order.export(*self._traced)

    def _settle(self, exported: export.Exported) -> export.Exported:
        """The first export to arrive is the one that is used."""
        with self._lock:
            if self._exported is None:
                self._exported = shelf.keep(self._path, exported)
                if self._kin is None and _has_gpu():
                    arguments = self._exported, self._order.types
                    threading.Thread(target=_compile, args=arguments, name="jaxvae-compile", daemon=False).start()
            return self._exported


def _offer_the_others() -> None:
    """Once one kernel is being lowered, those that were traced with it are likely to follow."""
    if len(_UNLOWERED) >= _WORTH_WORKERS:
        with contextlib.suppress(IndexError):
            while True:
                if job := _UNLOWERED.popleft()():
                    job.offer()


_export_when_lowered = Primitive("stored_kernel")
_export_when_lowered.multiple_results = True
_export_when_lowered.def_impl(lambda *leaves, job: job(*leaves))
_export_when_lowered.def_abstract_eval(lambda *_, job: [jax.core.ShapedArray(y.shape, y.dtype) for y in job.results])
mlir.register_lowering(_export_when_lowered, mlir.lower_fun(lambda *leaves, job: job(*leaves)))


def _without_a_mesh() -> contextlib.AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _compile(exported: export.Exported, types: list[jax.ShapeDtypeStruct]) -> None:
    """Nobody waits for this. If it fails, so will the program itself, with the same error."""
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    jax.jit(exported.call).lower(*types).compile(options)
