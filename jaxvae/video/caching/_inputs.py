"""The videos and pictures under a folder, and their captions."""

from pathlib import Path

import jax

from jaxvae.video import _pictures
from jaxvae.video.paths import files_under

_SUFFIXES = (
    *_pictures.SUFFIXES,
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".nut", ".ivf", ".y4m", ".h264", ".hevc", ".mjpeg"),
    *(".heic", ".heif"),  # These cannot be read, and are listed so that nobody loses them unawares.
)


class Inputs:
    """A listing of a folder, without its hidden files.

    Attributes:
        media: The videos and pictures, told by their suffixes.
        strays: How many files are neither those, nor text, nor latents.
    """

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise ValueError(f"{folder} is a file, but cache takes a folder; `jaxvae encode` takes one clip")
        files = [path for path in files_under(folder) if path.suffix not in (".safetensors", ".latent")]
        self.folder = folder
        self.media = [path for path in files if path.suffix.lower() in _SUFFIXES]
        self._captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
        self.strays = len(files) - len(self.media) - len(self._captions)
        if not self.media:
            raise ValueError(f"{folder} holds no videos or pictures")

    @property
    def share(self) -> list[Path]:
        """This process's part of `media`. Each must find the same files."""
        return self.media[jax.process_index() :: jax.process_count()]

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def caption(self, path: Path) -> str:
        """The text of the `.txt` file with the same stem, or "" if there is none."""
        file = self._captions.get(path.with_suffix(""))
        try:
            return "" if file is None else file.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
