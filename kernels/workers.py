"""Python processes that take work off this one, for as long as there is some.

Lowering a kernel is Python's work, so threads cannot share it. `multiprocessing` will not do either: a fork is unsafe
once JAX has started, and a spawn runs the user's script again. A worker is only ever an offer of help. Whoever needs a
result that is not under way, or that failed, does the work itself, and so meets any error at first hand.
"""

import contextlib
import functools
import gc
import importlib
import io
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from multiprocessing.connection import Connection
from typing import Any

_MOST_WORKERS = 8
_IDLE_SECONDS = 30
_MOST_TASKS = 500
"""A worker's caches grow with each, so it is then replaced."""

# Without running jaxvae's `__init__`, which imports much that the kernels do not need.
_MAIN = """
import gc, importlib.util, sys
gc.disable()
sys.modules["jaxvae"] = importlib.util.module_from_spec(importlib.util.find_spec("jaxvae"))
from jaxvae.kernels.workers import serve
serve(int(sys.argv[1]), sys.argv[2:])
"""
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}


def count() -> int:
    """One for every two cores, since as many threads compile what they give. A few cores are better off with none."""
    chosen = os.environ.get("JAXVAE_WORKERS")
    if chosen:
        if not chosen.isdecimal():
            raise ValueError(f"JAXVAE_WORKERS={chosen!r} must be a number of processes; 0 starts none.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0))
    is_python = sys.executable and not getattr(sys, "frozen", False)
    return min(cores // 2, _MOST_WORKERS) if cores >= 4 and is_python else 0


def start(modules: Sequence[str]) -> None:
    """Has every worker get ready, by importing `modules`."""
    for worker in _team(count()).workers:
        worker.wake(modules)


class Offer(Future[Any]):
    def __init__(self, specialist: "_Worker | None") -> None:
        super().__init__()
        self._specialist = specialist

    def outcome(self) -> Any:
        """None if the caller has to do the work itself. It waits for what has begun, and for a worker that has kin."""
        if not (self._specialist and self._specialist.is_ready):
            self.cancel()
        with contextlib.suppress(CancelledError):
            return None if self.exception() else self.result()


def submit(task: Callable[[], Any], modules: Sequence[str], kin: Hashable = None) -> Offer:
    """Offers `task`, which needs `modules`, to a worker. Those of one `kin` go to the same, whose caches they share."""
    team = _team(count())
    worker = min(team.workers, key=lambda worker: worker.unfinished)
    worker = worker if kin is None else team.kin.setdefault(kin, worker)
    future = Offer(None if kin is None else worker)
    worker.tasks.put((future, task))
    worker.wake(modules)
    return future


def serve(descriptor: int, modules: Sequence[str]) -> None:
    """A worker's life. It ends with an error when the other end is closed."""
    connection = Connection(descriptor)
    for module in modules:
        with contextlib.suppress(ImportError):  # A task that needs it will fail.
            importlib.import_module(module)
    gc.freeze()
    connection.send(None)
    while True:
        message = connection.recv_bytes()
        try:
            connection.send((pickle.loads(message)(), None))
        except Exception as error:
            connection.send((None, repr(error)))
        gc.collect()
        gc.freeze()  # What has lasted is not looked through again.


class _Worker:
    """A queue of tasks. While it has some, a thread hands them to a process."""

    def __init__(self) -> None:
        self.tasks: queue.Queue[tuple[Future[Any], Callable[[], Any]]] = queue.Queue()
        self._is_awake, self.is_ready = threading.Lock(), False

    @property
    def unfinished(self) -> int:
        return self.tasks.unfinished_tasks

    def wake(self, modules: Sequence[str]) -> None:
        if self._is_awake.acquire(blocking=False):
            threading.Thread(target=self._run, args=(modules,), name="jaxvae-worker", daemon=True).start()

    def _run(self, modules: Sequence[str]) -> None:
        with contextlib.suppress(OSError, EOFError, queue.Empty), contextlib.ExitStack() as ending:
            ending.callback(self._rest)
            ours, theirs = map(ending.enter_context, multiprocessing.Pipe())
            process = ending.enter_context(_process(theirs.fileno(), modules))
            ending.callback(process.kill)
            theirs.close()
            ours.recv()
            self.is_ready = True
            for _ in range(_MOST_TASKS):
                self._hand_over(ours, *self.tasks.get(timeout=_IDLE_SECONDS))

    def _hand_over(self, connection: Connection, future: Future[Any], task: Callable[[], Any]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                connection.send_bytes(_pickled(task))
                value, fault = connection.recv()
                future.set_result(value) if fault is None else future.set_exception(RuntimeError(fault))
        except Exception as error:
            future.set_exception(error)
            if isinstance(error, OSError | EOFError):
                raise
        finally:
            self.tasks.task_done()

    def _rest(self) -> None:
        self.is_ready = False
        with contextlib.suppress(queue.Empty):
            while True:
                self.tasks.get_nowait()[0].cancel()
                self.tasks.task_done()
        self._is_awake.release()


class _Team:
    def __init__(self, size: int) -> None:
        self.workers = [_Worker() for _ in range(size)]
        self.kin: dict[Hashable, _Worker] = {}


_team = functools.cache(_Team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)  # A child has none of the threads.


def _process(descriptor: int, modules: Sequence[str]) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, str(descriptor), *modules],
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A decorated function, such as a Triton kernel, goes by its name like any other."""
        module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__name__", None)
        return name if isinstance(name, str) and getattr(module, name, None) is value else NotImplemented


def _pickled(value: Any) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(value)
    return data.getvalue()
