"""Drives the steps or tiles of a call from the host, so that the same few programs serve clips of every length.

A step takes milliseconds or more, so dispatching it costs nothing. Around each network's program, helpers of a few
operations cut the chunk out of the input and write its result into the output, in place::

    input --take--> chunk --network--> y --write--> output
                    state <--'
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxvae.compilation.program import Program, Signature
from jaxvae.nn import State
from jaxvae.nn.streaming import Frames
from jaxvae.parallel.mesh import TIME
from jaxvae.runtime.schedule import StepGroup
from jaxvae.runtime.site import Site
from jaxvae.runtime.step import Epilogue, Output
from jaxvae.runtime.step_programs import StepPrograms, keep, step_programs
from jaxvae.runtime.tiles import TileGroup
from jaxvae.runtime.tiling import Steps, Tiling, add_tiles, cut_tiles, finish_sum, sample_layout, start_sum
from jaxvae.runtime.weights import FlatModel

_INDEX = jax.ShapeDtypeStruct((), np.int32)

Prepared = dict[Program | None, list[jax.Array]]


class InputType(NamedTuple):
    """A call's input, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    on_host: bool


class ProgramUse(NamedTuple):
    """A program's part in a call."""

    program: Program
    times: int
    held: int
    """The bytes that a device holds meanwhile, apart from the program's own and the call's arguments and results."""


class _Stage(NamedTuple):
    """The programs for some equal steps in a row."""

    group: StepGroup
    take: Program | None
    network: StepPrograms
    write: Program | None
    next_offsets: Program | None


