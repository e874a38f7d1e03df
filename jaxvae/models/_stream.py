"""What a stream carries from one call to the next."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxvae.models._config import Config
from jaxvae.parallel._layout import Layout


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
