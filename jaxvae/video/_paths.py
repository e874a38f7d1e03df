"""Checks on input paths, and outputs that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")


def check_input(path: Path) -> None:
    """Refuses anything but a regular file with something in it. A pipe would block, and cannot be read twice."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")


def check_distinct(source: Path, target: Path) -> None:
    """Refuses an output that is the input under any name, or one of the files of an input folder."""
    if not (source.exists() and target.exists()):
        return
    if source.samefile(target) or (source.is_dir() and target.is_file() and source.samefile(target.resolve().parent)):
        raise ValueError(f"writing {target} would overwrite the input {source}; choose another output")


def check_output(path: Path) -> Path:
    """The real location of a file that can be made or replaced."""
    target = _resolve_output(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a regular file; choose another output")
    return target


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose contents replace `path` if the block ends without an error.

    Where the file system allows it the draft has no name, so not even SIGKILL leaves anything behind. Elsewhere it is a
    hidden file beside `path`.
    """
    target = check_output(path)
    hidden = _hidden_sibling(target)
    with naming_failures(path, target.parent):
        nameless = _open_nameless(target.parent)
        descriptor = os.open(hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666) if nameless is None else nameless
        try:
            try:
                yield hidden if nameless is None else _DESCRIPTORS / str(descriptor)
                os.fsync(descriptor)
                if nameless is not None:
                    _give_name(descriptor, hidden)
            finally:
                os.close(descriptor)
            with suppress(OSError):  # No earlier file, or a file system without modes.
                shutil.copymode(target, hidden)
            os.replace(hidden, target)
        finally:
            hidden.unlink(missing_ok=True)


def check_new_folder(path: Path) -> Path:
    """The real location of a folder that can be made without destroying anything."""
    target = _resolve_output(path)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ValueError(f"{path} exists and is not an empty folder; choose another output")
    return target


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder that becomes `path` if the block ends without an error."""
    target = check_new_folder(path)
    hidden = _hidden_sibling(target)
    with naming_failures(path, target.parent):
        hidden.mkdir()
        try:
            yield hidden
            if target.exists():
                target.rmdir()
            hidden.rename(target)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _resolve_output(path: Path) -> Path:
    """Follows links, so that writing to one changes the file that it points at."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder for the output", str(path.parent))
    return target


def _hidden_sibling(target: Path) -> Path:
    return target.with_name(f".jaxvae-{secrets.token_hex(6)}.partial")


def _open_nameless(folder: Path) -> int | None:
    """A descriptor of a new file in `folder` that has no name yet, or None where there are no such files."""
    if not hasattr(os, "O_TMPFILE") or not _DESCRIPTORS.is_dir():
        return None
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    except OSError:
        return None


def _give_name(descriptor: int, name: Path) -> None:
    draft = _DESCRIPTORS / str(descriptor)
    try:
        # Python follows the link only if it calls linkat, and calls linkat only if given a folder's descriptor.
        os.link(draft, name, src_dir_fd=descriptor, follow_symlinks=True)
    except OSError:
        shutil.copyfile(draft, name)


@contextmanager
def naming_failures(path: Path, folder: Path) -> Iterator[None]:
    """Reports a failure to write under the output's name, since the draft's means nothing to the caller."""
    try:
        yield
    except OSError as error:
        name = str(error.filename or "")
        about_draft = str(_DESCRIPTORS) in name or str(folder / ".jaxvae-") in name
        if error.errno is None or not (about_draft or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
