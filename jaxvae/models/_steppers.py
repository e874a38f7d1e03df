"""The compiled steps of a network. Only the most recently used are kept."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache

from jaxvae.models._hoist import Hoisted, hoist
from jaxvae.models._jax_caches import forget_traces
from jaxvae.models._network import Fixed, Network
from jaxvae.models._programs import Program, Shapes, Site
from jaxvae.parallel.mesh import using

KEPT_STEPS = 64
"""A picture size takes two in each direction. On a CPU each holds hundreds of memory maps, of Linux's 65,530."""


class Weights(NamedTuple):
    """`Fixed` as a list, which is much quicker to pass to a program than a model is."""

    structure: Any
    shapes: Shapes

    @classmethod
    def of(cls, site: Site, model: Any, leaves: list[Any], condition: Any) -> tuple["Weights", list[Any]]:
        """From a flattened model's structure and leaves. Also gives the list."""
        more, structure = jax.tree.flatten(condition)
        arrays = [*leaves, *more]
        return cls(jax.tree_util.treedef_tuple([model, structure]), site.shapes(arrays)), arrays


class Stepper(NamedTuple):
    step: Program
    prepare: Program | None = None
    """For a steady step, the work on the weights. Such a step also overwrites the state that it is given."""


@functools.lru_cache(KEPT_STEPS)
def stepper_for(
    site: Site, network: Network, weights: Weights, x: Shapes, state: Shapes, first: bool, last: bool
) -> Stepper:
    if stepper_for.cache_info().misses % KEPT_STEPS == 0:
        forget_traces()

    def advance(arrays: list[jax.Array], x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return network.step(Fixed(*jax.tree.unflatten(weights.structure, arrays)), x, state, first=first, last=last)

    def lone_step(arrays: list[jax.Array], _: None, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return advance(arrays, x, state)

    if first or last:
        return Stepper(Program(site, lone_step, weights.shapes, site.shapes(None), x, state, **network.choices))

    halves: list[Hoisted] = []

    def prepare_weights(arrays: list[jax.Array]) -> list[jax.Array]:
        examples = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), (x.tree, state.tree))
        with using(layout=site.place.layout):
            halves.append(hoist(advance, arrays, *examples))
        return halves[0].prepare(arrays)

    def steady_step(*arrays: Any) -> tuple[jax.Array, Any]:
        return halves[0].step(*arrays)

    prepare = Program(site.replicated, prepare_weights, weights.shapes, **network.choices)
    prepared = site.replicated.shapes(prepare.results)
    return Stepper(
        Program(site, steady_step, weights.shapes, prepared, x, state, donated=3, **network.choices), prepare
    )


register_backend_cache(stepper_for, "jaxvae's steps")
