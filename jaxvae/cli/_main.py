"""Gathers the commands, and turns whatever stops one into a line and an exit status."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import jax
import platformdirs
import typer

from jaxvae.cli._cache import cache
from jaxvae.cli._coding import encode, roundtrip
from jaxvae.cli._convert import convert
from jaxvae.cli._decode import decode
from jaxvae.cli._demo import demo
from jaxvae.cli._doctor import doctor
from jaxvae.cli._evaluate import evaluate
from jaxvae.cli._finetune import finetune
from jaxvae.cli._options import expand_groups
from jaxvae.cli._plan import plan
from jaxvae.cli._report import note, one_line, say
from jaxvae.compilation import persistent_cache


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status.

    Args:
        arguments: The command line without the program's name; by default that in `sys.argv`.
    """
    app = typer.Typer(
        help="Video autoencoders in JAX: PyTorch's numbers, on one device or any mesh.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_global_options)
    for command in (demo, roundtrip, encode, decode, cache, evaluate, finetune, convert, plan, doctor):
        app.command()(expand_groups(command))
    try:
        with _unwinding_on_termination(), _warnings_as_notes():
            app(arguments, prog_name="jaxvae")
    except SystemExit as ending:
        return int(ending.code or 0)
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("JAXVAE_TRACEBACK"):
            raise
        say(one_line(error))
        return 1
    return 0


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Prints warnings as one-line notes, without the file and line that they come from."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        yield


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that drafts of outputs are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _global_options(
    context: typer.Context,
    compile_cache: Annotated[
        bool, typer.Option(envvar="JAXVAE_COMPILE_CACHE", help="Keep compiled programs in your cache folder.")
    ] = True,
) -> None:
    """Takes the options before a command's name. A cache that the user has set up for JAX stays where it is."""
    if not compile_cache:
        return
    context.with_resource(persistent_cache.exporting_steps())
    context.with_resource(persistent_cache.replacing_damaged_entries())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = platformdirs.user_cache_path("jaxvae", ensure_exists=True)
        except OSError as error:
            note(f"compiled programs will not be kept ({one_line(error)}); --no-compile-cache skips the attempt")
        else:
            context.with_resource(persistent_cache.caching_in(folder / "programs"))
