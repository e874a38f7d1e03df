"""Runs reading ahead of the devices, and writing behind them, in threads that each hold a bounded number of items."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()


@contextmanager
def thread_pool(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool whose waiting tasks are dropped when the block ends, and whose running ones are waited for."""
    pool = ThreadPoolExecutor(count, "jaxvae")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def bounded_map(
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[Result]:
    """Acts as `pool.map`, but with at most `depth` tasks begun and not yet taken. The first are begun at once."""
    tasks = (pool.submit(function, item) for item in items)
    begun = deque(itertools.islice(tasks, depth))

    def results() -> Iterator[Result]:
        while begun:
            yield begun.popleft().result()
            begun.extend(itertools.islice(tasks, 1))

    return results()


@contextmanager
def prefetch(items: Iterable[Item], depth: int) -> Iterator[Iterator[Item]]:
    """Yields the same items, made in a thread up to `depth` before they are asked for."""
    iterator = iter(items)
    with thread_pool(1) as pool:
        made = bounded_map(pool, lambda _: next(iterator, _END), itertools.count(), depth)
        yield itertools.takewhile(lambda item: item is not _END, made)


@contextmanager
def in_background(function: Callable[..., object], depth: int) -> Iterator[Callable[..., None]]:
    """Yields a function that leaves its calls to a thread, and waits only when `depth` are pending.

    The caller must leave the arguments unchanged. An error surfaces in a later call, or when the block ends.
    """
    pending = deque[Future]()
    with thread_pool(1) as pool:

        def call(*arguments: object) -> None:
            pending.append(pool.submit(function, *arguments))
            while pending and (len(pending) > depth or pending[0].done()):
                pending.popleft().result()

        yield call
        for task in pending:
            task.result()
