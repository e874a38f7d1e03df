"""Gathers the commands, and turns whatever stops one into a line and an exit status."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from jaxvae.cli import _compile_cache
from jaxvae.cli._cache import cache
from jaxvae.cli._coding import encode, roundtrip
from jaxvae.cli._convert import convert
from jaxvae.cli._decode import decode
from jaxvae.cli._demo import demo
from jaxvae.cli._doctor import doctor
from jaxvae.cli._options import expand_groups
from jaxvae.cli._plan import plan
from jaxvae.cli._report import note, one_line, say


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status."""
    app = typer.Typer(
        help="Video autoencoders in JAX: PyTorch's numbers, on one device or any mesh.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_compile_cache.options)
    for command in (demo, roundtrip, encode, decode, cache, convert, plan, doctor):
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
    """A user has no use for the file and line that a warning comes from."""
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
