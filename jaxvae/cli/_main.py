"""Gathers the commands, and turns whatever stops one into a line and an exit status."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from jaxvae.cli._coding import decode, encode, roundtrip
from jaxvae.cli._convert import convert
from jaxvae.cli._demo import demo
from jaxvae.cli._options import expand_groups
from jaxvae.cli._plan import plan


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status."""
    app = typer.Typer(
        help="Video autoencoders in JAX: PyTorch's numbers, on one device or any mesh.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (demo, roundtrip, encode, decode, convert, plan):
        app.command()(expand_groups(command))
    try:
        with _unwinding_on_termination():
            app(arguments, prog_name="jaxvae")
    except SystemExit as ending:
        return int(ending.code or 0)
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("JAXVAE_TRACEBACK"):
            raise
        print(f"jaxvae: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    return " ".join(message.splitlines())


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
