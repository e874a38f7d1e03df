"""Writes a video file, a picture or a folder of frames, a few frames at a time."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Num

from jaxvae.video._clip import DEFAULT_RATE, Clip, as_rate
from jaxvae.video._read import Excerpt, VideoReader
from jaxvae.video.paths import PathLike
from jaxvae.video.sinks import check_holds, check_target, holds_alpha, open_sink, to_uint8

Frames = Num[ArrayLike, "time height width channels"]

_OVERSHOOT = 4  # A decoder's output passes 1 a little. Floats beyond this, with none below 0, are levels up to 255.


@contextmanager
def video_writer(
    path: PathLike, clip: Clip, *, alpha: bool = False, audio: VideoReader | None = None
) -> Iterator[Callable[[Frames], None]]:
    """Yields a function that appends `(time, height, width, 3)` frames: uint8, or floats in [-1, 1].

    The array may be refilled as soon as the function returns. The output appears when the block ends. After an error
    or an interruption, `path` is as it was before. Whatever the format cannot hold is named in a warning.

    Args:
        path: The suffix chooses the format: `.mp4`, `.m4v` and `.mov` (H.264), `.webm` (VP9), `.mkv` (lossless FFV1),
            `.gif`, `.png` or `.jpg` (one frame), or none for a folder of PNGs.
        clip: The size and rate.
        alpha: The frames are RGBA. A `.mov` is then ProRes 4444.
        audio: A reader whose sound, if it has any, is kept from its first frame for as long as the frames last.
    """
    path, written, warned = Path(path), 0, set()
    check_target(path, 1, clip.rate)
    shape = (clip.height, clip.width, 4 if alpha else 3)
    drops_alpha = alpha and not holds_alpha(path)

    def warn_once(message: str) -> None:
        if message not in warned:
            warned.add(message)
            warnings.warn(message, stacklevel=3)

    def write(frames: Frames) -> None:
        nonlocal written
        pixels = np.asarray(frames)
        if pixels.shape[1:] != shape:
            hint = "; pass alpha=True for RGBA" if pixels.shape[-1:] == (4,) and not alpha else ""
            raise ValueError(f"frames must be (time, {', '.join(map(str, shape))}); got {pixels.shape}{hint}")
        check_holds(path, written + len(pixels))
        for frame in pixels:
            levels = to_uint8(frame, f"frame {written}")
            if frame.dtype != np.uint8 and frame.max() > _OVERSHOOT and frame.min() >= 0:
                warn_once(f"the floats for {path} seem to run from 0 to 255, but white is 1; pass x / 127.5 - 1")
            if drops_alpha and levels[..., 3].min() < 255:
                warn_once(f"alpha is dropped, because {path} cannot hold it; write .png, .mov, .webm or .mkv")
            sink(np.array(levels[..., :3] if drops_alpha else levels, order="C"))  # A copy, which an encoder may keep.
            written += 1

    with open_sink(path, clip, alpha, _sound_of(audio)) as sink:
        yield write
        if written == 0:
            raise ValueError(f"there are no frames to write to {path}")


def write_video(path: PathLike, frames: Frames, rate: float | Fraction = DEFAULT_RATE) -> None:
    """Writes a whole clip of RGB or RGBA frames, as `video_writer` does."""
    pixels = np.asarray(frames)
    if pixels.ndim != 4 or pixels.shape[-1] not in (3, 4):
        raise ValueError(f"frames must be (time, height, width, 3 or 4), with no batch axis; got {pixels.shape}")
    _, height, width, channels = pixels.shape
    with video_writer(path, Clip(height, width, as_rate(rate)), alpha=channels == 4) as write:
        write(pixels)


def _sound_of(reader: VideoReader | None) -> Excerpt | None:
    if reader is None or not reader.has_audio:
        return None
    excerpt = reader._excerpt
    if excerpt.rate not in (None, excerpt.source.clip.rate):
        warnings.warn("the audio is dropped, because another rate changes the clip's speed", stacklevel=4)
        return None
    return excerpt
