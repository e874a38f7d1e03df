"""Makes a call, or rehearses it: finds and compiles its programs without running them."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jaxvae.models import _clipped
from jaxvae.models._call import Call
from jaxvae.models._flat import Flat, flatten
from jaxvae.models._head_start import HeadStart
from jaxvae.models._network import Finish, Fixed
from jaxvae.models._programs import Site
from jaxvae.models._route import Source, Use
from jaxvae.models._stream import StreamKind, StreamState, check_continues, count_frames
from jaxvae.models._weights import Values, Weights
from jaxvae.models.options import Direction, Options, float_array
from jaxvae.models.schedule import Leg, Scheduler
from jaxvae.parallel.mesh import TIME, Placement, is_tracing, own

if TYPE_CHECKING:
    from jaxvae.models._base import VAE


class _Arrays(NamedTuple):
    model: Flat
    telling: list[Any]
    """One weight of each kind, the input and the state, which tell where the call runs and whether it is traced."""

    @classmethod
    def of(cls, vae: "VAE", x: Any, state: Any) -> "_Arrays":
        model = flatten(vae)
        return cls(model, [*model.kinds, x, *jax.tree.leaves(state)])


def run(
    vae: "VAE", direction: Direction, x: Any, state: StreamState | None, *, last: bool, options: Options, **more: Any
) -> tuple[Any, StreamState]:
    """One call or one step of a stream, on an input whose size the caller has checked."""
    x = float_array(x)
    head_start = HeadStart.of(vae, direction, x, {**options, **more}) if state is None and last else HeadStart()
    arrays = _Arrays.of(vae, x, state)
    call = Call.of(vae, direction, x.shape, arrays.telling, options, **more)
    pace = call.scheduler.pace
    kind = StreamKind.of(vae, direction, x.shape, call.place.layout)
    if state is not None:
        check_continues(state, kind)
    stream = state or StreamState(None, kind)
    if state is None or options.get("timestep") is not None:
        stream = dataclasses.replace(stream, condition=vae._condition(direction, len(x), options.get("timestep")))
    if pace.remembers_all:
        stream = count_frames(stream, x.shape[TIME], options.get("max_frames"), last=last)

    if pace.clips:

        def in_one_call(call: Call, clips: Any) -> Any:
            fresh = dataclasses.replace(stream, layers=None)
            return _execute(call, clips, fresh, arrays, HeadStart(), starts=True, ends=True)[0]

        result, after = _clipped.advance(pace.clips, call, in_one_call, x, stream, last=last)
        return _no_frames(call, x.shape) if result is None else result, after

    starts, frames = not stream.started, sum(piece.shape[TIME] for piece in (*stream.waiting, x))
    if starts and not last and frames < pace.first:
        return _no_frames(call, x.shape), dataclasses.replace(stream, waiting=(*stream.waiting, own(x)))
    x = _joined(call.place, [*stream.waiting, x])
    stream = dataclasses.replace(stream, waiting=(), started=True, finished=last)
    if not frames and not pace.looks_ahead:
        return _no_frames(call, x.shape), dataclasses.replace(stream, layers=None)
    result, layers = _execute(call, x, stream, arrays, head_start, starts=starts, ends=last)
    return result, dataclasses.replace(stream, layers=None if last else layers)


def _execute(
    call: Call, x: Any, stream: StreamState, arrays: _Arrays, head_start: HeadStart, *, starts: bool, ends: bool
) -> tuple[Any, Any]:
    """The result, and the layers' next state."""
    on_host = not _is_traced(call.place, [*arrays.telling, stream.condition])
    work = call.work(x.shape, starts=starts, ends=ends, max_frames=stream.max_frames, on_host=on_host)
    if not on_host:
        return call.traced(work, Fixed(call.scheduler.vae, stream.condition), x, stream.layers)
    with Site.of(call.place, arrays.telling) as site:
        weights, values = Weights.placed(site.replicated, arrays.model, stream.condition)
        route = call.route(site, work, weights, _source(x), stream.layers)
        result = head_start.result(route, values) or _drive(call, route, values, x, stream)
        head_start.remember(route, arrays.model, values)
        return result


class Rehearsal(NamedTuple):
    """One kind of call, whose programs have started to compile. Its bytes are one device's."""

    times: int
    uses: list[Use]
    weight_bytes: int
    input_bytes: int
    output_bytes: int
    state_bytes: int


def scheduler_for(vae: "VAE", direction: Direction, shape: tuple[int, ...], options: Options) -> Scheduler:
    """The one that a call on an input of `shape` would ask."""
    return Call.of(vae, direction, shape, vae, options, tiles=False).scheduler


