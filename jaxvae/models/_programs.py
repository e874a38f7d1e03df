"""Programs that are compiled side by side, and kept only while they are among the most recently used."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import export
from jax.extend.backend import register_backend_cache
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding

from jaxvae.kernels import shelf
from jaxvae.kernels.assembly import assemble_when_compiled
from jaxvae.models._jax_caches import settings_in_force
from jaxvae.models.traces import Slot, are_kept
from jaxvae.parallel.mesh import Layout, Placement, entered

_KEPT_HELPERS = 256
_NO_SLOT = Slot()

UNTUNED = {"xla_gpu_autotune_level": 0}
"""For a program that takes little of a call's time. While XLA times candidates for one, all other compilations wait."""


class Shapes(NamedTuple):
    """A pytree of arrays without their values, which can be a key."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any, Sharding | None], ...]
    """The shape, dtype and sharding of each."""

    @property
    def tree(self) -> Any:
        leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    @property
    def bytes(self) -> int:
        """One device's share."""
        return sum(
            math.prod(shape if sharding is None else sharding.shard_shape(shape)) * dtype.itemsize
            for shape, dtype, sharding in self.leaves
        )


@dataclasses.dataclass(frozen=True)
class Site:
    """Where programs run and how their videos are split, and under which of JAX's settings they were traced."""

    place: Placement
    device: Any
    """Without a mesh, the one that the arrays are committed to, if any."""
    settings: Hashable

    @classmethod
    @contextlib.contextmanager
    def of(cls, place: Placement, arrays: list[Any]) -> Iterator["Site"]:
        """Programs must be made and called within this block."""
        committed = (x for x in arrays if place.mesh is None and isinstance(x, jax.Array) and x.committed)
        device = next((next(iter(x.devices())) for x in committed), None)
        # JAX commits the results of a kept trace. A stream's later steps must not become other programs for that.
        if are_kept() and device == (jax.default_device.value or jax.local_devices()[0]):
            device = None
        with jax.default_device(device) if device else _entered(place.mesh):
            yield cls(place, device, settings_in_force())

    def split_by(self, layout: Layout) -> "Site":
        return dataclasses.replace(self, place=dataclasses.replace(self.place, layout=layout))

    @property
    def replicated(self) -> "Site":
        return self.split_by(Layout())

    def shapes(self, tree: Any) -> Shapes:
        """Of arrays, or of descriptions of arrays, once they are `put` here."""
        leaves, structure = jax.tree.flatten(tree)
        types = (x if hasattr(x, "sharding") else jax.typeof(x) for x in leaves)  # Which narrows NumPy's dtypes.
        if self.place.layout == Layout():
            everywhere = self._sharding(())
            return Shapes(structure, tuple((x.shape, x.dtype, everywhere) for x in types))
        return Shapes(structure, tuple((x.shape, x.dtype, self._sharding(x.shape)) for x in types))

    def holds(self, arrays: list[Any]) -> bool:
        """Whether these lie on all our devices already, so that putting them there would change nothing."""
        everywhere = self._sharding(())
        if not all(isinstance(x, jax.Array) for x in arrays):
            return False
        return everywhere is None or all(x.committed and x.sharding == everywhere for x in arrays)

    def put(self, tree: Any) -> Any:
        def settled(x: Any) -> jax.Array:
            stays = isinstance(x, jax.Array) and (self.device is None or x.committed)
            return x if stays else jax.device_put(x, self.device)

        tree = self.place.put(tree)
        return jax.tree.map(settled, tree) if self.place.mesh is None else tree

    def _sharding(self, shape: tuple[int, ...]) -> Sharding | None:
        if isinstance(self.place.mesh, Mesh):
            return NamedSharding(self.place.mesh, self.place.layout.spec(shape, even_only=True))
        return self.device and make_single_device_sharding(self.device)


class Program:
    """`fn`, which returns arrays to split as the site says. It is traced at once, and compiled on another thread.

    Tracing and lowering hold Python's lock and read the calling thread's settings, so more threads would not help them.
    """

    def __init__(
        self,
        site: Site,
        fn: Callable[..., Any],
        *arguments: Shapes,
        donated: int | None = None,
        slot: Slot = _NO_SLOT,
        gpu_options: Mapping[str, Any] = UNTUNED,
        **choices: Any,
    ) -> None:
        def entering(*arrays: Any) -> Any:
            return site.place.enter(lambda *arrays: (fn(*arrays), None), **choices)(*arrays)[0]

        self._name, self._donated = getattr(fn, "func", fn).__name__, () if donated is None else donated
        self._arguments, self._slot, self._target = arguments, slot, site.place.target
        self._options = dict(gpu_options) if site.place.target.capability else None
        self._jitted = self._jit(slot.found.call if slot.found else entering)
        self._traced = self._jitted.trace(*(shapes.tree for shapes in arguments))
        self.results = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), self._traced.out_info)
        self._attempt: concurrent.futures.Future[jax.stages.Compiled] | None = None
        self._lock = threading.Lock()

    def start(self) -> concurrent.futures.Future[jax.stages.Compiled]:
        """Lowers it, within the site's block, and starts to compile it."""
        with self._lock:
            if self._attempt is None:
                compiler = concurrent.futures.ThreadPoolExecutor(1, "jaxvae-compile")
                self._attempt = compiler.submit(self._lowered.compile, self._options)
                compiler.shutdown(wait=False)
            return self._attempt

    def wait(self) -> jax.stages.Compiled:
        """A failure, such as a passing lack of memory, is not kept: the next call tries again."""
        attempt = self._attempt or self.start()
        self._attempt = attempt if attempt.exception() is None else None
        return attempt.result()

    def __call__(self, *arrays: Any) -> Any:
        return self.wait()(*arrays)

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        if self._slot.path is None:
            return self._traced.lower()
        lowered = self._traced.lower() if self._slot.found else self._lowered_as_kept()
        assemble_when_compiled(lowered, self._target)
        return lowered

    def _lowered_as_kept(self) -> jax.stages.Lowered:
        # What is compiled must be what later processes will read, or they would not find it in JAX's cache.
        arguments = [shapes.tree for shapes in self._arguments]
        unchecked = [export.DisabledSafetyCheck.custom_call("ALL")]  # The slot's name holds the versions.
        exported = export.export(self._jitted, disabled_checks=unchecked)(*arguments)
        return self._jit(shelf.keep(self._slot.path, exported).call).lower(*arguments)

    def _jit(self, fn: Callable[..., Any]) -> Any:
        def program(*arrays: Any) -> Any:
            return fn(*arrays)

        program.__name__ = self._name  # As profiles and logs show it.
        return jax.jit(program, donate_argnums=self._donated)


@functools.lru_cache(_KEPT_HELPERS)
def helper(
    site: Site, fn: Callable[..., Any], static: Hashable, *arguments: Shapes, donated: int | None = None
) -> Program:
    """A program of a few operations, `fn(static, *arrays)`. These are all that a new length has to compile."""
    return Program(site, functools.partial(fn, static), *arguments, donated=donated)


register_backend_cache(helper, "jaxvae's helpers")  # So that `jax.clear_caches` drops them too.


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Tracing makes objects by the million and keeps them, so Python would spend a tenth of it looking for garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _entered(mesh: Any) -> contextlib.AbstractContextManager[None]:
    """A program that uses none of its arguments has only this to say which devices it is for."""
    return contextlib.nullcontext() if mesh is None else entered(mesh)