class StepLoop:
    """The programs of an untiled call. Making it traces those that are new."""

    def __init__(
        self, site: Site, work: Steps, epilogue: Epilogue, shared: Signature, x: InputType, state: State = None
    ) -> None:
        self._site, self._x, self._is_one_step = site, x, work.schedule.steps == 1
        # A chunk may span several devices along time, so the clip that it is cut from is not split that way.
        self._clip_site = site if self._is_one_step else site.split_by(site.place.layout.without(TIME))
        self._direction, groups, dtype = work.step.direction, work.schedule.groups, work.step.spec.dtype
        keeps_state = state is not None and not groups[0].last  # The caller may use it again.
        self._copy = site.helper(_copy, (), site.signature(state)) if keeps_state else None
        networks = []
        for group in groups:
            inputs = map(site.signature, (jax.ShapeDtypeStruct(self._chunk_shape(group), dtype), state))
            networks.append(step_programs(site, work.step, shared, next(inputs), next(inputs), group.first, group.last))
            state = networks[-1].step.results[1]
        outputs = [network.step.results[0] for network in networks]
        writers, self.result = self._writers(groups, outputs, epilogue)
        self.state = state
        # Where a step reads and writes is counted on the devices, so that a call sends them nothing but its arrays.
        self._origin = None if self._is_one_step else site.helper(_origin, ())
        offsets = site.signature((_INDEX, _INDEX))
        self._stages = [
            _Stage(
                group,
                self._taker(group, dtype),
                network,
                write,
                self._origin and site.helper(_next_offsets, (group.frames, y.shape[TIME]), offsets),
            )
            for group, network, write, y in zip(groups, networks, writers, outputs, strict=True)
        ]
        self._preparations = list(dict.fromkeys(network.prepare for network in networks if network.prepare))

    def prepare(self, weights: FlatModel) -> Prepared:
        """Does the work on the weights, once for any number of runs."""
        return {program: weights.prepared(program, self._direction) for program in self._preparations}

    def run(
        self, weights: FlatModel, x: Frames, state: State, prepared: Prepared | None = None
    ) -> tuple[Output, State]:
        prepared = self.prepare(weights) if prepared is None else prepared
        x = x if self._x.on_host else self._clip_site.put(x)
        state = None if state is None else self._site.put(state)
        state = state if self._copy is None else self._copy(state)
        out: PyTree = None
        start, offsets = 0, self._origin() if self._origin else (None, None)
        for group, take, network, write, next_offsets in self._stages:
            for _ in range(group.times):
                chunk = self._chunk(x, start, offsets[0], group, take)
                y, state = network.step(weights.leaves, prepared.get(network.prepare), chunk, state)
                del chunk
                operands = (y,) if out is None else (out, y, offsets[1])
                out = write(*operands) if write else y
                start, offsets = start + group.frames, next_offsets(offsets) if next_offsets else offsets
                del y, operands  # Or they would be held through the next step.
            keep(network)
        return out if self._is_one_step else self._site.put(out), state

    def uses(self, *, with_state: bool) -> Iterator[ProgramUse]:
        """Yields every program. A stream's state is an argument and a result, and so is held only `with_state`."""
        site = self._site
        prepared = sum(site.replicated.signature(program.results).bytes for program in self._preparations)
        once = *self._preparations, self._copy, self._origin
        yield from (ProgramUse(program, 1, prepared) for program in once if program)
        state = 0
        for group, take, network, write, next_offsets in self._stages:
            y, after = network.step.results
            state = max(state, site.signature(after).bytes) if with_state else 0
            chunk = site.signature(take.results).bytes if take else 0
            held = prepared + state + chunk + (site.signature(y).bytes if write else 0)
            each_step = take, network.step, write, next_offsets
            yield from (ProgramUse(program, group.times, held) for program in each_step if program)

    def _chunk_shape(self, group: StepGroup) -> tuple[int, ...]:
        shape = self._x.shape
        return shape if self._is_one_step else (shape[0], group.frames, *shape[2:])

    def _taker(self, group: StepGroup, dtype: np.dtype) -> Program | None:
        """Returns the program that cuts and casts a chunk. The host cuts its own arrays, to send a chunk at a time."""
        site, (shape, given, on_host) = self._site, self._x
        if on_host or self._is_one_step:
            chunk = site.signature(jax.ShapeDtypeStruct(self._chunk_shape(group), given))
            return None if given == dtype else site.helper(_cast, (dtype,), chunk)
        clip = self._clip_site.signature(jax.ShapeDtypeStruct(shape, given))
        return site.helper(_take, (group.frames, dtype), clip, site.signature(_INDEX))

    def _chunk(self, x: Frames, start: int, offset: jax.Array | None, group: StepGroup, take: Program | None) -> Frames:
        if self._x.on_host:
            if not self._is_one_step:
                frames = np.arange(start, start + group.frames)
                x = x.take(frames, TIME, mode="clip") if group.padding else x[:, start : start + group.frames]
            x = self._site.put(x.astype(self._x.dtype, copy=False))
        elif take and not self._is_one_step:
            return take(x, offset)
        return take(x) if take else x

    def _writers(
        self, groups: list[StepGroup], outputs: list[jax.ShapeDtypeStruct], epilogue: Epilogue
    ) -> tuple[list[Program | None], PyTree]:
        """Returns each group's program for finishing its output and writing it, and the shapes of the call's result."""
        site, clip_site = self._site, self._clip_site
        if self._is_one_step and epilogue == Epilogue():
            return [None], outputs[0]
        pairs = list(zip(groups, outputs, strict=True))
        dropped = [group.padding and y.shape[TIME] * group.padding // group.frames for group, y in pairs]
        total = sum(group.times * y.shape[TIME] for group, y in pairs) - sum(dropped)
        begin = clip_site.helper(_finish, (epilogue, total - outputs[0].shape[TIME]), site.signature(outputs[0]))
        out, index = clip_site.signature(begin.results), site.signature(_INDEX)
        later = [
            clip_site.helper(_write, (epilogue, -frames), out, site.signature(y), index, donated=0)
            for y, frames in zip(outputs[1:], dropped[1:], strict=True)
        ]
        return [begin, *later], begin.results


class _TileStage(NamedTuple):
    """The programs for the tiles of one shape."""

    group: TileGroup
    rounds: np.ndarray
    cut: Program
    loop: StepLoop
    add: Program


class TileLoop:
    """The programs of a tiled call. It is used as a `StepLoop` is."""

    def __init__(
        self, site: Site, work: Tiling, epilogue: Epilogue, shared: Signature, x: InputType, state: State = None
    ) -> None:
        self._whole = site.split_by(sample_layout(site.place, x.shape[0]))
        self._by_tile, self._dtype = site.split_by(work.layout), x.dtype
        whole, by_tile, batch = self._whole, self._by_tile, x.shape[0]
        clip = whole.signature(jax.ShapeDtypeStruct(x.shape, x.dtype))
        total = None if state is None else work.sum_like(batch, state)
        self._stages = []
        for group, steps in zip(work.grid.groups(), work.steps, strict=True):
            rounds = group.rounds(steps.step.copies)
            tables = [whole.signature(table) for table in (rounds[0], group.ramps, group.maps)]
            cut = by_tile.helper(cut_tiles, (group.size, work.dtype), clip, tables[0])
            loop = StepLoop(by_tile, steps, Epilogue(), shared, InputType(cut.results.shape, work.dtype, False))
            total = work.sum_like(batch, loop.result)
            add = whole.helper(
                add_tiles, (), whole.signature(total), by_tile.signature(loop.result), *tables, donated=0
            )
            self._stages.append(_TileStage(group, rounds, cut, loop, add))
        self._start = whole.helper(start_sum, (total, work.grid.fade_out), whole.signature(state))
        self._finish = site.helper(finish_sum, (work, epilogue), whole.signature(total))
        self.result, self.state = self._finish.results

    def run(self, weights: FlatModel, x: Frames, state: State) -> tuple[Output, State]:
        x = self._whole.put(x.astype(self._dtype, copy=False) if isinstance(x, np.ndarray) else x)
        total = self._start(self._whole.put(state))
        for group, rounds, cut, loop, add in self._stages:
            prepared, tables = loop.prepare(weights), self._whole.put((group.ramps, group.maps))
            for tiles in map(self._whole.put, rounds):
                y, _ = loop.run(weights, cut(x, tiles), None, prepared)
                total = add(total, y, tiles, *tables)
            del prepared
        return self._finish(total)

    def uses(self, *, with_state: bool) -> Iterator[ProgramUse]:
        total = self._whole.signature(self._start.results).bytes
        yield from (ProgramUse(program, 1, total) for program in (self._start, self._finish))
        for _, rounds, cut, loop, add in self._stages:
            held = total + self._by_tile.signature((cut.results, loop.result)).bytes
            yield from (ProgramUse(program, len(rounds), held) for program in (cut, add))
            for use in loop.uses(with_state=True):
                yield ProgramUse(use.program, use.times * len(rounds), use.held + held)


def _finish(epilogue: Epilogue, frames: int, y: jax.Array) -> Output:
    """Applies the epilogue, and appends so many frames of zeros, or drops them if `frames` is negative."""

    def resized(part: jax.Array) -> jax.Array:
        widths = [(0, frames * (axis == TIME), 0) for axis in range(part.ndim)]
        return lax.pad(part, np.zeros((), part.dtype), widths) if frames else part

    return jax.tree.map(resized, epilogue(y))


def _write(epilogue: Epilogue, frames: int, out: Output, y: jax.Array, offset: jax.Array) -> Output:
    parts = _finish(epilogue, frames, y)
    return jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, TIME), out, parts)


def _take(frames: int, dtype: np.dtype, x: jax.Array, start: jax.Array) -> jax.Array:
    """Cuts a chunk out of a clip. Past the clip's end, its last frame repeats."""
    return jnp.take(x, start + jnp.arange(frames), TIME, mode="clip", indices_are_sorted=True).astype(dtype)


def _origin() -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), _INDEX.dtype), jnp.zeros((), _INDEX.dtype)


def _next_offsets(read: int, written: int, offsets: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return offsets[0] + read, offsets[1] + written


def _cast(dtype: np.dtype, x: jax.Array) -> jax.Array:
    return x.astype(dtype)


def _copy(state: State) -> State:
    return jax.tree.map(jnp.copy, state)
