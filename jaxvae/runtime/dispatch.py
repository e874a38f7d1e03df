"""Makes a call: checks it, lets frames wait until there are enough, looks its `Executable` up, and runs that."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxvae.compilation.jax_internals import is_tracing
from jaxvae.nn import State
from jaxvae.nn.streaming import Frames, StreamKind, StreamState, check_open, join_frames, resume
from jaxvae.parallel.mesh import TIME, Placement, defensive_copy
from jaxvae.runtime.call import Call, tiles_option
from jaxvae.runtime.executable import ArgumentTypes, Executable, executable_for
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.host_executor import InputType
from jaxvae.runtime.options import Direction, Options, check_direction, float_array, is_count, per_sample
from jaxvae.runtime.posterior import Posterior
from jaxvae.runtime.schedule import Chunk, StepGroup
from jaxvae.runtime.site import Site
from jaxvae.runtime.spec import Model, Shape, Spec
from jaxvae.runtime.step import Levels, Output, Shared
from jaxvae.runtime.tiles import Tiles
from jaxvae.runtime.tiling import sample_layout
from jaxvae.runtime.weights import FlatModel, flatten, with_flattened

Result = jax.Array | Posterior


def run(
    spec: Spec,
    model: Model,
    direction: Direction,
    x: Frames,
    options: Options,
    tiles: Tiles | bool | None = None,
    as_uint8: bool = False,
    any_size: bool = False,
) -> Result:
    """Encodes or decodes a whole clip or picture. With `any_size`, pixels need not be of a size that round-trips."""
    _check_has(spec, model, direction)
    if not any_size:
        (spec.latent_shape if direction == "encode" else spec.pixel_shape)(np.shape(x))
    x = float_array(x)

    def run_on(flat: FlatModel) -> Result:
        arrays = [*flat.samples, x]
        call = Call.of(spec, direction, x.shape, options, arrays=arrays, inputs=x, tiles=tiles, as_uint8=as_uint8)
        chunk = scheduler_for(call).ready(x.shape[TIME] if spec.is_video else 1, starts=True, ends=True)
        assert chunk is not None
        return _execute(call, chunk, Shared(model, _timestep(call, options)), flat, x, None)[0]

    return with_flattened(model, run_on)


def run_step(
    spec: Spec,
    model: Model,
    direction: Direction,
    x: Frames,
    state: StreamState | None,
    last: bool,
    options: Options,
    as_uint8: bool = False,
) -> tuple[Result, StreamState]:
    """Encodes or decodes the next frames of a stream. Only the chunk that ends it may be empty."""
    _check_has(spec, model, direction)
    _check_streams(spec, direction)
    check_open(state)
    channels, what = (spec.pixel_channels, "pixels") if direction == "encode" else (spec.latent_channels, "latents")
    shape = spec.checked(np.shape(x), channels, what, fewest_frames=0 if last and state is not None else 1)
    if direction == "encode":
        spec.latent_shape((shape[0], spec.padded_shape((1, 1, *shape[2:]))[TIME], *shape[2:]))
    x, flat = float_array(x), flatten(model)
    inputs = x if state is None else state.kind.split
    call = Call.of(spec, direction, shape, options, arrays=(flat.samples, x, state), inputs=inputs, as_uint8=as_uint8)
    scheduler = scheduler_for(call)
    scheduler.check_stream(shape[TIME], starts=state is None)
    stream = resume(state, StreamKind.of(_identity(spec), direction, shape, spec.dtype, call.place.layout))
    if state is None or options.get("timestep") is not None:
        stream = dataclasses.replace(stream, timestep=_timestep(call, options))
    if call.streaming.remembers_all:
        stream = _count_frames(stream, shape[TIME], options.get("max_frames"), last=last)

    with call.place.current():
        if stream.waiting is not None:
            stream = dataclasses.replace(stream, waiting=_whole_in_time(call.place, stream.waiting))
            x = stream.after_waiting(_whole_in_time(call.place, x))
        chunk = scheduler.ready(x.shape[TIME], starts=not stream.started, ends=last)
        spent, waiting = chunk.spent if chunk else 0, None
        if spent < x.shape[TIME]:
            waiting = defensive_copy(_whole_in_time(call.place, x)[:, spent:].astype(np.float32))
    if chunk is None:
        result, layers = _no_frames(call), stream.layers
    else:
        chunk = chunk._replace(max_frames=stream.max_frames)
        result, layers = _execute(call, chunk, Shared(model, stream.timestep), flat, x, stream.layers)
    started, layers = stream.started or chunk is not None, None if last else layers
    return result, dataclasses.replace(stream, layers=layers, waiting=waiting, started=started, finished=last)


class Precompiled(NamedTuple):
    """An executable whose programs have started to compile, with the bytes of its arguments on one device."""

    executable: Executable
    times: int
    input_bytes: int
    output_bytes: int
    state_bytes: int


def input_shape(spec: Spec, model: Model, direction: Direction, pixels: Shape, *, stream: bool) -> Shape:
    """Checks a request to compile or plan for a shape of pixels, and returns the shape of the call's input."""
    check_direction(direction)
    _check_has(spec, model, direction)
    if stream:
        _check_streams(spec, direction)
    latents = spec.latent_shape(pixels)
    return tuple(pixels) if direction == "encode" else latents


