"""The compiled steps of a network. Only the most recently used are kept."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache

from jaxvae.kernels.conv import back_end_for
from jaxvae.kernels.store import about_to_lower
from jaxvae.models import traces
from jaxvae.models._hoist import Hoisted, hoist
from jaxvae.models._jax_caches import forget_traces
from jaxvae.models._network import Fixed, Network
from jaxvae.models._programs import Program, Shapes, Site
from jaxvae.models._weights import KEPT_BYTES, Weights
from jaxvae.models.traces import Slot
from jaxvae.parallel.mesh import using

KEPT_STEPS = 64
"""A picture size takes two in each direction. On a CPU each holds hundreds of memory maps, of Linux's 65,530."""


class Stepper(NamedTuple):
    step: Program
    prepare: Program | None = None
    """The work on the weights, if it is done apart. Such a step also overwrites the state that it is given."""


@functools.lru_cache(KEPT_STEPS)
def stepper_for(
    site: Site, network: Network, weights: Weights, x: Shapes, state: Shapes, first: bool, last: bool
) -> Stepper:
    if stepper_for.cache_info().misses % KEPT_STEPS == 0:
        forget_traces()
    back_end = back_end_for(site.place.target, x.tree.dtype, network.implementation)
    is_hoisted = not (first or last) or (first and last and _is_quick(site, weights))
    slots = [Slot()] * (1 + is_hoisted)
    if site.place.mesh is None and site.place.target.platform == jax.default_backend():  # What an export is for.
        slots = traces.slots(len(slots), back_end.name, site, network, weights, x, state, first, last)

    def advance(arrays: list[jax.Array], x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return network.step(Fixed(*jax.tree.unflatten(weights.structure, arrays)), x, state, first=first, last=last)

    def lone_step(arrays: list[jax.Array], _: None, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return advance(arrays, x, state)

    halves: list[Hoisted] = []

    def prepare_weights(arrays: list[jax.Array]) -> list[jax.Array]:
        examples = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), (x.tree, state.tree))
        with using(layout=site.place.layout):
            halves.append(hoist(advance, arrays, *examples))
        return halves[0].prepare(arrays)

    def steady_step(*arrays: Any) -> tuple[jax.Array, Any]:
        return halves[0].step(*arrays)

    step: Callable[..., Program] = functools.partial(Program, site, gpu_options=back_end.xla_options, **network.choices)
    with about_to_lower(() if slots[0].found else back_end.modules):
        if not is_hoisted:
            return Stepper(step(lone_step, weights.shapes, site.shapes(None), x, state, slot=slots[0]))
        prepare = Program(site.replicated, prepare_weights, weights.shapes, slot=slots[0], **network.choices)
        prepared = site.replicated.shapes(prepare.results)
        return Stepper(step(steady_step, weights.shapes, prepared, x, state, donated=3, slot=slots[1]), prepare)


def _is_quick(site: Site, weights: Weights) -> bool:
    """Whether a call of one step gains from finding its weights prepared: on a GPU, each takes several launches."""
    return site.place.target.platform == "gpu" and weights.shapes.bytes <= KEPT_BYTES // 2


register_backend_cache(stepper_for, "jaxvae's steps")
