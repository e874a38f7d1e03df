"""What a stream carries from one call to the next."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import export

from jaxvae.models.config import Config
from jaxvae.models.options import is_count
from jaxvae.parallel.mesh import Layout

if TYPE_CHECKING:
    from jaxvae.models._base import VAE


class StreamKind(NamedTuple):
    """What must not change in the course of a stream."""

    direction: str
    batch_height_width: tuple[int, ...]
    dtype: str
    split: Layout
    model: str

    @classmethod
    def of(cls, vae: "VAE", direction: str, shape: tuple[int, ...], split: Layout) -> "StreamKind":
        model = _described(vae.family, vae.config)
        return cls(direction, (shape[0], *shape[-3:-1]), vae.dtype.name, split, model)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamState:
    """A stream's memory: a pytree to hand back with the next chunk. Its contents are not an interface."""

    layers: Any
    kind: StreamKind = dataclasses.field(metadata={"static": True})
    started: bool = dataclasses.field(default=False, metadata={"static": True})
    finished: bool = dataclasses.field(default=False, metadata={"static": True})
    waiting: tuple[Any, ...] = ()
    """The chunks that came before there were enough frames to start on."""
    condition: Any = None
    max_frames: int | None = dataclasses.field(default=None, metadata={"static": True})
    frames: Any = None
    """How many have been fed; counted only against `max_frames`."""


@functools.lru_cache(64)
def _described(family: str, config: Config) -> str:
    return json.dumps([family, config], default=_plain, sort_keys=True)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _serialize(static: tuple[Any, ...]) -> bytes:
    return json.dumps(static, default=dataclasses.astuple).encode()


def _deserialize(data: bytes) -> tuple[Any, ...]:
    (direction, size, dtype, (axes, counts), model), *rest = json.loads(data)
    return StreamKind(direction, tuple(size), dtype, Layout(tuple(map(tuple, axes)), tuple(counts)), model), *rest


export.register_pytree_node_serialization(
    StreamState, serialized_name="jaxvae.StreamState", serialize_auxdata=_serialize, deserialize_auxdata=_deserialize
)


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
        if not is_count(max_frames):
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
