"""The videos and pictures under a folder, and their captions."""

import os
from pathlib import Path

import jax

from jaxvae.video import _pictures
from jaxvae.video._header import MAX_HEADER_BYTES
from jaxvae.video._paths import files_under
from jaxvae.video.caching._stamps import SourceFile

_SUFFIXES = (
    *_pictures.SUFFIXES,
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".nut", ".ivf", ".y4m", ".h264", ".hevc", ".mjpeg"),
    *(".heic", ".heif", ".jxl"),  # These cannot be read, and are listed so that nobody loses them unawares.
)


def is_named_like_a_picture(path: Path) -> bool:
    return path.suffix.lower() in _pictures.STILL_SUFFIXES


class Inputs:
    """A listing of a folder, without its hidden files.

    Attributes:
        media: The videos and pictures, told by their suffixes.
        strays: How many files are neither those, nor their captions, nor latents.
    """

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise ValueError(f"{folder} is a file, but cache takes a folder; `jaxvae encode` takes one clip")
        files = [path for path in files_under(folder) if path.suffix not in (".safetensors", ".latent")]
        self.folder = folder
        self.media = [path for path in files if path.suffix.lower() in _SUFFIXES]
        self._captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
        used = {self._caption_file(path) for path in self.media} - {None}
        self.strays = len(files) - len(self.media) - len(used)
        if not self.media:
            raise ValueError(f"{folder} holds no videos or pictures")

    @property
    def share(self) -> list[Path]:
        """This process's part of `media`. Each must find the same files."""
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
