"""Runs a model's own `__call__` on one chunk, by a plan of its calls of layers that is made at the clip's start."""

import fractions
import json
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvae.nn._layer import INTERCEPTOR, Layer, NotStreamable, State, Step, feed, is_plain_layer, is_whole, no_frames
from jaxvae.nn.streaming._flow import INPUT, FrameFlow, FrameSource
from jaxvae.nn.streaming._trace import Interceptor, Trace, describe, fingerprint, trace
from jaxvae.parallel.mesh import TIME, name_of

_LENGTHS = (480, 961, 1440, 1921)
"""Two long clips for a model that takes multiples of some number of frames, and two for one that takes a frame more.

They lie far apart, so that they still differ in length after a layer that downsamples time.
"""


class CallPlan(NamedTuple):
    """The layers that a model calls and how frames pass between them, which holds for any number of frames."""

    calls: tuple[tuple[str, FrameSource | None], ...]
    results: tuple[FrameSource, ...]
    rates: tuple[tuple[int, int, int], ...]
    """(source, group, frames). A group's sources are combined, so each must give the same multiple of its frames."""
    fingerprint: int

    def to_text(self) -> str:
        """Encodes the plan as a dictionary's key, which leaves a state that `jax.export` and Orbax can serialise."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "CallPlan":
        calls, results, rates, fingerprint = json.loads(text)
        calls = tuple((name, origin and FrameSource(*origin)) for name, origin in calls)
        return cls(calls, tuple(FrameSource(*origin) for origin in results), rates, fingerprint)


def _plan_calls(fn: Callable[..., PyTree], x: jax.Array, path: str) -> CallPlan:
    name, (first, *others) = describe(path, name_of(fn)), long_traces(fn, x, path)
    if not others:
        raise NotStreamable(f"{name} cannot be streamed: of clips of {_LENGTHS} frames, it takes only one.")
    flow, *_ = [FrameFlow(name, first.program, other.program) for other in others]
    groups = {source: frozenset([source]) for source in flow.counts}
    for a, b in flow.joins:
        groups |= dict.fromkeys(merged := groups[a] | groups[b], merged)
    rates = tuple(
        (source, min(group), flow.counts[source] // math.gcd(*(flow.counts[member] for member in group)))
        for source, group in groups.items()
    )
    return CallPlan(tuple(flow.calls), tuple(flow.results), rates, fingerprint(first.program))


def long_traces(fn: Callable[..., PyTree], x: jax.Array, path: str) -> list[Trace]:
    traces, errors = [], []
    for length in _LENGTHS:
        try:
            traces.append(trace(fn, jax.ShapeDtypeStruct((len(x), length, *x.shape[2:]), x.dtype), path))
        except NotStreamable:
            raise
        except Exception as error:  # A model may refuse a length in any way.
            errors.append(error)
    if not traces:
        raise NotStreamable(
            f"{describe(path, name_of(fn))} cannot be streamed: it fails on a long clip of such frames, with "
            f"{type(errors[0]).__name__}: {errors[0]}"
        ) from errors[0]
    return traces


def check_streamable(layer: Layer) -> None:
    """Raises `NotStreamable` if `layer`, or a layer in it, knows that it gives another result in chunks."""
    if refusal := Interceptor(layer, "").refusal(layer):
        raise NotStreamable(refusal)


def advance(
    fn: Callable[..., PyTree], x: jax.Array, state: State, step: Step, holder: object = None
) -> tuple[PyTree, State]:
    """Does `Layer.advance` for any function of a video, exactly, or raises `NotStreamable`. `holder` names it."""
    if is_whole(step):
        return fn(x), None
    path = "" if INTERCEPTOR.value is None else INTERCEPTOR.value.path(holder)
    if is_plain_layer(fn):
        with _NestedInterceptor(fn, path) as inside:
            if refusal := inside.refusal(fn):
                raise NotStreamable(refusal)
            return feed(fn, x, state, step)
    name = describe(path, name_of(fn))
    if not isinstance(x, jax.Array) or x.ndim <= TIME:
        raise NotStreamable(f"{name} cannot be streamed: its input must be one array, with the frames along axis 1.")
    ((text, states),) = (state or {_plan_calls(fn, x, path).to_text(): None}).items()
    plan = CallPlan.from_text(text)
    with _ChunkInterceptor(fn, path, plan, states, step) as interceptor:
        x = interceptor.emit(INPUT, "the input", x)
        leaves, treedef = jax.tree.flatten(fn(x))
        if len(interceptor.results) != len(plan.calls) or len(leaves) != len(plan.results):
            interceptor.refuse_divergence()
        y = jax.tree.unflatten(treedef, map(interceptor.read, leaves, plan.results))
        if fingerprint(trace(fn, x, path, interceptor.results).program) != plan.fingerprint:
            interceptor.refuse_divergence()
        return y, {text: tuple(interceptor.new_states)}


class _ChunkInterceptor(Interceptor):
    """Gives each call of a layer its state. Plain code may fail on no frames, so it gets blank ones instead."""

    def __init__(self, fn: object, path: str, plan: CallPlan, states: State, step: Step) -> None:
        super().__init__(fn, path)
        self.title, self.plan, self.states, self.step = describe(path, name_of(fn)), plan, states, step
        self.rates = {source: (group, frames) for source, group, frames in plan.rates}
        self.frames: dict[int, int] = {}
        self.first_of_group: dict[int, tuple[str, int]] = {}
        self.results: list[jax.ShapeDtypeStruct] = []
        self.new_states: list[State] = []

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        index, calls = len(self.results), self.plan.calls
        if index >= len(calls) or calls[index][0] != self.name(layer):
            self.refuse_divergence()
        name, origin = calls[index]
        if origin is None:
            with INTERCEPTOR(None):
                y, state = layer(x), None
        else:
            with _NestedInterceptor(layer, self.path(layer)):
                y, state = feed(layer, self.read(x, origin), self.states and self.states[index], self.step)
            y = self.emit(index, name, y)
        self.results.append(jax.ShapeDtypeStruct(y.shape, y.dtype))
        self.new_states.append(state)
        return y

    def emit(self, source: int, name: str, y: jax.Array) -> jax.Array:
        """Hands a source's frames to the model's code, if they keep pace with those that they will meet there."""
        self.frames[source] = y.shape[TIME]
        group, unit = self.rates[source]
        other_name, other = self.first_of_group.setdefault(group, (name, source))
        if fractions.Fraction(y.shape[TIME], unit) != fractions.Fraction(self.frames[other], self.rates[other][1]):
            raise NotStreamable(
                f"{name} cannot be streamed here: it gives {y.shape[TIME]} frames of this chunk, which {self.title} "
                f"combines with {self.frames[other]} of {other_name}. Join the two with jaxvae.nn.Residual, which "
                "makes one wait for the other, or use layers that do not look ahead."
            )
        return y if y.shape[TIME] else jnp.zeros((len(y), unit, *y.shape[2:]), y.dtype)

    def read(self, x: jax.Array, origin: FrameSource) -> jax.Array:
        frames = self.frames[origin.source]
        if x.shape[TIME] != origin.rate * (frames or self.rates[origin.source][1]):
            self.refuse_divergence()
        return x if frames else no_frames(x)

    def refuse_divergence(self) -> NoReturn:
        raise NotStreamable(
            f"{self.title} cannot be streamed: its code does something else for this chunk than for a long clip. It "
            "must not depend on the number of frames, and a state must come from the same model."
        )


class _NestedInterceptor(Interceptor):
    """Refuses a call of a layer from inside another's `advance`, if that call would lose a state."""

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        if refusal := self.refusal(layer):
            raise NotStreamable(refusal)
        y, state = feed(layer, x, None, Step(last=False))
        if jax.tree.leaves(state) or layer._lag:
            raise NotStreamable(
                f"{self.name(layer)} cannot be streamed: the Layer that holds it calls it as a function, which loses "
                "its state. Call its advance(x, state, step), or make the holder an nnx.Module with a __call__."
            )
        return y
