"""Says where the programs of a host-driven call run, and makes the small ones among them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding
from jaxtyping import PyTree

from jaxvae.compilation.jax_internals import tracing_settings
from jaxvae.compilation.persistent_cache import are_steps_exported
from jaxvae.compilation.program import Program, Signature, WeakCache
from jaxvae.parallel.mesh import Layout, Placement, defensive_copy

_helpers: WeakCache[Program] = WeakCache("jaxvae's helpers")


@dataclasses.dataclass(frozen=True)
class Site:
    """The devices that programs run on, the split of their videos, and the JAX settings that they are traced under."""

    place: Placement
    device: Any
    """Without a mesh, the device that the arrays are committed to, if any."""
    settings: Hashable

    @classmethod
    @contextlib.contextmanager
    def of(cls, place: Placement, arrays: Sequence[object]) -> Iterator["Site"]:
        """Yields the site for these arrays. Its programs must be made and called within the block."""
        committed = (x for x in arrays if place.mesh is None and isinstance(x, jax.Array) and x.committed)
        device = next((next(iter(x.devices())) for x in committed), None)
        # JAX commits the results of an export. A stream's later steps must not become other programs for that.
        if device and are_steps_exported() and device == (jax.default_device.value or jax.local_devices()[0]):
            device = None
        with jax.default_device(device) if device else place.current():
            yield cls(place, device, tracing_settings())

    def split_by(self, layout: Layout) -> "Site":
        return dataclasses.replace(self, place=self.place.split_by(layout))

    @property
    def replicated(self) -> "Site":
        return self.split_by(Layout())

    def signature(self, tree: PyTree) -> Signature:
        """Describes arrays, or the arrays that some shapes stand for, as they will be once they are `put` here."""
        leaves, structure = jax.tree.flatten(tree)
        types = (x if hasattr(x, "sharding") else jax.typeof(x) for x in leaves)  # That narrows NumPy's dtypes.
        return Signature(structure, tuple((x.shape, x.dtype, self._sharding(x.shape)) for x in types))

    def holds(self, arrays: Sequence[object]) -> bool:
        """Returns whether these lie on all our devices already, so that putting them there would change nothing."""
        everywhere = self._sharding(())
        return all(
            isinstance(x, jax.Array) and (everywhere is None or (x.committed and x.sharding == everywhere))
            for x in arrays
        )

    def put(self, tree: PyTree) -> PyTree:
        def on_device(x: jax.Array) -> jax.Array:
            x = defensive_copy(x)
            stays = isinstance(x, jax.Array) and (self.device is None or x.committed)
            return x if stays else jax.device_put(x, self.device)

        if self.place.mesh is not None:
            return self.place.put(tree)
        return on_device(tree) if isinstance(tree, jax.Array) else jax.tree.map(on_device, tree)

    def program(self, name: str, fn: Callable[..., PyTree], arguments: Sequence[Signature], **options: Any) -> Program:
        """Traces `fn`, whose results are split as this site says. The `options` are those of `Program`."""
        entered = self.place.enter(lambda *arrays: (fn(*arrays), None))
        return Program(name, lambda *arrays: entered(*arrays)[0], arguments, self.place.target, **options)

    def helper(
        self, fn: Callable[..., PyTree], static: tuple[Hashable, ...], *arguments: Signature, donated: int | None = None
    ) -> Program:
        """Returns a program of a few operations, `fn(*static, *arrays)`, which all executables that need it share."""
        key = self, fn, static, arguments
        if (program := _helpers.get(key)) is None:
            bound = functools.partial(fn, *static)
            program = _helpers[key] = self.program(fn.__name__, bound, arguments, donated=donated)
        return program

    def _sharding(self, shape: tuple[int, ...]) -> Sharding | None:
        if isinstance(self.place.mesh, Mesh):
            is_split = self.place.layout != Layout()
            return NamedSharding(self.place.mesh, self.place.layout.spec(shape if is_split else (), even_only=True))
        return self.device and make_single_device_sharding(self.device)
