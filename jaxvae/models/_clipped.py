"""Calls and streams of a model that has `Clips`. Whole clips run as tiles in time; the rest of the input waits."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.models._call import Call
from jaxvae.models._network import Finish
from jaxvae.models._stream import StreamState
from jaxvae.models.clips import Clips, Portion
from jaxvae.models.schedule import Leg
from jaxvae.parallel.mesh import TIME, Placement


def advance(
    clips: Clips, call: Call, run: Callable[[Call, Any], Any], x: Any, stream: StreamState, *, last: bool
) -> tuple[Any, StreamState]:
    """The result that is due, or None, and the next state, whose `layers` are the frames that have yet to fade out.

    `run` takes an input of whole clips through the model.
    """
    direction, starts, fading = call.scheduler.direction, not stream.started, stream.layers
    length = sum(piece.shape[TIME] for piece in (*stream.waiting, x))
    if direction == "encode" and last:
        _check_ending(clips, length, starts=starts)
    portion = clips.portion(direction, length, starts=starts, ends=last)
    is_whole = starts and portion == (length, length)
    if is_whole and not stream.waiting:
        result, waiting = run(call, x), None
    else:
        ready, waiting = _on_mesh(call.place, _divide, portion, [*stream.waiting, x])
        if direction == "encode":
            result = None if ready is None else run(call, ready)
        elif ready is None and not last:
            result = None
        else:
            y = None if ready is None else run(dataclasses.replace(call, finish=Finish()), ready)
            ending = _Ending(call.finish, clips.frames_of(portion.spent), holds_rest=not last)
            result, fading = _on_mesh(call.place, _fade, ending, (fading, y))
    pieces, started = () if waiting is None else (waiting,), stream.started or portion.ready > 0
    return result, dataclasses.replace(stream, layers=fading, waiting=pieces, started=started, finished=last)


def whole_calls(clips: Clips, direction: str, legs: list[Leg]) -> list[Leg]:
    """What `advance` runs when it is called with `legs`."""
    calls, waiting = [], 0
    for leg in legs:
        portion = clips.portion(direction, waiting + leg.frames, starts=leg.first, ends=leg.last)
        calls.append(Leg(portion.ready, leg.times, first=True, last=True))
        waiting += leg.frames - portion.spent
    return calls


def most_held(clips: Clips, direction: str, x: Any, result: Any) -> list[jax.ShapeDtypeStruct]:
    """The shapes of a state between calls that are like the one from `x` to `result`."""
    videos = [(x, clips.ending(direction))] + [(result, clips.overlap_frames)] * (direction == "decode")
    return [jax.ShapeDtypeStruct((video.shape[0], frames, *video.shape[2:]), video.dtype) for video, frames in videos]


def _check_ending(clips: Clips, frames: int, *, starts: bool) -> None:
    if (missing := (clips.overlap_frames - frames) % clips.frames) and not (starts and frames == 1):
        raise ValueError(
            f"This stream cannot end here: in all, the model takes {clips.frames}k+{clips.overlap_frames} frames. "
            f"Repeat the last frame {missing} more times."
        )


class _Ending(NamedTuple):
    finish: Finish
    due: int
    """How many frames to give now."""
    holds_rest: bool


def _divide(portion: Portion, pieces: list[jax.Array]) -> tuple[jax.Array | None, jax.Array | None]:
    """What is ready, and what waits."""
    x = jnp.concatenate(pieces, TIME, dtype=jnp.float32)
    repeats = [(0, max(portion.ready - x.shape[TIME], 0) * (axis == TIME)) for axis in range(x.ndim)]
    ready, waiting = jnp.pad(x, repeats, mode="edge")[:, : portion.ready], x[:, portion.spent :]
    return ready if ready.size else None, waiting if waiting.size else None


def _fade(ending: _Ending, videos: tuple[Any, Any]) -> tuple[jax.Array, jax.Array | None]:
    """Fades the frames that the last call held back into the new ones. Either may be absent."""
    held, y = videos
    if y is None:
        y = held
    elif held is not None:
        count = held.shape[TIME]
        fade_in = np.arange(count, dtype=np.float32).reshape(1, -1, 1, 1, 1) / count
        y = y.at[:, :count].set((held * (1 - fade_in) + y[:, :count] * fade_in).astype(y.dtype))
    return ending.finish(y[:, : ending.due]), y[:, ending.due :] if ending.holds_rest else None


def _on_mesh(place: Placement, fn: Callable[..., Any], static: Hashable, videos: Any) -> Any:
    place = dataclasses.replace(place, layout=place.layout.without(TIME))
    videos = place.put(videos)
    with place.current():
        return _compiled(place, fn, static, videos)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(place: Placement, fn: Callable[..., Any], static: Hashable, videos: Any) -> Any:
    return place.enter(lambda videos: (fn(static, videos), None))(videos)[0]
