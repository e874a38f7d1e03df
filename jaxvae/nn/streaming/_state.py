"""What a stream carries from one call to the next, for `jaxvae.stream` and for a VAE's steps alike."""

import dataclasses
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxvae.nn._layer import State
from jaxvae.parallel.mesh import TIME, Layout

Frames = jax.Array | np.ndarray

_NEW_CLIP = "Pass state=None to start a new clip."


class StreamKind(NamedTuple):
    """The facts that must not change in the course of a stream."""

    model: str
    direction: str
    frames: str
    """The dtype and shape of a chunk, whatever its length."""
    split: Layout

    @classmethod
    def of(cls, model: str, direction: str, shape: tuple[int, ...], dtype: np.dtype, split: Layout) -> "StreamKind":
        return cls(model, direction, f"{dtype}[{shape[0]}, :, {', '.join(map(str, shape[2:]))}]", split)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamState:
    """What a stream's step returns, to be handed to the next. It is a pytree, whose contents are not an interface."""

    kind: StreamKind = dataclasses.field(metadata={"static": True})
    layers: State = None
    waiting: Frames | None = None
    """The input frames that were too few to run the model on."""
    started: bool = dataclasses.field(default=False, metadata={"static": True})
    finished: bool = dataclasses.field(default=False, metadata={"static": True})
    timestep: Frames | None = None
    max_frames: int | None = dataclasses.field(default=None, metadata={"static": True})
    frames: jax.Array | np.int32 | None = None
    """The number of frames so far, which is counted only if there is a `max_frames`."""

    def after_waiting(self, x: Frames) -> Frames:
        """Returns the waiting frames followed by `x`."""
        return x if self.waiting is None else join_frames(self.waiting, x.astype(self.waiting.dtype))


def join_frames(*parts: Frames) -> Frames:
    """Concatenates along time, on the host if all the parts are there."""
    return (np if all(isinstance(part, np.ndarray) for part in parts) else jnp).concatenate(parts, TIME)


def check_open(state: object) -> None:
    """Raises a `ValueError` unless `state` is None or that of a stream which has not ended."""
    if state is not None and not isinstance(state, StreamState):
        raise ValueError(f"state is a {type(state).__name__}, not what the previous step returned. {_NEW_CLIP}")
    if state is not None and state.finished:
        raise ValueError(f"This stream was ended by last=True. {_NEW_CLIP}")


def resume(state: StreamState | None, kind: StreamKind) -> StreamState:
    """Returns `state` if it belongs to a stream of this kind, or a new state in place of None."""
    for name, had, has in zip(StreamKind._fields, state.kind if state else kind, kind, strict=True):
        if had != has:
            change = "another model" if name == "model" else f"the {name} {had}, but this call has {has}"
            raise ValueError(f"This state belongs to a stream with {change}. {_NEW_CLIP}")
    return state or StreamState(kind)


def _serialize(static: tuple[object, ...]) -> bytes:
    return json.dumps(static, default=dataclasses.astuple).encode()


def _deserialize(data: bytes) -> tuple[object, ...]:
    (model, direction, frames, (axes, counts)), *rest = json.loads(data)
    return StreamKind(model, direction, frames, Layout(tuple(map(tuple, axes)), tuple(counts))), *rest


export.register_pytree_node_serialization(
    StreamState, serialized_name="jaxvae.StreamState", serialize_auxdata=_serialize, deserialize_auxdata=_deserialize
)
