"""Finds files, checks the paths of inputs and outputs, and decides which existing file an output may replace."""

import dataclasses
import errno
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from natsort import natsorted, ns

from jaxvae.files import OutputExistsError

PathLike = str | os.PathLike[str]


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts `2.png` before `10.png`. Names that are equal as numbers keep the order of their text."""
    return natsorted(sorted(paths), alg=ns.PATH)


def files_under(folder: Path, _parents: tuple[Path, ...] = ()) -> list[Path]:
    """Returns the files at any depth that are not hidden, in natural order. Links are followed, but not in a circle."""
    real, files = folder.resolve(), []
    if real not in _parents:
        for path in in_natural_order(path for path in folder.iterdir() if not path.name.startswith(".")):
            is_open_folder = path.is_dir() and os.access(path, os.R_OK | os.X_OK)  # Unlike a disk's lost+found.
            files += files_under(path, (*_parents, real)) if is_open_folder else [path]
    return files


def check_input(path: Path) -> None:
    """Refuses anything but a regular file with something in it. A pipe would block, and cannot be read twice."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")


def check_not_an_input(target: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that is one of `inputs`, under any name."""
    if not target.exists():
        return
    for source in inputs:
        if source.exists() and source.samefile(target):
            raise ValueError(f"writing {target} would overwrite the input {source}; choose another output")


def check_output(path: Path) -> None:
    """Refuses a place where a file cannot be made or replaced."""
    _check_parent(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a regular file; choose another output")


def check_new_folder(path: Path) -> None:
    """Refuses a place where a folder cannot be made without destroying something."""
    _check_parent(path)
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise ValueError(f"{path} exists and is not an empty folder; choose another output")


def _check_parent(path: Path) -> None:
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder for the output", str(path.parent))


_HEAD_BYTES = 64 << 20  # An MP4 keeps the tag after its index, which grows with its length.
_TAIL_BYTES = 256  # A GIF keeps it at its end.


@dataclasses.dataclass(frozen=True)
class OverwriteGuard:
    """Lets an output replace only an earlier output of the same origin, which is known by a tag in its metadata.

    Attributes:
        origin: What the output is made from. The commands give the real path of their input.
        overwrite: Whether it may also replace a file that has another origin, or that jaxvae did not write.
    """

    origin: str = ""
    overwrite: bool = False

    @property
    def tag(self) -> str:
        """The text that goes into the output's metadata. It is a digest, so it gives no path away."""
        return f"jaxvae {hashlib.sha256(os.fsencode(self.origin)).hexdigest()[:32]}"

    def check(self, path: Path) -> None:
        """Refuses a path at which a file cannot be made, or at which it would replace a file without this tag."""
        check_output(path)
        if self.overwrite or not path.exists() or path.stat().st_size == 0:
            return
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            if self.tag.encode() in head or self.tag.encode() in file.read():
                return
        made = f"an earlier output from {self.origin}" if self.origin else "an earlier output of this function"
        raise OutputExistsError(
            f"{path} exists, and is not {made}; choose another output, or replace it with --overwrite "
            "(overwrite=True in Python)"
        )
