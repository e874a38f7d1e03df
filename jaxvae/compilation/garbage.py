"""Pauses Python's garbage collector while a model is traced and lowered, which makes millions of lasting objects."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_pausing = threading.Lock()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the collector off for the block, unless it is off already. Only one thread at a time holds the pause."""
    with contextlib.ExitStack() as stack:
        if _pausing.acquire(blocking=False):
            stack.callback(_pausing.release)
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
        yield
