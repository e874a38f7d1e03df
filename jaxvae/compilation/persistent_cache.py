"""Sets up JAX's persistent cache for the commands. The library itself changes no JAX setting."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxvae.compilation import export_cache

PROGRAM_BYTES = 2**30
EXPORT_BYTES = 2**28

_DAMAGED_ENTRY = "Error reading persistent compilation cache entry"
_exporting_steps = threading.Event()


@contextlib.contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Keeps compiled programs in `folder`, within a size limit, and restores the caller's settings afterwards."""
    ours: dict[str, object] = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": PROGRAM_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # A run has several small programs, which add up.
    }
    theirs = {name: jax.config.values[name] for name in ours}
    _apply(ours)
    try:
        yield
    finally:
        export_cache.trim(EXPORT_BYTES)
        _apply(theirs)


@contextlib.contextmanager
def replacing_damaged_entries() -> Iterator[None]:
    """Deletes an entry that JAX cannot read, so that it is written again. JAX would warn of it in every run.

    JAX's warning names the program but not the file, so all entries for programs of that name go.
    """
    with warnings.catch_warnings():
        show = warnings.showwarning

        def delete_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if not str(message).startswith(_DAMAGED_ENTRY):
                return show(message, *args, **kwargs)
            program = str(message).split("'")[1]
            for path in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{program}-*"):
                with contextlib.suppress(OSError):
                    path.unlink()

        warnings.filterwarnings("always", _DAMAGED_ENTRY)
        warnings.showwarning = delete_or_show
        yield


@contextlib.contextmanager
def exporting_steps() -> Iterator[None]:
    """Keeps whole steps of a model in the export cache, on all threads, so that a warm command has nothing to trace.

    This suits the commands alone. Their models follow from a config and from jaxvae's source, which a key can stand
    for, whereas a library's caller may have put any code into a layer.
    """
    _exporting_steps.set()
    try:
        yield
    finally:
        _exporting_steps.clear()


def are_steps_exported() -> bool:
    return _exporting_steps.is_set() and export_cache.folder() is not None


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
