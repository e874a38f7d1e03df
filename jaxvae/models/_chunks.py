"""Runs a network over a clip in chunks, so that neither the program nor its working memory grows with the length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.models._hoist import hoist
from jaxvae.parallel.mesh import TIME, constrain, settings, using

Advance = Callable[[jax.Array, Any, bool, bool], tuple[jax.Array, Any]]
"""(chunk, state, first, last) to (result, state)."""

_CHECKPOINTS_PER_LEVEL = 8


class Schedule(NamedTuple):
    """A call's frames: a head that starts the clip, some `chunks` of equal `size`, and a tail. Any may be absent."""

    head: int
    chunks: int
    size: int
    tail: int | None
    closes: bool
    """The clip ends with this call: the final step is told so, and leaves no state."""

    @classmethod
    def of(cls, frames: int, head: int, size: int, *, closes: bool, flushes: bool) -> "Schedule":
        """`flushes` says that the network looks ahead, so that its last step is unlike the others."""
        count, rest = divmod(frames - head, size)
        if closes and flushes and not rest and (count or not head):
            return cls(head, max(count - 1, 0), size, size if count else 0, closes)
        return cls(head, count, size, rest or None, closes)

    @property
    def steps(self) -> int:
        return bool(self.head) + self.chunks + (self.tail is not None)


def run_chunks(advance: Advance, x: jax.Array, state: Any, schedule: Schedule) -> tuple[jax.Array, Any]:
    head, count, size, tail, closes = schedule
    if schedule.steps == 1:
        return advance(constrain(x), state, head > 0, closes)
    layout, remat = settings().layout, settings().remat

    def whole_in_time(y: jax.Array) -> jax.Array:
        with using(layout=layout.without(TIME)):
            return constrain(y)

    def step(first: bool, last: bool) -> Callable[[jax.Array, Any], tuple[jax.Array, Any]]:
        def one(chunk: jax.Array, state: Any) -> tuple[jax.Array, Any]:
            y, state = advance(constrain(whole_in_time(chunk)), state, first, last)
            return whole_in_time(y), jax.tree.map(constrain, state)

        return jax.checkpoint(one) if remat else one

    x, end = whole_in_time(x), head + count * size
    start, results = 0, []
    if head:
        y, state = step(True, False)(x[:, :head], state)
        start, results = y.shape[TIME], [y]
    if count:
        middle, (result, _) = hoist(step(False, False), x[:, :size], state)
        results += [result] * count
    if tail is not None:
        ending, (result, _) = hoist(step(False, closes), x[:, end:], state)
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
    if count:
        out, state = (
            _checkpointed_loop(count, body, (out, state)) if remat else lax.fori_loop(0, count, body, (out, state))
        )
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
