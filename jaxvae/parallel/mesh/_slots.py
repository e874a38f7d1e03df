"""The places in Flax's objects that hold arrays, so that those can be put on a mesh for the length of a call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import errors, nnx


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


class Slot(NamedTuple):
    """A variable, or an attribute that holds bare arrays."""

    holder: Any
    name: str | None = None

    @property
    def key(self) -> tuple[int, str | None]:
        return id(self.holder), self.name

    def get(self) -> Any:
        return self.holder.get_raw_value() if self.name is None else vars(self.holder).get(self.name)

    def set(self, value: Any) -> None:
        if self.name is None:
            self.holder.set_raw_value(value)
        elif self.name in vars(self.holder):
            setattr(self.holder, self.name, nnx.data(value))


def slots_of(nodes: Any) -> list[Slot]:
    found: dict[Any, Slot] = {}
    for _, node in nnx.iter_graph(nodes, graph=True):
        if isinstance(node, nnx.Variable):
            found[id(node)] = Slot(node)
        elif isinstance(node, nnx.Pytree):
            found |= {(id(node), name): Slot(node, name) for name, value in vars(node).items() if _is_bare(value)}
    return list(found.values())


def _is_bare(value: Any) -> bool:
    if not isinstance(value, list | tuple | dict):
        return isinstance(value, jax.Array | np.ndarray)
    items = list(value.values() if isinstance(value, dict) else value)
    return bool(items) and all(map(_is_bare, items))


def fill(slots: Sequence[Slot], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.set(value)


def is_read_only(node: Any) -> bool:
    """Whether the caller's own transform closes over `node`, in which case Flax lets nothing write to it."""
    slots = slots_of(node)
    try:
        fill(slots, [slot.get() for slot in slots])
    except errors.TraceContextError:
        return True
    return not slots


@contextlib.contextmanager
def lent(slots: Sequence[Slot], values: Sequence[Any]) -> Iterator[None]:
    """Puts `values` in `slots`. Afterwards, a slot that is empty or still has that value gets its own back."""
    own = [slot.get() for slot in slots]
    try:
        fill(slots, values)
        yield
    finally:
        for slot, before, value in zip(slots, own, values, strict=True):
            if slot.get() is None or slot.get() is value:
                slot.set(before)