def precompile(call: Call, model: Model, frames: int, options: Options, *, stream: bool) -> list[Precompiled]:
    """Starts to compile one call on `frames` of float32, or the calls in which `stream_calls` streams them."""
    if is_tracing():
        raise ValueError("Programs cannot be compiled or planned under jit, grad or vmap. Do it outside.")
    flat, scheduler, timestep = flatten(model), scheduler_for(call), _timestep(call, options)
    groups, room = [StepGroup(frames, first=True, last=True)], None
    if stream:
        scheduler.check_stream(frames, starts=True)
        groups, room = scheduler.stream_calls(frames), scheduler.max_frames(frames)
        room = room and (options.get("max_frames") or room)
    found, state, waiting = [], None, 0
    with Site.of(call.place, flat.samples) as site:
        unsplit_in_time = site.split_by(call.place.layout.without(TIME))
        x_site = (
            site.split_by(sample_layout(call.place, call.picture[0]))
            if call.tiles
            else site
            if stream
            else unsplit_in_time
        )
        for group in groups:
            ends = group.last and (group.first or scheduler.looks_ahead)
            chunk = scheduler.ready(waiting + group.frames, starts=group.first, ends=ends)
            assert chunk is not None
            waiting += group.frames - chunk.spent
            x, left = (jax.ShapeDtypeStruct(call.shape(n), np.float32) for n in (chunk.frames, waiting))
            given = InputType(x.shape, x.dtype, on_host=False)
            types = ArgumentTypes(site, flat.structure, site.signature(timestep), given, site.signature(state))
            executable = executable_for(_with_settings(call, flat), chunk._replace(max_frames=room), types)
            states = max(site.signature(tree).bytes for tree in (state, executable.state))
            states = states + unsplit_in_time.signature(left).bytes if stream else 0
            result = executable.result.values if isinstance(executable.result, Levels) else executable.result
            sizes = x_site.signature(x).bytes, site.signature(result).bytes, states
            found.append(Precompiled(executable, group.times, *sizes))
            state = executable.state
    return found


def _execute(
    call: Call, chunk: Chunk, shared: Shared, flat: FlatModel, x: Frames, state: State
) -> tuple[Result, State]:
    call = _with_settings(call, flat)
    if call.spec.is_video and chunk.frames != x.shape[TIME]:
        with call.place.current():
            x = _whole_in_time(call.place, x)
            x = join_frames(x[:, : chunk.frames], *[x[:, -1:]] * (chunk.frames - x.shape[TIME]))
    arrays = [*flat.samples, x, shared.timestep, *jax.tree.leaves(state)]
    if _is_traced(call.place, arrays):
        output, state = Executable(call, chunk, None).trace(shared, x, state)
    else:
        with Site.of(call.place, arrays) as site:
            timestep = site.signature(shared.timestep)
            types = ArgumentTypes(site, flat.structure, timestep, _input_type(x), site.signature(state))
            output, state = executable_for(call, chunk, types).run(flat, shared.timestep, x, state)
    return _checked(call, output), state


def _with_settings(call: Call, flat: FlatModel) -> Call:
    if not flat.structure.settings:
        return call
    return dataclasses.replace(call, spec=dataclasses.replace(call.spec, settings=flat.structure.settings))


