"""Lists the videos and pictures under a folder, with their captions."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

import jax

from jaxvae.video import _pictures
from jaxvae.video._header import MAX_HEADER_BYTES
from jaxvae.video._paths import check_input, files_under

_SUFFIXES = (
    *_pictures.SUFFIXES,
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".nut", ".ivf", ".y4m", ".h264", ".hevc", ".mjpeg"),
    *_pictures.UNSUPPORTED_SUFFIXES,  # These cannot be read, and are listed so that nobody loses them unawares.
)


@dataclasses.dataclass
class SourceFile:
    """A video or picture as a run finds it. `name` is its path below the folder."""

    path: Path
    name: str
    status: os.stat_result
    caption: str
    _data: str = ""

    def contents(self, version: str, caption: str | None = None) -> str:
        """Returns the digest for `Provenance.contents`, with its own caption or with another."""
        caption = self.caption if caption is None else caption
        return digest(version, self.status.st_size, self.status.st_mtime_ns, caption)

    def data(self) -> str:
        """Returns the digest for `Provenance.data`. The first call reads the whole file."""
        if not self._data:
            check_input(self.path)
            with self.path.open("rb") as file:
                self._data = digest(hashlib.file_digest(file, "sha256").hexdigest(), self.caption)
        return self._data


class SourceFolder:
    """A listing of a folder, without its hidden files. Given a file, it lists that alone, whatever its suffix.

    Attributes:
        media: The videos and pictures, told by their suffixes.
        ignored: How many files are neither those, nor their captions, nor latents.
    """

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            files, self.folder, self.media = [folder], folder.parent, [folder]
        else:
            files = [path for path in files_under(folder) if path.suffix not in (".safetensors", ".latent")]
            self.folder, self.media = folder, [path for path in files if path.suffix.lower() in _SUFFIXES]
        self._captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
        used = {self._caption_file(path) for path in self.media} - {None}
        self.ignored = len(files) - len(self.media) - len(used)
        if not self.media:
            raise ValueError(f"{folder} holds no videos or pictures")

    @property
    def holds_only_pictures(self) -> bool:
        return all(map(_pictures.is_still_picture, self.media))

    @property
    def shard(self) -> list[Path]:
        """This process's part of `media`. Every process must find the same files."""
        return self.media[jax.process_index() :: jax.process_count()]

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def open(self, path: Path) -> SourceFile:
        return SourceFile(path, self.name(path), path.stat(), self._caption(path))

    def is_gone(self, name: str) -> bool:
        """Tells whether a source is known to have been removed.

        That is not known behind a dangling link, in a folder that cannot be read, or in an empty folder, since a disk
        that is not mounted looks like one of those.
        """
        path = self.folder / name
        nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
        try:
            return nearest != path and os.access(nearest, os.X_OK) and any(nearest.iterdir())
        except OSError:
            return False

    def _caption_file(self, path: Path) -> Path | None:
        """Returns `cat.png.txt` for `cat.png`, or else `cat.txt`, which other sources may share."""
        return self._captions.get(path) or self._captions.get(path.with_suffix(""))

    def _caption(self, path: Path) -> str:
        if (file := self._caption_file(path)) is None:
            return ""
        if file.stat().st_size > MAX_HEADER_BYTES or not file.is_file():
            raise ValueError(f"{file} must be a regular file of at most {MAX_HEADER_BYTES} bytes to be a caption")
        try:
            return file.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def reason_for_skipping(path: Path, error: Exception) -> str:
    return f"{error.filename or path}: {error.strerror}" if isinstance(error, OSError) else str(error)


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
