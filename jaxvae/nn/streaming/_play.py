"""Runs a model's own `__call__` on one chunk, giving each call of a layer its state."""

import fractions
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxvae.nn._layer import LISTENER, Layer, NotStreamable, State, Step, feed, is_plain_layer, is_whole, no_frames
from jaxvae.nn.streaming._flow import INPUT, Reading
from jaxvae.nn.streaming._listener import Listener, describe
from jaxvae.nn.streaming._script import Script, study
from jaxvae.nn.streaming._trace import fingerprint, trace
from jaxvae.parallel.mesh import TIME, name_of


def advance(fn: Callable[..., Any], x: jax.Array, state: State, step: Step, holder: Any = None) -> tuple[Any, State]:
    """`Layer.advance` for any function of a video: exact, or it raises `NotStreamable`. `holder` gives it a name."""
    if is_whole(step):
        return fn(x), None
    path = "" if LISTENER.value is None else LISTENER.value.path(holder)
    if is_plain_layer(fn):
        with _Inside(fn, path) as inside:
            if refusal := inside.refusal(fn):
                raise NotStreamable(refusal)
            return feed(fn, x, state, step)
    name = describe(path, name_of(fn))
    if not isinstance(x, jax.Array) or x.ndim <= TIME:
        raise NotStreamable(f"{name} cannot be streamed: its input must be one array, with the frames along axis 1.")
    ((text, states),) = (state or {study(fn, x, path).to_text(): None}).items()
    script = Script.from_text(text)
    with _Playing(fn, path, script, states, step) as playing:
        x = playing.emit(INPUT, "the input", x)
        leaves, treedef = jax.tree.flatten(fn(x))
        if len(playing.results) != len(script.calls) or len(leaves) != len(script.results):
            playing.diverge()
        y = jax.tree.unflatten(treedef, map(playing.read, leaves, script.results))
        if fingerprint(trace(fn, x, path, playing.results).program) != script.fingerprint:
            playing.diverge()
        return y, {text: tuple(playing.new_states)}


class _Playing(Listener):
    """Code that is written for clips may fail on none, so for a chunk of no frames it is handed a few blank ones."""

    def __init__(self, fn: Any, path: str, script: Script, states: Any, step: Step) -> None:
        super().__init__(fn, path)
        self.title, self.script, self.states, self.step = describe(path, name_of(fn)), script, states, step
        self.paces = {source: (group, frames) for source, group, frames in script.paces}
        self.frames: dict[int, int] = {}
        self.leaders: dict[int, tuple[str, int]] = {}
        self.results: list[jax.ShapeDtypeStruct] = []
        self.new_states: list[State] = []

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        index, calls = len(self.results), self.script.calls
        if index >= len(calls) or calls[index][0] != self.name(layer):
            self.diverge()
        name, reading = calls[index]
        if reading is None:
            with LISTENER(None):
                y, state = layer(x), None
        else:
            with _Inside(layer, self.path(layer)):
                y, state = feed(layer, self.read(x, reading), self.states and self.states[index], self.step)
            y = self.emit(index, name, y)
        self.results.append(jax.ShapeDtypeStruct(y.shape, y.dtype))
        self.new_states.append(state)
        return y

    def emit(self, source: int, name: str, y: jax.Array) -> jax.Array:
        """Hands a source's frames to the model's code, if they keep pace with those that they will meet there."""
        self.frames[source] = y.shape[TIME]
        group, unit = self.paces[source]
        other_name, other = self.leaders.setdefault(group, (name, source))
        if fractions.Fraction(y.shape[TIME], unit) != fractions.Fraction(self.frames[other], self.paces[other][1]):
            raise NotStreamable(
                f"{name} cannot be streamed here: it gives {y.shape[TIME]} frames of this chunk, which {self.title} "
                f"combines with {self.frames[other]} of {other_name}. Join the two with jaxvae.nn.Residual, which "
                "makes one wait for the other, or use layers that do not look ahead."
            )
        return y if y.shape[TIME] else jnp.zeros((len(y), unit, *y.shape[2:]), y.dtype)

    def read(self, x: jax.Array, reading: Reading) -> jax.Array:
        frames = self.frames[reading.source]
        if x.shape[TIME] != reading.rate * (frames or self.paces[reading.source][1]):
            self.diverge()
        return x if frames else no_frames(x)

    def diverge(self) -> NoReturn:
        raise NotStreamable(
            f"{self.title} cannot be streamed: its code does something else for this chunk than for a long clip. It "
            "must not depend on the number of frames, and a state must come from the same model."
        )


class _Inside(Listener):
    """Within a layer's `advance`, where calling another layer as a function would forget that one's state."""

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
