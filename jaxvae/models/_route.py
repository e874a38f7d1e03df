"""The steps of a call, driven from the host, so that the same few programs serve clips of every length.

A step takes milliseconds or more, so dispatching it costs nothing. Around each network's program, helpers of a few
operations cut the chunk out of the input and write its result into the output, in place::

    input --take--> chunk --network--> y --write--> output
                    state <--'
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvae.models._network import Finish, Network
from jaxvae.models._programs import Program, Site, helper
from jaxvae.models._steppers import Stepper, stepper_for
from jaxvae.models._weights import Values, Weights
from jaxvae.models.schedule import Leg, Schedule
from jaxvae.parallel.mesh import TIME

_INDEX = jax.ShapeDtypeStruct((), np.int32)


class Source(NamedTuple):
    """A call's input, without its values."""

    shape: tuple[int, ...]
    dtype: Any
    on_host: bool


class Use(NamedTuple):
    """A program's part in a call."""

    program: Program
    times: int
    held: int
    """The bytes that a device holds meanwhile, apart from the program's own and the call's arguments and results."""


class _Move(NamedTuple):
    leg: Leg
    take: Program | None
    stepper: Stepper
    write: Program | None
    move_on: Program | None


class Route:
    """The programs of one call. Making it traces those that are new."""

    def __init__(
        self,
        site: Site,
        network: Network,
        schedule: Schedule,
        finish: Finish,
        weights: Weights,
        source: Source,
        dtype: Any,
        state: Any = None,
    ) -> None:
        self._site, self._source, self._is_whole = site, source, schedule.steps == 1
        # A chunk may span several devices along time, so the clip that it is cut from is not split that way.
        self._clip_site = site if self._is_whole else site.split_by(site.place.layout.without(TIME))
        self._direction, legs = network.direction, schedule.legs
        keeps_state = state is not None and not legs[0].last  # The caller may use it again.
        self._copy = helper(site, _copy, None, site.shapes(state)) if keeps_state else None
        steppers = []
        for leg in legs:
            chunk = site.shapes(jax.ShapeDtypeStruct(self._chunk_shape(leg), dtype))
            steppers.append(stepper_for(site, network, weights, chunk, site.shapes(state), leg.first, leg.last))
            state = steppers[-1].step.results[1]
        outputs = [stepper.step.results[0] for stepper in steppers]
        writers, self.result = self._writers(legs, outputs, finish)
        self.state = state
        takers = [self._taker(leg, dtype) for leg in legs]
        # Where a step reads and writes is counted on the devices, so that a call sends them nothing but its arrays.
        self._origin = None if self._is_whole else helper(site, _origin, None)
        movers = [
            self._origin and helper(site, _move_on, (leg.frames, y.shape[TIME]), site.shapes((_INDEX, _INDEX)))
            for leg, y in zip(legs, outputs, strict=True)
        ]
        self._moves = [_Move(*move) for move in zip(legs, takers, steppers, writers, movers, strict=True)]

    def prepare(self, weights: Values) -> dict[Program | None, Any]:
        """Does the work on the weights, once for any number of runs."""
        return {program: weights.prepared(program, self._direction) for program in self._preparations()}

    def run(self, weights: Values, x: Any, state: Any, prepared: Any = None) -> tuple[Any, Any]:
        prepared = self.prepare(weights) if prepared is None else prepared
        x = x if self._source.on_host else self._clip_site.put(x)
        state = self._site.put(state)
        state = state if self._copy is None else self._copy(state)
        out, start, places = None, 0, self._origin() if self._origin else (None, None)
        for leg, take, (step, prepare), write, move_on in self._moves:
            for _ in range(leg.times):
                chunk = self._chunk(x, start, places[0], leg, take)
                y, state = step(weights.arrays, prepared.get(prepare), chunk, state)
                del chunk
                operands = (y,) if out is None else (out, y, places[1])
                out = write(*operands) if write else y
                start, places = start + leg.frames, move_on(places) if move_on else places
                del y, operands  # or they would be held through the next step
        return out if self._is_whole else self._site.put(out), state

    def runs_like(self, other: Any) -> bool:
        """Whether `other` calls the very same programs in the same way."""
        return isinstance(other, Route) and self._course == other._course

    @property
    def _course(self) -> tuple[Any, ...]:
        return self._site, self._source, self._copy, self._origin, self._moves

    @property
    def is_on_one_device(self) -> bool:
        return self._site.place.mesh is None

    def programs(self) -> Iterator[Program]:
        moves = ((take, *stepper, write, move_on) for _, take, stepper, write, move_on in self._moves)
        return filter(None, itertools.chain((self._copy, self._origin), *moves))

    def uses(self, *, with_state: bool) -> Iterator[Use]:
        """Every program. The state counts as held only `with_state`, since a stream's is an argument and a result."""
        site = self._site
        prepared = sum(site.replicated.shapes(program.results).bytes for program in self._preparations())
        yield from (
            Use(program, 1, prepared) for program in (*self._preparations(), self._copy, self._origin) if program
        )
        state = 0
        for leg, take, (step, _), write, move_on in self._moves:
            y, after = step.results
            state = max(state, site.shapes(after).bytes) if with_state else 0
            chunk = site.shapes(take.results).bytes if take else 0
            held = prepared + state + chunk + (site.shapes(y).bytes if write else 0)
            yield from (Use(program, leg.times, held) for program in (take, step, write, move_on) if program)

    def _preparations(self) -> list[Program]:
        return list(dict.fromkeys(move.stepper.prepare for move in self._moves if move.stepper.prepare))

    def _chunk_shape(self, leg: Leg) -> tuple[int, ...]:
        shape = self._source.shape
        return shape if self._is_whole else (shape[0], leg.frames, *shape[2:])

    def _taker(self, leg: Leg, dtype: Any) -> Program | None:
        """The host cuts its own arrays, so that they reach the devices a chunk at a time."""
        site, (shape, given, on_host) = self._site, self._source
        if on_host or self._is_whole:
            chunk = jax.ShapeDtypeStruct(self._chunk_shape(leg), given)
            return None if given == dtype else helper(site, _cast, dtype, site.shapes(chunk))
        clip = self._clip_site.shapes(jax.ShapeDtypeStruct(shape, given))
        return helper(site, _take, (leg.frames, dtype), clip, site.shapes(_INDEX))

    def _chunk(self, x: Any, start: int, start_on_device: Any, leg: Leg, take: Program | None) -> jax.Array:
        if self._source.on_host:
            if not self._is_whole:
                frames = np.arange(start, start + leg.frames)
                x = x.take(frames, TIME, mode="clip") if leg.filler else x[:, start : start + leg.frames]
            x = self._site.put(x.astype(self._source.dtype, copy=False))
        elif take and not self._is_whole:
            return take(x, start_on_device)
        return take(x) if take else x

    def _writers(self, legs: list[Leg], outputs: list[Any], finish: Finish) -> tuple[list[Program | None], Any]:
        """For each leg, the program that finishes its output and writes it; and the shapes of the call's result."""
        site, clip_site = self._site, self._clip_site
        if self._is_whole:
            if finish == Finish():
                return [None], outputs[0]
            program = helper(site, _begin, _Write(finish), site.shapes(outputs[0]))
            return [program], program.results
        dropped = [
            leg.filler and y.shape[TIME] * leg.filler // leg.frames for leg, y in zip(legs, outputs, strict=True)
        ]
        total = sum(leg.times * y.shape[TIME] for leg, y in zip(legs, outputs, strict=True)) - sum(dropped)
        begin = helper(clip_site, _begin, _Write(finish, total - outputs[0].shape[TIME]), site.shapes(outputs[0]))
        out, index = clip_site.shapes(begin.results), site.shapes(_INDEX)
        later = [
            helper(clip_site, _write, _Write(finish, -frames), out, site.shapes(y), index, donated=0)
            for y, frames in zip(outputs[1:], dropped[1:], strict=True)
        ]
        return [begin, *later], begin.results


