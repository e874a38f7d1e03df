"""The steps of a call as one loop, for use under a caller's `jit`, `grad` or `vmap`.

Neither the program nor its working memory grows with the clip's length.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.models._hoist import hoist
from jaxvae.models._network import Fixed, Network
from jaxvae.models.schedule import Schedule
from jaxvae.parallel.mesh import TIME, constrain, settings, using

_CHECKPOINTS_PER_LEVEL = 8


def run_chunks(network: Network, schedule: Schedule, fixed: Fixed, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
    head, count, size, tail, closes, _ = schedule
    if schedule.steps == 1:
        return network.step(fixed, x, state, first=head > 0, last=closes)
    layout = settings().layout

    def whole_in_time(y: jax.Array) -> jax.Array:
        with using(layout=layout.without(TIME)):
            return constrain(y)

    def step(first: bool, last: bool) -> Callable[[Fixed, jax.Array, Any], tuple[jax.Array, Any]]:
        def one(fixed: Fixed, chunk: jax.Array, state: Any) -> tuple[jax.Array, Any]:
            y, state = network.step(fixed, whole_in_time(chunk), state, first=first, last=last)
            return whole_in_time(y), state

        return jax.checkpoint(one) if network.remat else one

    def prepared(last: bool, chunk: jax.Array) -> tuple[Callable[..., Any], jax.ShapeDtypeStruct]:
        hoisted = hoist(step(False, last), fixed, chunk, state)
        return functools.partial(hoisted.step, fixed, hoisted.prepare(fixed)), hoisted.results[0]

    x, end = whole_in_time(x), head + count * size
    start, results = 0, []
    if head:
        y, state = step(True, False)(fixed, x[:, :head], state)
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

    def write(out: jax.Array, y: jax.Array, position: Any) -> jax.Array:
        return whole_in_time(lax.dynamic_update_slice_in_dim(out, y, position, TIME))

    def body(i: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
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


def _checkpointed_loop(count: int, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """A loop whose backward pass keeps a few states for each level of a tree of loops, not one for every step."""
    levels = max(math.ceil(math.log(count, _CHECKPOINTS_PER_LEVEL) - 1e-9), 1)
    width = math.ceil(count ** (1 / levels) - 1e-9)

    def run(level: int, first: jax.Array, carry: Any) -> Any:
        if level == 0:
            return body(first, carry)

        def child(i: jax.Array, carry: Any) -> Any:
            begin = first + i * width ** (level - 1)
            if width**levels == count:
                return run(level - 1, begin, carry)
            return lax.cond(begin < count, lambda carry: run(level - 1, begin, carry), lambda carry: carry, carry)

        return lax.fori_loop(0, width, child if levels == 1 else jax.checkpoint(child), carry)

    return run(levels, jnp.int32(0), carry)
