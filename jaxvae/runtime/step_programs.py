"""Compiles the steps of a network, which calls of all lengths share."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache

from jaxvae.compilation.hoist import Hoisted, hoist
from jaxvae.compilation.jax_internals import clear_traces
from jaxvae.compilation.kernel_export import lowering_soon
from jaxvae.compilation.persistent_cache import are_steps_exported
from jaxvae.compilation.program import Program, Signature, WeakCache, cache_entries
from jaxvae.kernels.conv import back_end_for, self_check
from jaxvae.kernels.fallback import has_faults
from jaxvae.nn import State
from jaxvae.parallel.mesh import using
from jaxvae.runtime.site import Site
from jaxvae.runtime.step import Shared, StepFunction
from jaxvae.runtime.weights import PREPARED_BYTES

KEPT_STEPS = 64
"""A picture size takes two in each direction. On a CPU each holds hundreds of memory maps, of Linux's 65,530."""


class StepPrograms:
    """The program of one step, and the one that prepares its weights if that is done apart.

    `step(weights, prepared, x, state)` takes `Shared` as a flat list, which is much quicker to pass than a model. A
    step with prepared weights also overwrites the state that it is given.
    """

    def __init__(
        self, site: Site, step: StepFunction, shared: Signature, x: Signature, state: Signature, first: bool, last: bool
    ) -> None:
        back_end = back_end_for(site.place.target, step.spec.dtype, step.implementation)
        weights = site.replicated.signature(jax.tree.leaves(shared.tree))
        # On a GPU even a call of one step gains from prepared weights, since each takes several launches.
        is_small_on_gpu = site.place.target.platform == "gpu" and weights.bytes <= PREPARED_BYTES // 2
        is_hoisted = not (first or last) or (first and last and is_small_on_gpu)
        entries: Any = [None, None]
        if are_steps_exported() and site.place.mesh is None and site.place.target.platform == jax.default_backend():
            key = _describe(site, step), back_end.name, weights, x, state, first, last
            entries = cache_entries(1 + is_hoisted, key)
        halves: list[Hoisted] = []

        def advance(arrays: list[jax.Array], x: jax.Array, state: State) -> tuple[jax.Array, State]:
            with using(is_host_driven=True):
                return step(Shared(*jax.tree.unflatten(shared.structure, arrays)), x, state, first, last)

        def prepare(arrays: list[jax.Array]) -> list[jax.Array]:
            examples = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), (x.tree, state.tree))
            with using(layout=site.place.layout):
                halves.append(hoist(advance, arrays, *examples))
            return halves[0].prepare(arrays)

        def run(arrays: list[jax.Array], prepared: list[jax.Array], *inputs: Any) -> tuple[jax.Array, State]:
            return halves[0].step(arrays, prepared, *inputs) if is_hoisted else advance(arrays, *inputs)

        self.prepare: Program | None = None
        with lowering_soon(() if entries[0] and entries[0].found else back_end.modules):
            if is_hoisted:
                self.prepare = site.replicated.program("prepare_weights", prepare, [weights], entry=entries[0])
            arguments = weights, site.replicated.signature(self.prepare and self.prepare.results), x, state
            name, donated = ("steady_step", 3) if is_hoisted else ("lone_step", None)
            options = {"donated": donated, "gpu_options": back_end.xla_options(site.place.target), "entry": entries[-1]}
            self.step = site.program(name, run, arguments, **options)
        if has_faults():  # A later process would run the fallback with no word of why.
            for program in filter(None, (self.prepare, self.step)):
                program.skip_cache()


_in_use: WeakCache[StepPrograms] = WeakCache("jaxvae's steps in use")
_made = itertools.count(1)


def step_programs(
    site: Site, step: StepFunction, shared: Signature, x: Signature, state: Signature, first: bool, last: bool
) -> StepPrograms:
    """Returns the programs of a step, which are traced only if no executable has them and they were not used lately."""
    key = site, step, shared, x, state, first, last
    if (programs := _in_use.get(key)) is None:
        if next(_made) % KEPT_STEPS == 0:
            clear_traces()
        programs = _in_use.setdefault(key, self_check.beside_trials(lambda: StepPrograms(*key)))
    keep(programs)
    return programs


@functools.lru_cache(KEPT_STEPS)
def keep(programs: StepPrograms) -> None:
    """Keeps a step alive for as long as it is among the most recently used."""


register_backend_cache(keep, "jaxvae's steps")  # So that `jax.clear_caches` drops them too.


def _describe(site: Site, step: StepFunction) -> object:
    """Returns what a command's step depends on, in a form whose `repr` is the same in every process."""
    spec, fields = step.spec, {name: value for name, value in vars(step).items() if name != "spec"}
    return (
        spec.family,
        spec.config,
        spec.dtype,
        spec.encodes_in_float32,
        fields,
        site.place,
        site.device,
        jax.config.values,
    )