def _checked(call: Call, output: Output) -> Result:
    """Returns the result. Outside a trace, uint8 pixels are waited for, and refused if any came from a NaN."""
    if not isinstance(output, Levels):
        return output
    shards = () if isinstance(output.is_finite, jax.core.Tracer) else output.is_finite.addressable_shards
    if not all(np.asarray(shard.data).all() for shard in shards):
        cause = "float16 may have overflowed, or " if call.spec.dtype == np.float16 else ""
        raise ValueError(
            f"The decoder gave NaN or infinite values, which have no level in uint8: {cause}the latents or the "
            "weights may be damaged. Decode without as_uint8 to see where they are."
        )
    return output.values


def _check_has(spec: Spec, model: Model, direction: Direction) -> None:
    if (model.encoder if direction == "encode" else model.decoder) is None:
        raise ValueError(f"This {spec.family} has no {direction}r, so it cannot {direction}. Use a model that has one.")


def _check_streams(spec: Spec, direction: Direction) -> None:
    if reason := spec.streaming(direction).refusal:
        raise ValueError(
            f"{spec.family} cannot {direction} a stream: {reason}. Call {direction} on the whole input; if that "
            f"does not fit on one device, split it over a mesh or pass {tiles_option(spec)}."
        )


def _timestep(call: Call, options: Options) -> Frames | None:
    timestep, direction = options.get("timestep"), call.direction
    if direction == "decode" and call.spec.takes_timestep:
        return per_sample(0 if timestep is None else timestep, call.picture[0])
    if timestep is not None:
        raise ValueError(f"timestep={timestep!r} was given, but {call.spec.family} takes none to {direction}; drop it.")
    return None


def _count_frames(state: StreamState, frames: int, max_frames: int | None, *, last: bool) -> StreamState:
    """Adds `frames` to the count of a stream that remembers all of them, and refuses more than it has room for."""
    if state.max_frames is None:
        max_frames = frames if last and max_frames is None else max_frames
        if max_frames is None or not is_count(max_frames):
            unit = "frames" if state.kind.direction == "encode" else "latent frames"
            raise ValueError(
                f"This model attends to all earlier frames, so its stream needs room for them, but max_frames is "
                f"{max_frames!r}. On the first call, pass as max_frames the most {unit} that the clip can have."
            )
        state = dataclasses.replace(state, max_frames=int(max_frames))
    elif max_frames not in (None, state.max_frames):
        raise ValueError(f"max_frames={max_frames!r} cannot change: this stream began with {state.max_frames}.")
    total = np.int32(frames) if state.frames is None else state.frames + np.int32(frames)
    if not isinstance(total, jax.core.Tracer) and total > (state.max_frames or 0):
        raise ValueError(
            f"This chunk makes {total} frames, but the stream began with max_frames={state.max_frames}. "
            "Start it again with a larger one."
        )
    return dataclasses.replace(state, frames=total)


@functools.lru_cache(64)
def _identity(spec: Spec) -> str:
    """Returns a text that tells this model's streams from those of a model with another config."""
    plain = functools.partial(json.dumps, sort_keys=True)
    return plain([spec.family, spec.config], default=lambda x: dict(x) if isinstance(x, Mapping) else str(x))


def _is_traced(place: Placement, arrays: list[object]) -> bool:
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return has_tracers or is_tracing() or isinstance(place.mesh, AbstractMesh) or jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _input_type(x: Frames) -> InputType:
    if isinstance(x, jax.Array):
        return InputType(x.shape, x.dtype, on_host=False)
    # A model computes from at most float32, so wider numbers need not travel.
    return InputType(x.shape, np.dtype(np.float32) if x.itemsize > 4 else x.dtype.newbyteorder("="), on_host=True)


def _whole_in_time(place: Placement, x: Frames) -> Frames:
    """Returns `x` in a form that can be sliced and joined along time. An array on the host stays there."""
    return x if isinstance(x, np.ndarray) else place.put(x, place.layout.without(TIME))


def _no_frames(call: Call) -> Result:
    batch, _, *picture = call.spec.result_shape(call.direction, call.shape(1))
    empty = jax.device_put(np.zeros((batch, 0, *picture), np.uint8 if call.as_uint8 else call.spec.dtype))
    return Posterior(empty, empty) if call.direction == "encode" else empty
