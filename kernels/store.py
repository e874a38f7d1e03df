"""Shortens the wait for kernels, by exporting each on its own when a program that holds it is lowered.

JAX looks a program up in its persistent cache only after lowering it, and lowering the kernels is most of what a warm
start then costs. So exports are kept in the cache's folder, and later processes read them from there.

On a cold start XLA would compile a program's Mosaic kernels one after another. So each new export is compiled at once,
on a thread of its own; Mosaic remembers it, and XLA finds it ready.

Tracing alone, as in `jax.eval_shape`, neither lowers nor compiles anything.
"""

import contextlib
import dataclasses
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
        if path and (data := _read(path)):
            return export.deserialize(data).call(*leaves)

        def flat(*leaves: jax.Array) -> Any:
            return kernel(settings, *jax.tree.unflatten(structure, leaves))

        with _without_a_mesh():
            program, results = jax.make_jaxpr(flat, return_shape=True)(*types)
        job = _Export(program, types, jax.tree.structure(results), path, ahead)
        values = _export_when_lowered.bind(*leaves, job=job)
        return jax.tree.unflatten(job.result_structure, values)

    return call


@dataclasses.dataclass(frozen=True, eq=False)
class _Export:
    program: Any
    types: list[jax.ShapeDtypeStruct]
    result_structure: Any
    path: Path | None
    compile_ahead: bool

    @functools.cached_property
    def exported(self) -> export.Exported:
        @jax.jit
        def kernel(*leaves: jax.Array) -> Any:
            return jax.tree.unflatten(self.result_structure, jaxpr_as_fun(self.program)(*leaves))

        # An export promises to outlive its versions, which Triton's call cannot. The key holds those versions.
        unchecked = [export.DisabledSafetyCheck.custom_call("triton_kernel_call")]
        with _without_a_mesh():
            exported = export.export(kernel, platforms=["cuda"], disabled_checks=unchecked)(*self.types)
        if self.path:
            _write(self.path, exported.serialize())
        if self.compile_ahead:
            threading.Thread(target=_compile, args=(exported, self.types), name="jaxvae-compile").start()
        return exported

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.exported.call(*leaves))


_export_when_lowered = Primitive("stored_kernel")
_export_when_lowered.multiple_results = True
_export_when_lowered.def_impl(lambda *leaves, job: job(*leaves))
_export_when_lowered.def_abstract_eval(
    lambda *_, job: [jax.core.ShapedArray(y.shape, y.dtype) for y in job.program.out_avals]
)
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
        with atomic_write(path) as draft:
            draft.write_bytes(hashlib.sha256(data).digest() + data)
    except OSError as error:
        warnings.warn(f"Could not keep a kernel in {path.parent}, so it will be lowered again: {error}", stacklevel=1)