def rehearse(
    vae: "VAE", direction: Direction, shape: tuple[int, ...], *, stream: bool, options: Options, **more: Any
) -> list[Rehearsal]:
    """For a float32 input of `shape`: one call, or else the calls in which `Scheduler.calls` streams it."""
    if is_tracing():
        raise ValueError("Programs cannot be compiled or planned under jit, grad or vmap. Do it outside.")
    arrays, structure = jax.tree.flatten(vae)
    call = Call.of(vae, direction, shape, arrays, options, **more)
    condition = vae._condition(direction, shape[0], options.get("timestep"))
    legs = call.scheduler.calls(shape[TIME]) if stream else [Leg(shape[TIME], first=True, last=True)]
    room = options.get("max_frames") or (call.scheduler.room(shape[TIME]) if stream else None)
    clips, rehearsals, state = call.scheduler.pace.clips, [], None
    if clips:
        legs = _clipped.whole_calls(clips, direction, legs)
        call = dataclasses.replace(call, finish=Finish()) if stream and direction == "decode" else call
    with Site.of(call.place, arrays) as site:
        weights, _ = Weights.of(site.replicated, structure, arrays, condition)
        clip_site = site if stream else site.split_by(site.place.layout.without(TIME))
        for leg in legs:
            x = jax.ShapeDtypeStruct((shape[0], leg.frames, *shape[2:]), np.float32)
            ends = leg.last and (leg.first or call.scheduler.pace.looks_ahead)
            work = call.work(x.shape, starts=leg.first, ends=ends, max_frames=room, on_host=True)
            route = call.route(site, work, weights, Source(x.shape, x.dtype, on_host=False), state)
            states = max(site.shapes(tree).bytes for tree in (state, route.state)) if stream else 0
            if stream and clips:
                states = site.replicated.shapes(_clipped.most_held(clips, direction, x, route.result)).bytes
            x_site = clip_site if call.tiles is None else site.replicated
            held = weights.shapes.bytes, x_site.shapes(x).bytes, site.shapes(route.result).bytes, states
            rehearsals.append(Rehearsal(leg.times, list(route.uses(with_state=not stream)), *held))
            state = route.state
    return rehearsals


def wait_for(rehearsals: Sequence[Rehearsal]) -> None:
    for rehearsal in rehearsals:
        for use in rehearsal.uses:
            use.program.wait()


def _drive(call: Call, route: Any, weights: Values, x: Any, stream: StreamState) -> tuple[Any, Any]:
    try:
        for program in route.programs():  # XLA times its candidates as it compiles, so nothing runs meanwhile.
            program.wait()
        return route.run(weights, x, stream.layers)
    except jax.errors.JaxRuntimeError as error:
        weights.derived.clear()  # It takes memory, and may be what failed.
        if "RESOURCE_EXHAUSTED" in str(error):
            error.add_note(_ways_to_fit(call))
        raise


def _ways_to_fit(call: Call) -> str:
    ways = ["chunk=1"] if call.scheduler.streams and not call.scheduler.pace.fixed and call.scheduler.chunk != 1 else []
    ways += ["half precision"] if call.scheduler.vae.dtype == np.float32 else []
    ways += ["a mesh that splits height or width"] if call.tiles is None else ["smaller tiles"]
    ways += [f"{call.scheduler.vae._tiles_offer} (blended tiles change the result)"] if call.tiles is None else []
    return f"To take less memory, try {', or '.join(ways)}. jaxvae.plan gives the memory of each without running it."


def _is_traced(place: Placement, arrays: list[Any]) -> bool:
    jit_is_off = jax.config.values["jax_disable_jit"]
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return has_tracers or is_tracing() or isinstance(place.mesh, AbstractMesh) or jit_is_off


def _source(x: jax.Array | np.ndarray) -> Source:
    if isinstance(x, jax.Array):
        return Source(x.shape, x.dtype, on_host=False)
    # A model computes from at most float32, so wider numbers need not travel.
    return Source(x.shape, np.dtype(np.float32) if x.itemsize > 4 else x.dtype.newbyteorder("="), on_host=True)


def _joined(place: Placement, pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces, TIME, dtype=np.float32)
    with place.current():
        return jnp.concatenate(place.put(pieces, place.layout.without(TIME)), TIME, dtype=jnp.float32)


def _no_frames(call: Call, shape: tuple[int, ...]) -> Any:
    vae, (batch, _, height, width, _) = call.scheduler.vae, shape
    picture: tuple[int, ...]
    if call.scheduler.direction == "encode":
        picture = height // vae.space_ratio, width // vae.space_ratio, 2 * vae.latent_channels
    else:
        picture = vae.pixel_shape((batch, 1, *shape[2:]))[2:]
    results = jax.eval_shape(call.finish, jax.ShapeDtypeStruct((batch, 0, *picture), vae.dtype))
    return jax.tree.map(lambda y: jax.device_put(np.zeros(y.shape, y.dtype)), results)
