"""Writes outputs so that they appear whole or not at all."""

import errno
import hashlib
import os
import platform
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT_PREFIX = ".jaxvae-"
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OutputExistsError(FileExistsError, ValueError):
    """Writing an output would destroy something that is not known to be its earlier version."""


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, folder: bool = False, follow_link: bool = True) -> Iterator[Path]:
    """Yields an empty file, or `folder`, which takes the place of `path` if the block ends without an error.

    The draft has the name of `path`, and lies in a hidden folder beside it, where renaming is atomic. The result has
    the permissions of what it replaces, or else the usual ones. A folder can replace only an empty one. Where `path` is
    a link, what it points at is replaced; without `follow_link`, the link itself.
    """
    target = Path(os.path.realpath(path) if follow_link else os.path.abspath(path))
    with (
        _naming_failures(path, target.parent),
        tempfile.TemporaryDirectory(".partial", f"{_machine_prefix()}{os.getpid()}-", target.parent) as hidden,
    ):
        draft = Path(hidden, target.name if folder else Path(path).name)
        (draft.mkdir if folder else draft.touch)()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        if not folder:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, target)


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts under a folder that killed processes of this machine left. Any others may be in use."""
    if os.name != "posix":  # Elsewhere, signal 0 does not ask whether a process exists.
        return
    prefix = _machine_prefix()
    for parent, folders, _ in os.walk(folder):
        for name in folders:
            process = name.removeprefix(prefix).partition("-")[0]
            if name.startswith(prefix) and process.isdecimal() and not _is_running(int(process)):
                shutil.rmtree(Path(parent, name), ignore_errors=True)


def _machine_prefix() -> str:
    """Returns how the names of drafts begin here. Containers on one host number their processes separately."""
    namespace = Path("/proc/self/ns/pid")
    machine = f"{platform.node()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return f"{_DRAFT_PREFIX}{hashlib.sha256(os.fsencode(machine)).hexdigest()[:8]}-"


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@contextmanager
def _naming_failures(path: str | os.PathLike[str], parent: Path) -> Iterator[None]:
    """Reports a failure to write a draft in `parent` under the output's name, which the caller knows."""
    try:
        yield
    except OSError as error:
        about_draft = str(parent / _DRAFT_PREFIX) in str(error.filename)
        if error.errno is None or not (about_draft or error.errno in _OUT_OF_ROOM):
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
