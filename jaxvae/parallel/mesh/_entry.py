"""Enters a mesh: finds it, places arrays on it, and compiles a function whose layers split their work over it."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxvae.compilation.jax_internals import is_tracing
from jaxvae.compilation.target import Target, default_target
from jaxvae.parallel.mesh._layout import (
    BATCH,
    DIMENSIONS,
    DIMENSIONS_BY_RANK,
    HEIGHT,
    Layout,
    Settings,
    Split,
    ambient_mesh,
    using,
)
from jaxvae.parallel.mesh._mesh import defensive_copy, find_mesh, put_local_shards, using_mesh
from jaxvae.parallel.mesh._partitioner import at_risk, guard_gradients, safe_flax_convolutions


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh that one call runs on, how its arrays are split, and the kind of device that it is compiled for."""

    mesh: Mesh | AbstractMesh | None
    layout: Layout
    target: Target

    @classmethod
    def find(
        cls,
        mesh: Mesh | AbstractMesh | None,
        split: Split | None,
        arrays: PyTree,
        inputs: PyTree | Layout = (),
    ) -> "Placement":
        """Chooses the given mesh, else the ambient one, else the one that `arrays` already lie on.

        Mesh axes that neither `split` nor their own names assign keep the split of the videos and images in `inputs`.
        """
        is_given = mesh is not None
        leaves = [leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array)]
        if mesh is not None:
            _check_given(mesh)
        elif not (found := find_mesh(None, leaves)).manual_axes and (found.size > 1 or ambient_mesh() is not None):
            mesh = found
        if isinstance(mesh, Mesh) and jax.sharding.get_abstract_mesh().empty and any(map(_is_eager_tracer, leaves)):
            # Outside jit and set_mesh, JAX cannot start a backward pass from a loss that lies on Explicit axes.
            mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        if mesh is None and split:
            raise ValueError(f"split={split!r} needs a mesh. Pass mesh=, or call under jax.set_mesh(mesh).")
        layout = Layout() if mesh is None else _layout(mesh.abstract_mesh, split, inputs)
        if mesh is not None and is_given and split is None and layout == Layout():
            _check_splits_something(mesh)
        return cls(mesh, layout, _target(mesh, leaves))

    def split_by(self, layout: Layout) -> "Placement":
        return Placement(self.mesh, layout, self.target)

    def put(self, tree: PyTree, layout: Layout | None = None) -> PyTree:
        """Places the videos and images in `tree` by `layout`, or by this placement's, and replicates the rest.

        NumPy arrays are copied, with or without a mesh.
        """
        mesh, layout = self.mesh, layout or self.layout
        if not isinstance(mesh, Mesh):
            return jax.tree.map(defensive_copy, tree)

        def put(x: Any) -> Any:
            x = defensive_copy(x)
            sharding = NamedSharding(mesh, layout.spec(np.shape(x), even_only=True))
            if isinstance(x, jax.core.Tracer):
                return x if jax.typeof(x).sharding.mesh == mesh.abstract_mesh else jax.device_put(x, sharding)
            if isinstance(x, jax.Array) and x.sharding == sharding:
                return x
            if mesh.is_multi_process and getattr(x, "is_fully_addressable", True):
                return put_local_shards(x, sharding)
            return jax.device_put(x, sharding)

        return jax.tree.map(put, tree)

    def replicate(self, tree: PyTree) -> PyTree:
        return self.put(tree, Layout())

    def enter(
        self,
        fn: Callable[..., tuple[PyTree, PyTree]],
        *,
        implementation: str | None = None,
        remat: bool = False,
    ) -> Callable[..., tuple[PyTree, PyTree]]:
        """Wraps `fn`, for tracing, so that its layers split their work by this placement.

        This is the one way onto a mesh. `fn` returns a pytree of videos to split, and a pytree of other arrays to
        replicate.
        """
        mesh = None if self.mesh is None else self.mesh.abstract_mesh
        return functools.partial(_on_mesh, fn, mesh, Settings(self.target, self.layout, implementation, remat))

    def call(self, jitted: Any, *args: PyTree) -> PyTree:
        """Calls a `jax.jit` of a function from `enter`, and refuses any gradient that XLA would get wrong."""
        with self.current():
            if not at_risk(self.mesh, self.layout):
                return jitted(*args)
            traced = jitted.trace(*args)
            return guard_gradients(getattr(traced, "traced", traced).jaxpr, self.layout)(jitted(*args))

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to compile and run a function from `enter`, with this mesh as the ambient one.

        A program that uses none of its arguments has only this to say which devices it is for.
        """
        return contextlib.nullcontext() if self.mesh is None or is_tracing() else using_mesh(self.mesh)


def _layout(mesh: AbstractMesh, split: Split | None, inputs: PyTree | Layout) -> Layout:
    assigned = Layout.of(mesh, split)
    arrived = inputs.axes if isinstance(inputs, Layout) else _input_split(inputs, mesh, assigned, split)
    return assigned.keeping(arrived, mesh, unless_in=split or {})


def _on_mesh(fn: Callable[..., PyTree], mesh: AbstractMesh | None, chosen: Settings, *args: PyTree) -> PyTree:
    if mesh is None:
        with using(chosen):
            return fn(*args)

    # Explicit axes refuse uneven sizes, so the body runs with all of them Auto.
    auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto), using(chosen):
        if mesh.explicit_axes:
            args = jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()), args)
        with safe_flax_convolutions(args):
            videos, rest = outputs = jax.tree.map(jnp.asarray, fn(*args))
        specs = (
            jax.tree.map(lambda y: chosen.layout.spec(y.shape, even_only=True), videos),
            jax.tree.map(lambda _: PartitionSpec(), rest),
        )
        outputs = lax.with_sharding_constraint(outputs, specs)
    if not mesh.explicit_axes:
        return outputs
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(outputs, jax.tree.map(functools.partial(_explicit_part, mesh), specs))


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> PartitionSpec:
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    return PartitionSpec(*(tuple(name for name in entry if name in mesh.explicit_axes) or None for entry in entries))


def _is_eager_tracer(x: jax.Array) -> bool:
    """Returns whether `x` is being differentiated outside `jit`."""
    return isinstance(x, jax.core.Tracer) and x.to_concrete_value() is not None


def _check_splits_something(mesh: Mesh | AbstractMesh) -> None:
    if mesh.size > 1 and not set(mesh.axis_names) & set(DIMENSIONS):
        raise ValueError(
            f"The mesh's axes {mesh.axis_names} split nothing. Name them after {DIMENSIONS}, or say what each splits: "
            f"split={{'height': {mesh.axis_names[0]!r}}}."
        )


def _check_given(mesh: object) -> None:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise ValueError(f"mesh={mesh!r} is not a mesh. Make one like jax.make_mesh((2, 4), ('height', 'width')).")
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.empty and ambient != mesh.abstract_mesh and is_tracing():
        raise ValueError(
            f"mesh={mesh} differs from the mesh in force, {ambient}, and cannot replace it under jit, grad or vmap. "
            "Use that mesh with split=, or call jax.set_mesh(mesh) outside the transformation."
        )


def _target(mesh: Mesh | AbstractMesh | None, leaves: list[jax.Array]) -> Target:
    if isinstance(mesh, Mesh):
        return Target.of(mesh.devices.flat[0])
    if mesh is not None and mesh.abstract_device is not None and mesh.abstract_device.platform in ("cpu", "tpu"):
        return Target.of(mesh.abstract_device)
    for leaf in leaves:
        if not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return Target.of(next(iter(leaf.devices())))
    return default_target()


def _input_split(inputs: PyTree, mesh: AbstractMesh, assigned: Layout, split: Split | None) -> list[list[str]]:
    """Returns, for batch, time, height and width, the mesh axes that split the videos and images in `inputs`.

    Inside `jit`, JAX does not tell how an array lies on `Auto` axes. So those that are not `assigned` are taken to
    split the batch as far as they divide it. If the batch cannot be split at all, they take the height instead,
    unless the caller has given a `split`.
    """
    videos = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array) and x.ndim in DIMENSIONS_BY_RANK]
    values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in videos]
    axes: list[list[str]] = [[] for _ in DIMENSIONS]
    for video, value in zip(videos, values, strict=True):
        sharding = value.sharding if isinstance(value, jax.Array) else jax.typeof(video).sharding
        spec = sharding.spec if isinstance(sharding, NamedSharding) else ()
        for dimension, names in zip(DIMENSIONS_BY_RANK[video.ndim], spec, strict=False):
            axes[dimension] += [names] if isinstance(names, str) else names or []
    if values and values[0] is None:
        free = [name for name in mesh.auto_axes if not any(name in names for names in (*assigned.axes, *axes))]
        devices = math.prod(mesh.shape.get(name, 1) for name in {*assigned.axes[BATCH], *axes[BATCH]})
        dividing = _most_that_divide(free, len(videos[0]) / devices, mesh)
        axes[BATCH] += dividing
        axes[HEIGHT] += free if split is None and devices == 1 and not dividing else []
    return axes


def _most_that_divide(names: list[str], size: float, mesh: AbstractMesh) -> tuple[str, ...]:
    def devices(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[name] for name in axes)

    subsets = (axes for count in range(len(names) + 1) for axes in itertools.combinations(names, count))
    return max((axes for axes in subsets if size % devices(axes) == 0), key=devices, default=())
