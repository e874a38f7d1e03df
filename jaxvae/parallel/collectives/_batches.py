"""Batches of any pytree as columns of examples: joining them, cutting them and sending them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvae.parallel.collectives._processes import Message
from jaxvae.parallel.collectives._ragged import to_host

_PLAIN = (str, bytes, bool, int, float, type(None))


class Column(NamedTuple):
    """One leaf of a batch.

    `kind` says what `values` is: "array", examples along the first dimension; "list", "tuple" or "objects" (a NumPy
    array of them), a list of one plain value for each example; "constant", a list of the one value that all share;
    "scalar", the same as an array with no dimensions.
    """

    name: str
    kind: str
    values: Any

    @property
    def is_shared(self) -> bool:
        return self.kind in ("constant", "scalar")


def to_columns(batch: Any) -> tuple[list[Column], Any]:
    """A batch's columns, checked to be equally long, and its tree structure."""
    leaves, structure = jax.tree.flatten_with_path(batch, is_leaf=_is_plain_column)
    columns = [_column(f"batch{jax.tree_util.keystr(path)}", leaf) for path, leaf in leaves]
    lengths = {column.name: len(column.values) for column in columns if not column.is_shared}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            "A batch must hold arrays or lists of strings, each with one entry per example along its first "
            f"dimension. Got the lengths {lengths}."
        )
    return columns, structure


def examples(columns: Sequence[Column]) -> int:
    """How many examples a batch holds."""
    return next(len(column.values) for column in columns if not column.is_shared)


def join(batches: Sequence[list[Column]]) -> list[Column]:
    """The batches' examples one after another."""
    layouts = [[(column.name, column.kind) for column in batch] for batch in batches]
    for layout in layouts:
        if layout != layouts[0]:
            raise ValueError(f"The batches of a group must have one structure, but got {layouts[0]} and {layout}.")
    return [_join_column(parts) for parts in zip(*batches, strict=True)]


def cut(columns: Sequence[Column], start: int, stop: int) -> list[Any]:
    """The leaves of the batch that holds examples `start` to `stop`."""
    return [_leaf(column, slice(start, stop)) for column in columns]


def to_message(batches: Sequence[list[Column]]) -> Message:
    """Batches in a form that can pass between processes."""
    arrays = [column.values for batch in batches for column in batch if isinstance(column.values, np.ndarray)]
    note = [[(name, kind, _to_json(values)) for name, kind, values in batch] for batch in batches]
    return Message(arrays, note)


def from_message(message: Message) -> list[list[Column]]:
    """Undoes `to_message`."""
    arrays = iter(message.arrays)
    return [
        [Column(name, kind, next(arrays) if values is None else _from_json(values)) for name, kind, values in batch]
        for batch in message.note
    ]


def _is_plain_column(node: Any) -> bool:
    """PyTorch collates strings into lists or tuples. A tuple of numbers, such as a size, is left as a pytree."""
    if type(node) is list:
        return bool(node) and all(isinstance(value, _PLAIN) for value in node)
    return type(node) is tuple and bool(node) and all(isinstance(value, str | bytes) for value in node)


def _column(name: str, leaf: Any) -> Column:
    if isinstance(leaf, list | tuple):
        return Column(name, type(leaf).__name__, list(leaf))
    if isinstance(leaf, _PLAIN) and not isinstance(leaf, np.generic):
        return Column(name, "constant", [leaf])
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OT" and all(isinstance(x, _PLAIN) for x in leaf.flat):
        return Column(name, "objects", leaf.tolist())
    array = to_host(leaf, name)
    return Column(name, "array" if array.ndim else "scalar", array)


def _join_column(parts: Sequence[Column]) -> Column:
    name, kind, first = parts[0]
    values = [part.values for part in parts]
    if parts[0].is_shared:
        if len({repr(np.asarray(value, object).tolist()) for value in values}) > 1:
            raise ValueError(
                f"{name} has no batch dimension, so it must be equal in every batch of the group, but got {values}. "
                "Give it one entry per example."
            )
        return parts[0]
    if kind != "array":
        return Column(name, kind, [value for theirs in values for value in theirs])
    # NumPy strings differ in dtype whenever they differ in length.
    forms = {(x.shape[1:], x.dtype.kind if x.dtype.kind in "SU" else str(x.dtype)) for x in values}
    if len(forms) > 1:
        raise ValueError(
            f"The examples of {name} must have one shape and dtype throughout the group, but got {sorted(forms)}. "
            "Have the group's loaders draw from the same bucket of sizes."
        )
    return Column(name, kind, first if len(values) == 1 else np.concatenate(values))


def _leaf(column: Column, rows: slice) -> Any:
    match column.kind:
        case "constant":
            return column.values[0]
        case "scalar":
            return column.values
        case "tuple":
            return tuple(column.values[rows])
        case "objects":
            return np.array(column.values[rows], object)
        case _:
            return column.values[rows]


def _to_json(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return None
    if isinstance(values, list):
        return [_to_json(value) for value in values]
    return {"bytes": values.hex()} if isinstance(values, bytes) else values


def _from_json(values: Any) -> Any:
    if isinstance(values, list):
        return [_from_json(value) for value in values]
    return bytes.fromhex(values["bytes"]) if isinstance(values, dict) else values
