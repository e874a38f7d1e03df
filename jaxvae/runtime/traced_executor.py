"""Runs a call as one program with loops, for use under a caller's `jit`, `grad` or `vmap`.

Neither the program nor its working memory grows with the clip's length.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.compilation.hoist import hoist
from jaxvae.nn import State
from jaxvae.nn.streaming import Frames
from jaxvae.parallel.mesh import TIME, Placement, constrain, settings, using
from jaxvae.runtime.step import Epilogue, Output, Shared
from jaxvae.runtime.tiles import TileGroup
from jaxvae.runtime.tiling import Steps, Tiling, add_tiles, cut_tiles, finish_sum, sample_layout, start_sum

T = TypeVar("T")
Advance = Callable[..., tuple[jax.Array, State]]

_CHECKPOINTS_PER_LEVEL = 8


def run_traced(
    place: Placement, work: Steps | Tiling, epilogue: Epilogue, shared: Shared, x: Frames, state: State
) -> tuple[Output, State]:
    """Returns the result, and the layers' next state."""
    layout = sample_layout(place, len(x))
    if isinstance(work, Steps):
        layout = place.layout.without(TIME) if work.schedule.steps > 1 else place.layout
    return place.call(_program, place, work, epilogue, place.replicate(shared), place.put(x, layout), place.put(state))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _program(
    place: Placement, work: Steps | Tiling, epilogue: Epilogue, shared: Shared, x: jax.Array, state: State
) -> tuple[Output, State]:
    def run(shared: Shared, x: jax.Array, state: State) -> tuple[tuple[Output, State], None]:
        if isinstance(work, Tiling):
            with using(layout=sample_layout(place, len(x))):
                return finish_sum(work, epilogue, _sum_tiles(work, shared, x, state)), None
        y, state = _run_steps(work, shared, x, state)
        return (epilogue(y), None if work.schedule.closes else state), None

    return place.enter(run)(shared, x, state)[0]


def _sum_tiles(tiling: Tiling, shared: Shared, x: jax.Array, carried: jax.Array | None) -> jax.Array:
    """Runs one loop for each shape of tile. The input and the sum keep the current layout."""

    def one_round(group: TileGroup, steps: Steps, tiles: jax.Array) -> jax.Array:
        with using(layout=tiling.layout):
            return constrain(_run_steps(steps, shared, cut_tiles(group.size, tiling.dtype, x, tiles), None)[0])

    def add_round(
        run: Callable[[jax.Array], jax.Array], group: TileGroup, total: jax.Array, tiles: jax.Array
    ) -> tuple[jax.Array, None]:
        return constrain(add_tiles(total, run(tiles), tiles, jnp.asarray(group.ramps), jnp.asarray(group.maps))), None

    x, total = constrain(x), None
    for group, steps in zip(tiling.grid.groups(), tiling.steps, strict=True):
        rounds, run = group.rounds(steps.step.copies), jax.jit(functools.partial(one_round, group, steps))
        if total is None:
            total = start_sum(tiling.sum_like(len(x), run.eval_shape(rounds[0])), tiling.grid.fade_out, carried)
        add = functools.partial(add_round, jax.checkpoint(run) if steps.step.remat else run, group)
        total, _ = lax.scan(add, constrain(total), rounds)
    return jnp.asarray(carried if total is None else total)


def _run_steps(work: Steps, shared: Shared, x: jax.Array, state: State) -> tuple[jax.Array, State]:
    network, schedule = work
    head, count, size, tail, closes, _ = schedule
    if schedule.steps == 1:
        return network(shared, x, state, head > 0, closes)
    layout = settings().layout

    def whole_in_time(y: jax.Array) -> jax.Array:
        with using(layout=layout.without(TIME)):
            return constrain(y)

    def step(first: bool, last: bool) -> Advance:
        def one(shared: Shared, chunk: jax.Array, state: State) -> tuple[jax.Array, State]:
            y, state = network(shared, whole_in_time(chunk), state, first, last)
            return whole_in_time(y), state

        return jax.checkpoint(one) if network.remat else one

    def prepared(last: bool, chunk: jax.Array) -> tuple[Advance, jax.ShapeDtypeStruct]:
        hoisted = hoist(step(False, last), shared, chunk, state)
        return functools.partial(hoisted.step, shared, hoisted.prepare(shared)), hoisted.results[0]

    x, end = whole_in_time(x), head + count * size
    start, results = 0, []
    if head:
        y, state = step(True, False)(shared, x[:, :head], state)
        start, results = y.shape[TIME], [jax.ShapeDtypeStruct(y.shape, y.dtype)]
    if count:
        middle, result = prepared(False, x[:, :size])
        results += [result] * count
    if tail is not None:
        ending, result = prepared(closes, x[:, end:])
        results += [result]

    # Results go into one array in place: stacking and concatenating them would copy the whole video.
    batch, _, *picture = results[0].shape
    out = whole_in_time(jnp.zeros((batch, sum(r.shape[TIME] for r in results), *picture), results[0].dtype))

    def write(out: jax.Array, y: jax.Array, position: jax.Array | int) -> jax.Array:
        return whole_in_time(lax.dynamic_update_slice_in_dim(out, y, position, TIME))

    def body(i: jax.Array, carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        y, state = middle(lax.dynamic_slice_in_dim(x, head + i * size, size, TIME), carry[1])
        return write(carry[0], y, start + i * y.shape[TIME]), state

    if head:
        out = write(out, y, 0)
    if count == 1:  # A loop takes seconds to differentiate.
        out, state = body(jnp.int32(0), (out, state))
    elif count:
        loop = _checkpointed_loop if network.remat else functools.partial(lax.fori_loop, 0)
        out, state = loop(count, body, (out, state))
    if tail is not None:
        y, state = ending(x[:, end:], state)
        out = write(out, y, out.shape[TIME] - y.shape[TIME])
    return out, state


def _checkpointed_loop(count: int, body: Callable[[jax.Array, T], T], carry: T) -> T:
    """Runs a loop whose backward pass keeps a few states for each level of a tree of loops, not one for every step."""
    levels = max(math.ceil(math.log(count, _CHECKPOINTS_PER_LEVEL) - 1e-9), 1)
    width = math.ceil(count ** (1 / levels) - 1e-9)

    def run(level: int, first: jax.Array, carry: T) -> T:
        if level == 0:
            return body(first, carry)

        def child(i: jax.Array, carry: T) -> T:
            begin = first + i * width ** (level - 1)
            if width**levels == count:
                return run(level - 1, begin, carry)
            return lax.cond(begin < count, lambda carry: run(level - 1, begin, carry), lambda carry: carry, carry)

        return lax.fori_loop(0, width, child if levels == 1 else jax.checkpoint(child), carry)

    return run(levels, jnp.int32(0), carry)
