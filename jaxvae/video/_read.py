"""Reads a video file, an image or a folder of frames, one frame at a time."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from jaxvae.video import _decode
from jaxvae.video._clip import DEFAULT_RATE, Clip
from jaxvae.video._paths import PathLike

_FRAME_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")


class VideoReader:
    """The frames of a video file, an image or a folder of images. Iterating gives `(height, width, 3)` uint8 RGB.

    Only one frame is held at a time, and each iteration starts from the beginning. A folder's images are taken in the
    natural order of their names, so `2.png` comes before `10.png`.

    Args:
        path: A file or a folder. It is never taken for an address or a pattern.
        rate: Frames per second, in place of the file's own. Folders and images, which have none, default to 25.

    Attributes:
        clip: The size and rate.
        expected_frames: The length as far as it can be told without decoding. Count the frames to be sure.
    """

    def __init__(self, path: PathLike, *, rate: int | Fraction | None = None) -> None:
        self.path = Path(path)
        is_folder = self.path.is_dir()
        self._files = _frame_files(self.path) if is_folder else [self.path]
        clip, packets = _decode.describe(self._files[0])
        if rate is None:
            rate = DEFAULT_RATE if is_folder else clip.rate
        self.clip: Clip = replace(clip, rate=as_rate(rate))
        self.expected_frames: int = len(self._files) if is_folder else packets

    def __iter__(self) -> Iterator[np.ndarray]:
        for file in self._files:
            for frame in _decode.frames(file):
                if frame.shape[:2] != (self.clip.height, self.clip.width):
                    raise ValueError(
                        f"{file} has a frame of height {frame.shape[0]} and width {frame.shape[1]}, after frames of "
                        f"height {self.clip.height} and width {self.clip.width}; scale them all to one size"
                    )
                yield frame


def read_video(path: PathLike) -> tuple[np.ndarray, Fraction]:
    """A whole clip as `(time, height, width, 3)` float32 in [-1, 1], and its frames per second."""
    reader = VideoReader(path)
    return np.stack(list(reader)) / np.float32(127.5) - 1, reader.clip.rate


def as_rate(rate: float | Fraction) -> Fraction:
    """A number of frames per second as a fraction with small terms, where it is not a fraction already."""
    return rate if isinstance(rate, Fraction) else Fraction(rate).limit_denominator(1001)


def _frame_files(folder: Path) -> list[Path]:
    files = [f for f in folder.iterdir() if f.suffix.lower() in _FRAME_SUFFIXES and not f.name.startswith(".")]
    if not files:
        raise ValueError(f"{folder} holds no images; frames must end in one of {', '.join(_FRAME_SUFFIXES)}")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", file.stem)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
