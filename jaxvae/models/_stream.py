"""What a stream carries from one call to the next."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvae.models.config import Config
from jaxvae.parallel.mesh import Layout


class StreamKind(NamedTuple):
    """What must not change in the course of a stream."""

    direction: str
    batch_height_width: tuple[int, ...]
    dtype: str
    split: Layout
    model: Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamState:
    """A stream's memory: a pytree to hand back with the next chunk. Its contents are not an interface."""

    layers: Any
    kind: StreamKind = dataclasses.field(metadata={"static": True})
    finished: bool = dataclasses.field(default=False, metadata={"static": True})
    waiting: tuple[Any, ...] = ()
    """The chunks that came before there were enough frames to start on."""
    condition: Any = None
    max_frames: int | None = dataclasses.field(default=None, metadata={"static": True})
    frames: Any = None
    """How many have been fed; counted only against `max_frames`."""


def check_continues(state: Any, kind: StreamKind) -> None:
    way_out = "Pass state=None to start a new clip."
    if not isinstance(state, StreamState):
        raise ValueError(f"state is a {type(state).__name__}, not what {kind.direction}_step returned. {way_out}")
    if state.finished:
        raise ValueError(f"This stream was ended by last=True. {way_out}")
    for name, had, has in zip(StreamKind._fields, state.kind, kind, strict=True):
        if had != has:
            change = "another model" if name == "model" else f"{name.replace('_', ', ')} {had}, but this call has {has}"
            raise ValueError(f"This state belongs to a stream with {change}. {way_out}")


def count_frames(state: StreamState, frames: int, max_frames: Any, *, last: bool) -> StreamState:
    """Books `frames` more in a stream that remembers all of them, and refuses more than it has room for."""
    if state.max_frames is None:
        max_frames = frames if last and max_frames is None else max_frames
        if isinstance(max_frames, bool) or not isinstance(max_frames, numbers.Integral) or max_frames < 1:
            unit = "frames" if state.kind.direction == "encode" else "latent frames"
            raise ValueError(
                f"This model attends to all earlier frames, so its stream needs room for them, but max_frames is "
                f"{max_frames!r}. On the first call, pass as max_frames the most {unit} that the clip can have."
            )
        state = dataclasses.replace(state, max_frames=int(max_frames), frames=np.int32(0))
    elif max_frames not in (None, state.max_frames):
        raise ValueError(f"max_frames={max_frames!r} cannot change: this stream began with {state.max_frames}.")
    total = state.frames + np.int32(frames)
    if not isinstance(total, jax.core.Tracer) and total > state.max_frames:
        raise ValueError(
            f"This chunk makes {total} frames, but the stream began with max_frames={state.max_frames}. "
            "Start it again with a larger one."
        )
    return dataclasses.replace(state, frames=total)
