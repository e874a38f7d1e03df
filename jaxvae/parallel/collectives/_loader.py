"""Feeding a sequence-parallel group, whose devices all work on the same examples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxvae.parallel.collectives import _batches
from jaxvae.parallel.collectives._processes import Message, checked_processes, exchange


def sequence_parallel_loader(
    *loaders: Iterable[Any],
    micro_batch_size: int,
    processes: Sequence[int] | None = None,
    repeat: bool = False,
    drop_remainder: bool = False,
) -> Iterator[Any]:
    """Pools the batches of a group's loaders and yields them in micro-batches. Per process: iterate in all of them.

    Each step takes one batch from every loader of every process, joins them in order, and cuts the whole into
    micro-batches. Every process gets the same ones::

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


# A batch's columns and its tree structure.
_Batch = tuple[list[_batches.Column], Any]


def _micro_batches(steps: Iterator[_Batch], size: int, drop_remainder: bool) -> Iterator[Any]:
    for step, (columns, structure) in enumerate(steps):
        examples = _batches.examples(columns)
        # A later batch may be short because an epoch is ending; that is a remainder, not a mistake.
        if step == 0 and size > examples:
            raise ValueError(
                f"micro_batch_size={size} is larger than the group's batch of {examples} examples. "
                "Lower it, or raise the loaders' batch size."
            )
        for start in range(0, examples - examples % size if drop_remainder else examples, size):
            yield jax.tree.unflatten(structure, _batches.cut(columns, start, start + size))


def _group_batches(loaders: Sequence[Iterable[Any]], processes: tuple[int, ...], repeat: bool) -> Iterator[_Batch]:
    streams = [_read(loader, index, repeat) for index, loader in enumerate(loaders)]
    # Kept from step to step, for a process whose loaders end before the others'.
    structure = None

    def compose() -> Message:
        nonlocal structure
        mine = [batch for stream in streams if (batch := next(stream, None)) is not None]
        if mine:
            structure = mine[0][1]
        return _batches.to_message([columns for columns, _ in mine])

    while batches := [batch for message in exchange(compose, processes) for batch in _batches.from_message(message)]:
        yield _batches.join(batches), structure


def _read(loader: Iterable[Any], index: int, repeat: bool) -> Iterator[_Batch]:
    """A loader's batches, less those with no examples."""
    problem = "is empty"
    while True:
        is_empty = True
        for batch in loader:
            columns, structure = _batches.to_columns(batch)
            if _batches.examples(columns):
                is_empty = False
                yield columns, structure
        if is_empty:
            raise ValueError(f"Loader {index} of process {jax.process_index()} {problem}.")
        if not repeat:
            return
        problem = "gave nothing when restarted. repeat=True needs a loader that can be iterated again, not an iterator"
