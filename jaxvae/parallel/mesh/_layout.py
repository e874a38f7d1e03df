"""Describes which mesh axes split which dimension of a video, and passes that down to the layers."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxvae.compilation.target import Target, default_target

DIMENSIONS = ("batch", "time", "height", "width")
BATCH, TIME, HEIGHT, WIDTH = range(4)
DIMENSIONS_BY_RANK = {5: (BATCH, TIME, HEIGHT, WIDTH), 4: (BATCH, HEIGHT, WIDTH)}

Split = Mapping[str, str | Sequence[str] | None]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that split each of batch, time, height and width, and how many devices lie along them.

    A dimension of `size` over `n` devices lies in blocks of `ceil(size / n)`; what is left over at the end is padding.
    """

    axes: tuple[tuple[str, ...], ...] = ((), (), (), ())
    counts: tuple[int, ...] = (1, 1, 1, 1)

    @classmethod
    def of(cls, mesh: AbstractMesh, split: Split | None = None) -> "Layout":
        """Makes the layout that `split` names. Without it, each mesh axis splits the dimension of the same name."""
        if split is None:
            split = {name: name for name in DIMENSIONS if name in mesh.axis_names}
        if not isinstance(split, Mapping) or not set(split) <= set(DIMENSIONS):
            raise ValueError(f"split={split!r} must map some of {DIMENSIONS} to mesh axes, like {{'height': 'tp'}}.")
        chosen = [split.get(dimension) or () for dimension in DIMENSIONS]
        axes = [tuple(names) if isinstance(names, tuple | list) else (names,) for names in chosen]
        used = [name for names in axes for name in names]
        for name in used:
            if name not in mesh.axis_names:
                raise ValueError(f"split={split!r} names the axis {name!r}, but the mesh has {mesh.axis_names}.")
            if used.count(name) > 1:
                raise ValueError(f"split={split!r} uses the mesh axis {name!r} twice; an axis splits one dimension.")
        active = tuple(tuple(str(name) for name in names if mesh.shape[name] > 1) for names in axes)
        return cls(active, tuple(math.prod(mesh.shape[name] for name in names) for names in active))

    def keeping(self, arrived: Sequence[Sequence[str]], mesh: AbstractMesh, *, unless_in: Split) -> "Layout":
        """Adds the mesh axes that split each dimension in `arrived`, if they are not in use already."""
        taken, split = {name for names in self.axes for name in names}, dict(zip(DIMENSIONS, self.axes, strict=True))
        for dimension, names in zip(DIMENSIONS, arrived, strict=True):
            assigned = split[dimension]
            kept = [name for name in names if name in assigned or (name in mesh.axis_names and name not in taken)]
            if dimension not in unless_in:
                split[dimension] = tuple(dict.fromkeys([*kept, *assigned]))
                taken.update(kept)
        return Layout.of(mesh, split)

    def without(self, *dimensions: int) -> "Layout":
        """Returns this layout with the given dimensions left whole."""
        return Layout(
            tuple(() if d in dimensions else names for d, names in enumerate(self.axes)),
            tuple(1 if d in dimensions else count for d, count in enumerate(self.counts)),
        )

    def block(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the batch, time, height and width of one device's shard of a video."""
        return tuple(math.ceil(size / count) for size, count in zip(shape[:4], self.counts, strict=True))

    def spec(self, shape: Sequence[int], *, even_only: bool = False) -> PartitionSpec:
        """Returns the partition spec of a video (5-D) or an image (4-D). Any other array is replicated.

        An uneven array cannot enter or leave `jit` sharded, so `even_only` leaves such dimensions whole.
        """
        dimensions = DIMENSIONS_BY_RANK.get(len(shape), ())
        is_empty = 0 in shape  # XLA replicates an empty result, whatever it is told.
        splits = [not (is_empty or (even_only and n % self.counts[d])) for n, d in zip(shape, dimensions, strict=False)]
        return PartitionSpec(*((self.axes[d] or None) if s else None for d, s in zip(dimensions, splits, strict=True)))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The choices of a model's caller, which every layer under that call can read."""

    target: Target
    layout: Layout = Layout()
    implementation: str | None = None
    remat: bool = False
    scales_to_float16: bool = False
    """Whether convolutions multiply in scaled float16, and give float32."""
    is_host_driven: bool = False
    """Whether the step is a program of its own, through which no gradient will flow."""


# A user context is part of the key of JAX's tracing caches; a ContextVar would reuse stale traces.
_SETTINGS = jax.make_user_context(default_value=None)


def has_settings() -> bool:
    return _SETTINGS.value is not None


def settings() -> Settings:
    return _SETTINGS.value or Settings(default_target())


@contextlib.contextmanager
def using(base: Settings | None = None, **changes: Any) -> Iterator[None]:
    """Changes some fields of `base`, or of the current settings, for all that is traced in the block."""
    with _SETTINGS(dataclasses.replace(base or settings(), **changes)):
        yield


def ambient_mesh() -> AbstractMesh | None:
    """Returns the mesh in force, or None inside a `shard_map`, where arrays belong to one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.manual_axes else mesh


def constrain(x: jax.Array) -> jax.Array:
    """Tells XLA to keep a video or image split as the current layout says."""
    return x if ambient_mesh() is None else lax.with_sharding_constraint(x, settings().layout.spec(x.shape))
