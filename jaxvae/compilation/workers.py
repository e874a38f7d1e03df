"""Runs tasks in worker processes, since lowering a kernel is Python's work and threads cannot share it.

The workers come from loky, because with `multiprocessing` a fork is unsafe once JAX has started, and a spawn runs the
user's script again. They are only an aid: a caller whose task failed or has not begun does the work itself.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")

_MOST_WORKERS = 8
_IDLE_SECONDS = 30
_EXIT_PRIORITY = 20  # Queues close at 10, and a worker is told to end through its queue.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "2e9",  # The first kernels take more than the 300 MB at which loky restarts a worker.
}


def count() -> int:
    """Returns the number of workers: one for every two cores, since as many threads compile what they lower."""
    if chosen := os.environ.get("JAXVAE_WORKERS"):
        if not chosen.isdecimal():
            raise ValueError(f"JAXVAE_WORKERS={chosen!r} must be a number of processes; 0 starts none.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0))
    is_python = sys.executable and not getattr(sys, "frozen", False)
    return min(cores // 2, _MOST_WORKERS) if cores >= 4 and is_python else 0


def start(modules: Sequence[str]) -> None:
    """Has every worker import `modules`, so that it is ready for tasks that need them."""
    for worker in _pool(count()).workers:
        worker.submit(functools.partial(_import, modules))


def submit(task: Callable[[], T], affinity: Hashable = None) -> Future[T]:
    """Gives `task` to the least busy worker. Tasks of one `affinity` go to the same worker, and share its caches."""
    pool = _pool(count())
    worker = min(pool.workers, key=lambda worker: len(worker.unfinished))
    return (worker if affinity is None else pool.by_affinity.setdefault(affinity, worker)).submit(task)


class _Worker:
    """One process, which starts when it is given a task and ends when it has been idle for a while."""

    def __init__(self) -> None:
        self.unfinished: set[object] = set()
        self._executor: Executor | None = None
        # Before Python 3.13, a child of `multiprocessing` waits for its own children before loky tells them to end.
        multiprocessing.util.Finalize(None, self._stop, exitpriority=_EXIT_PRIORITY)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        try:
            if self._executor is None:
                import loky

                self._executor = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=_ENVIRONMENT)
            future = self._executor.submit(task)
        except Exception as error:  # The process has died, or this one may have no children.
            self._executor, future = None, Future()
            future.set_exception(error)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return future

    def _stop(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()


class _Pool:
    def __init__(self, size: int) -> None:
        self.workers = [_Worker() for _ in range(size)]
        self.by_affinity: dict[Hashable, _Worker] = {}


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the executors' threads.


def _import(modules: Sequence[str]) -> None:
    gc.disable()  # What imports make lives as long as the worker, so searching it for garbage is time lost.
    for module in modules:
        with contextlib.suppress(Exception):  # A task that needs it will fail, and its caller will meet the error.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
