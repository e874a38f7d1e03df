"""Writes a video file, an image or a folder of frames, a few frames at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxvae.video._clip import DEFAULT_RATE, Clip
from jaxvae.video._encode import check_holds, open_sink
from jaxvae.video._paths import PathLike
from jaxvae.video._read import as_rate


@contextmanager
def video_writer(path: PathLike, clip: Clip) -> Iterator[Callable[[ArrayLike], None]]:
    """Yields a function that appends `(time, height, width, 3)` frames: uint8, or floats in [-1, 1].

    The output appears when the block ends. After an error or an interruption, `path` is as it was before.

    Args:
        path: The suffix chooses the format: `.mp4`, `.m4v` and `.mov` (H.264), `.webm` (VP9), `.mkv` (lossless FFV1),
            `.png` or `.jpg` (one frame), or none for a folder of PNGs.
        clip: The size and rate.
    """
    path, written = Path(path), 0

    def write(frames: ArrayLike) -> None:
        nonlocal written
        pixels = np.asarray(frames)
        if pixels.shape[1:] != (clip.height, clip.width, 3):
            raise ValueError(f"frames must be (time, {clip.height}, {clip.width}, 3); got {pixels.shape}")
        check_holds(path, written + len(pixels))
        for frame in pixels:
            sink(to_uint8(frame, f"frame {written}"))
            written += 1

    with open_sink(path, clip) as sink:
        yield write
        if written == 0:
            raise ValueError(f"there are no frames to write to {path}")


def write_video(path: PathLike, frames: ArrayLike, rate: float | Fraction = DEFAULT_RATE) -> None:
    """Writes a whole `(time, height, width, 3)` clip, as `video_writer` does."""
    pixels = np.asarray(frames)
    if pixels.ndim != 4 or pixels.shape[-1] != 3:
        raise ValueError(f"frames must be (time, height, width, 3), with no batch axis; got {pixels.shape}")
    with video_writer(path, Clip(pixels.shape[1], pixels.shape[2], as_rate(rate))) as write:
        write(pixels)


def to_uint8(frame: np.ndarray, name: str) -> np.ndarray:
    """Pixels as 8-bit levels. `name` says which they are if they have none."""
    if frame.dtype == np.uint8:
        return frame
    if frame.dtype.kind in "iub":
        raise ValueError(f"frames must be uint8, or floats in [-1, 1]; got {frame.dtype}")
    values = frame.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinite values, which would show as black")
    return np.rint((np.clip(values, -1, 1) + 1) * 127.5).astype(np.uint8)