@dataclasses.dataclass(frozen=True)
class _Write:
    finish: Finish
    frames: int = 0
    """How many to add at the end, as zeros; or to drop, if negative."""

    def __call__(self, y: jax.Array) -> Any:
        def resized(part: jax.Array) -> jax.Array:
            widths = [(0, self.frames * (axis == TIME), 0) for axis in range(part.ndim)]
            return lax.pad(part, np.zeros((), part.dtype), widths) if self.frames else part

        return jax.tree.map(resized, self.finish(y))


def _begin(write: _Write, y: jax.Array) -> Any:
    return write(y)


def _write(write: _Write, out: Any, y: jax.Array, position: jax.Array) -> Any:
    return jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, position, TIME), out, write(y))


def _take(chunk: tuple[int, Any], x: jax.Array, start: jax.Array) -> jax.Array:
    """Past the clip's end, its last frame repeats."""
    frames, dtype = chunk
    return jnp.take(x, start + jnp.arange(frames), TIME, mode="clip", indices_are_sorted=True).astype(dtype)


def _origin(_: None) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), _INDEX.dtype), jnp.zeros((), _INDEX.dtype)


def _move_on(frames: tuple[int, int], places: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """In the input, and in the output."""
    return places[0] + frames[0], places[1] + frames[1]


def _cast(dtype: Any, x: jax.Array) -> jax.Array:
    return x.astype(dtype)


def _copy(_: None, state: Any) -> Any:
    return jax.tree.map(jnp.copy, state)
