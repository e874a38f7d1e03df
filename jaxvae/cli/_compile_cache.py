"""Keeps the commands' compiled programs between runs. The library itself changes no JAX setting."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import jax
import platformdirs
import typer
from jax.experimental.compilation_cache import compilation_cache

from jaxvae.cli._report import note, one_line
from jaxvae.models.traces import keeping_traces

PROGRAM_BYTES = 2**30
KERNEL_BYTES = 2**28


def options(
    context: typer.Context,
    compile_cache: Annotated[
        bool, typer.Option(envvar="JAXVAE_COMPILE_CACHE", help="Keep compiled programs in your cache folder.")
    ] = True,
) -> None:
    """Those that come before a command's name. A cache that the user has set up for JAX is left as it is."""
    if compile_cache:
        context.with_resource(keeping_traces())
    if compile_cache and jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = platformdirs.user_cache_path("jaxvae", ensure_exists=True)
        except OSError as error:
            note(f"compiled programs will not be kept ({one_line(error)}); --no-compile-cache skips the attempt")
        else:
            context.with_resource(_caching_in(folder / "programs"))


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """`main` may be called from a longer program, whose settings come back afterwards."""
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": PROGRAM_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # A run has several small ones, which add up.
    }
    theirs = {name: jax.config.values[name] for name in ours}
    _apply(ours)
    try:
        yield
    finally:
        _apply(theirs)
        _trim(folder / "jaxvae")


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _trim(kernels: Path) -> None:
    """JAX's limit does not count the lowered kernels and steps that lie beside its programs. The oldest go first."""
    with suppress(OSError):  # Another command may be at the same work.
        files = sorted((path for path in kernels.glob("*") if path.is_file()), key=lambda path: -path.stat().st_mtime)
        for path, total in zip(files, itertools.accumulate(path.stat().st_size for path in files), strict=True):
            if total > KERNEL_BYTES:
                path.unlink()
