"""Finds out how a call's input is split when it arrives, so that the call can keep that split."""

import itertools
import math

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jaxtyping import PyTree

from jaxvae.parallel.mesh._layout import BATCH, DIMENSIONS, DIMENSIONS_BY_RANK, HEIGHT, Layout, Split


def arrival_split(inputs: PyTree, mesh: AbstractMesh, assigned: Layout, split: Split | None) -> list[list[str]]:
    """Returns, for batch, time, height and width, the mesh axes that split the videos and images in `inputs`.

    Inside `jit`, JAX does not tell how an array lies on `Auto` axes. So those that are not `assigned` are taken to
    split the batch as far as they divide it. The rest take the height, unless the caller has given a `split`.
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
        axes[HEIGHT] += [name for name in free if name not in dividing and split is None]
    return axes


def _most_that_divide(names: list[str], size: float, mesh: AbstractMesh) -> tuple[str, ...]:
    def devices(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[name] for name in axes)

    subsets = (axes for count in range(len(names) + 1) for axes in itertools.combinations(names, count))
    return max((axes for axes in subsets if size % devices(axes) == 0), key=devices, default=())
