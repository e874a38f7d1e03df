"""Shortens the wait for kernels, by exporting each on its own when a program that holds it is lowered.

JAX looks a program up in its persistent cache only after lowering it, and lowering the kernels is most of what a warm
start then costs. So exports are kept in the cache's folder, and later processes read them from there.

On a cold start XLA would compile a program's Mosaic kernels one after another. So each new export is compiled at once,
on a thread of its own; Mosaic remembers it, and XLA finds it ready.

Tracing alone, as in `jax.eval_shape`, neither lowers nor compiles anything.
"""

import contextlib
import functools
import hashlib
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax import export
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxvae.files import atomic_write
from jaxvae.kernels.autodiff import varying_axes


def stored(kernel: Callable[..., Any], *, compile_ahead: bool = True) -> Callable[..., Any]:
    """`jax.jit` for `kernel(settings, *arrays)`, where the `repr` of `settings` must tell all that they are."""

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(kernel)
    def call(settings: Any, *arrays: Any) -> Any:
        (leaves, structure), folder, mesh = jax.tree.flatten(arrays), _folder(), jax.sharding.get_abstract_mesh()
        # An export knows one device only, and forgets which axes of a mesh its values vary over.
        alone = (mesh.empty or mesh.are_all_axes_manual) and not any(map(varying_axes, leaves))
        ahead = compile_ahead and _has_gpu()
        if not alone or not (folder or ahead):
            return kernel(settings, *arrays)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        key = repr((_versions(), kernel.__module__, kernel.__qualname__, settings, structure, types))
        path = folder and folder / hashlib.sha256(key.encode()).hexdigest()

        def flat(*leaves: jax.Array) -> Any:
            return kernel(settings, *jax.tree.unflatten(structure, leaves))

        job = _Export(flat, types, path, ahead)
        return jax.tree.unflatten(job.result_structure, _export_when_lowered.bind(*leaves, job=job))

    return call


class _Export:
    """One kernel at one set of shapes. It is read or traced at once, and exported when it is first called."""

    def __init__(
        self, kernel: Callable[..., Any], types: list[jax.ShapeDtypeStruct], path: Path | None, compile_ahead: bool
    ) -> None:
        self._types, self._path, self._compile_ahead = types, path, compile_ahead
        self._exported = _read(path)
        if self._exported is None:
            with _without_a_mesh():
                self._program, shapes = jax.make_jaxpr(kernel, return_shape=True)(*types)
            self.results, self.result_structure = jax.tree.flatten(shapes)
        else:
            self.results, self.result_structure = list(self._exported.out_avals), self._exported.out_tree

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        if self._exported is None:
            self._exported = _read(self._path) or _kept(self._path, self._export())
            if self._compile_ahead:
                threading.Thread(target=_compile, args=(self._exported, self._types), name="jaxvae-compile").start()
        return jax.tree.leaves(self._exported.call(*leaves))

    def _export(self) -> export.Exported:
        @jax.jit
        def kernel(*leaves: jax.Array) -> Any:
            return jax.tree.unflatten(self.result_structure, jaxpr_as_fun(self._program)(*leaves))

        # An export promises to outlive its versions, which Triton's call cannot. The key holds those versions.
        unchecked = [export.DisabledSafetyCheck.custom_call("triton_kernel_call")]
        with _without_a_mesh():
            return export.export(kernel, platforms=["cuda"], disabled_checks=unchecked)(*self._types)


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


def _folder() -> Path | None:
    cache = jax.config.values["jax_compilation_cache_dir"]
    usable = cache and "://" not in str(cache) and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache) / "jaxvae" if usable else None


@functools.cache
def _versions() -> tuple[str, ...]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return jax.__version__, jaxlib.version.__version__, hashlib.sha256(source).hexdigest()


def _read(path: Path | None) -> export.Exported | None:
    """A file is its data's digest and then the data. One that is missing or damaged is made again."""
    with contextlib.suppress(OSError):
        content = path.read_bytes() if path else b""
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return export.deserialize(bytearray(content[32:]))
    return None


def _kept(path: Path | None, exported: export.Exported) -> export.Exported:
    """Stores the export, unless another has been stored meanwhile, and gives the one that later processes will read.

    Two exports of a kernel differ in their source locations, and a program is found again only with the same bytes.
    """
    if path is None:
        return exported
    if first := _read(path):
        return first
    data = exported.serialize()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_bytes(hashlib.sha256(data).digest() + data)
    except OSError as error:
        warnings.warn(f"Could not keep a kernel in {path.parent}, so it will be lowered again: {error}", stacklevel=1)
    return export.deserialize(data)
