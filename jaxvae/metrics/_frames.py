"""Checks a metric's arguments, and applies a function of whole frames on any mesh."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxvae.parallel.mesh import Placement

Pixels = Float[Array | np.ndarray, "*frames height width channels"]


def check_pair(metric: str, a: Pixels, b: Pixels, smallest_side: int = 1) -> None:
    """Refuses two arrays that are not channels-last pictures of one shape, in floating point."""
    if a.shape != b.shape or a.ndim < 3:
        raise ValueError(
            f"{metric} takes two arrays of one shape, (..., height, width, channels), but got {a.shape} and {b.shape}."
        )
    for x in (a, b):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"{metric} takes pixels in [-1, 1], but got {x.dtype}. For 8 bits, pass x / 127.5 - 1.")
    if a.shape[-1] > 4 and {1, 3, 4} & set(a.shape[-4:-2]):
        raise ValueError(f"{metric} takes channels last, but {a.shape} looks channels-first. Use moveaxis(x, 1, -1).")
    if min(a.shape[-3:-1]) < smallest_side:
        raise ValueError(
            f"{metric} needs at least {smallest_side} pixels a side, but got height {a.shape[-3]} and width "
            f"{a.shape[-2]}. Use larger pictures."
        )


def map_frames(function: Callable[..., Array], weights: PyTree, *pixels: Pixels) -> Array:
    """Returns `function(weights, *frames)`, which gives a result for each frame, with the pixels' leading axes.

    On a mesh each device takes an equal share of whole frames, however they arrive, so `function` needs no halos.
    """
    place = Placement.find(None, None, pixels)
    with place.current():
        return _on_mesh(function, place, weights, pixels)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_mesh(function: Callable[..., Array], place: Placement, weights: PyTree, pixels: tuple[Array, ...]) -> Array:
    def run(weights: PyTree, pixels: tuple[Array, ...]) -> tuple[tuple[()], Array]:
        frames = [x.reshape(-1, *x.shape[-3:]) for x in pixels]
        if place.mesh is None:
            results = function(weights, *frames)
        else:
            count, shares = len(frames[0]), jax.P(place.mesh.axis_names)
            frames = [jnp.pad(x, ((0, -count % place.mesh.size), (0, 0), (0, 0), (0, 0))) for x in frames]
            on_each = jax.shard_map(function, in_specs=(jax.P(), *[shares] * len(frames)), out_specs=shares)
            results = on_each(weights, *frames)[:count]
        return (), results.reshape(pixels[0].shape[:-3] + results.shape[1:])

    return place.enter(run)(weights, pixels)[1]
