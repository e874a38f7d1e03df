"""Loads data for a sequence-parallel group, whose devices all work on the same examples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxvae.parallel.collectives._processes import Message, checked_processes, exchange
from jaxvae.parallel.collectives._ragged import to_host

_PLAIN = (str, bytes, bool, int, float, type(None))

_Batch = tuple[list["Column"], PyTreeDef]
"""A batch's columns and its tree structure."""


def sequence_parallel_loader(
    *loaders: Iterable[PyTree],
    micro_batch_size: int,
    processes: Sequence[int] | None = None,
    repeat: bool = False,
    drop_remainder: bool = False,
) -> Iterator[PyTree]:
    """Pools the batches of a group's loaders and yields them in micro-batches. Per process: iterate in all of them.

    Each step takes one batch from every loader of every process, joins them in order, and cuts the whole into
    micro-batches. Every process gets the same ones:

        loader 0: a b c     ->     a b | c d | e f         (micro_batch_size=2)
        loader 1: d e f

    A batch is any pytree. Its arrays have the examples along their first dimension, and come back as NumPy arrays of
    the same dtype. Lists of strings or numbers, and tuples of strings, have one entry per example and stay aligned with
    the arrays. A lone string or number must be equal throughout the group, and is repeated in every micro-batch.

    Args:
        *loaders: This process's iterables of batches: one, or one for each of its devices in the group.
        micro_batch_size: Examples in a micro-batch; at most the number in the group's first batch.
        processes: The processes of the group (see `process_group`); by default all.
        repeat: Whether to restart each loader when it ends, for ever. Otherwise the stream ends when all have ended.
        drop_remainder: Whether to skip examples that do not fill a micro-batch. Otherwise they make a shorter one.

    Raises:
        ValueError: In every process of the group, if a loader is empty or the batches cannot be joined.
    """
    if not loaders:
        raise ValueError("sequence_parallel_loader needs at least one loader.")
    if micro_batch_size < 1:
        raise ValueError(f"micro_batch_size={micro_batch_size} must be at least 1.")
    steps = _group_batches(loaders, checked_processes(processes), repeat)
    return _micro_batches(steps, micro_batch_size, drop_remainder)


def _micro_batches(steps: Iterator[_Batch], size: int, drop_remainder: bool) -> Iterator[PyTree]:
    for step, (columns, structure) in enumerate(steps):
        examples = count_examples(columns)
        # A later batch may be short because an epoch is ending; that is a remainder, not a mistake.
        if step == 0 and size > examples:
            raise ValueError(
                f"micro_batch_size={size} is larger than the group's batch of {examples} examples. "
                "Lower it, or raise the loaders' batch size."
            )
        for start in range(0, examples - examples % size if drop_remainder else examples, size):
            yield jax.tree.unflatten(structure, slice_batch(columns, start, start + size))


def _group_batches(loaders: Sequence[Iterable[PyTree]], processes: tuple[int, ...], repeat: bool) -> Iterator[_Batch]:
    streams = [_read(loader, index, repeat) for index, loader in enumerate(loaders)]
    # Kept from step to step, for a process whose loaders end before the others'.
    structure: PyTreeDef | None = None

    def compose() -> Message:
        nonlocal structure
        mine = [batch for stream in streams if (batch := next(stream, None)) is not None]
        if mine:
            structure = mine[0][1]
        return to_message([columns for columns, _ in mine])

    while batches := [batch for message in exchange(compose, processes) for batch in from_message(message)]:
        assert structure is not None
        yield join_batches(batches), structure


def _read(loader: Iterable[PyTree], index: int, repeat: bool) -> Iterator[_Batch]:
    """Yields a loader's batches, apart from those with no examples."""
    problem = "is empty"
    while True:
        is_empty = True
        for batch in loader:
            columns, structure = to_columns(batch)
            if count_examples(columns):
                is_empty = False
                yield columns, structure
        if is_empty:
            raise ValueError(f"Loader {index} of process {jax.process_index()} {problem}.")
        if not repeat:
            return
        problem = "gave nothing when restarted. repeat=True needs a loader that can be iterated again, not an iterator"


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


def to_columns(batch: PyTree) -> _Batch:
    """Returns a batch's columns, which must be equally long, and its tree structure."""
    leaves, structure = jax.tree.flatten_with_path(batch, is_leaf=_is_plain_column)
    columns = [_column(f"batch{jax.tree_util.keystr(path)}", leaf) for path, leaf in leaves]
    lengths = {column.name: len(column.values) for column in columns if not column.is_shared}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            "A batch must hold arrays or lists of strings, each with one entry per example along its first "
            f"dimension. Got the lengths {lengths}."
        )
    return columns, structure


def count_examples(columns: Sequence[Column]) -> int:
    return next(len(column.values) for column in columns if not column.is_shared)


def join_batches(batches: Sequence[list[Column]]) -> list[Column]:
    layouts = [[(column.name, column.kind) for column in batch] for batch in batches]
    for layout in layouts:
        if layout != layouts[0]:
            raise ValueError(f"The batches of a group must have one structure, but got {layouts[0]} and {layout}.")
    return [_join_column(parts) for parts in zip(*batches, strict=True)]


def slice_batch(columns: Sequence[Column], start: int, stop: int) -> list[Any]:
    """Returns the leaves of the batch that holds examples `start` to `stop`."""
    return [_leaf(column, slice(start, stop)) for column in columns]


def to_message(batches: Sequence[list[Column]]) -> Message:
    """Packs batches so that they can pass between processes."""
    arrays = [column.values for batch in batches for column in batch if isinstance(column.values, np.ndarray)]
    metadata = [[(name, kind, _to_json(values)) for name, kind, values in batch] for batch in batches]
    return Message(arrays, metadata)


def from_message(message: Message) -> list[list[Column]]:
    arrays = iter(message.arrays)
    return [
        [Column(name, kind, next(arrays) if values is None else _from_json(values)) for name, kind, values in batch]
        for batch in message.metadata
    ]


def _is_plain_column(node: Any) -> bool:
    """Recognises a list of plain values or a tuple of strings, as PyTorch collates. A size's tuple stays a pytree."""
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
    kinds = {(x.shape[1:], x.dtype.kind if x.dtype.kind in "SU" else str(x.dtype)) for x in values}
    if len(kinds) > 1:
        raise ValueError(
            f"The examples of {name} must have one shape and dtype throughout the group, but got {sorted(kinds)}. "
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
