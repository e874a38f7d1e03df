"""Writes a video file, a picture or a folder of frames, a few frames at a time."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Num

from jaxvae.video._appearance import on_white
from jaxvae.video._clip import DEFAULT_RATE, Clip, as_rate
from jaxvae.video._paths import OverwriteGuard, PathLike
from jaxvae.video._read import Excerpt, VideoReader
from jaxvae.video._sinks import check_holds, check_target, holds_alpha, open_sink, to_uint8

Frames = Num[ArrayLike, "time height width channels"]

_OVERSHOOT = 4  # A decoder's output passes 1 a little. Floats beyond this, with none below 0, are levels up to 255.


@contextmanager
def video_writer(
    path: PathLike,
    clip: Clip,
    *,
    alpha: bool = False,
    audio: VideoReader | None = None,
    origin: str = "",
    overwrite: bool = False,
) -> Iterator[Callable[[Frames], None]]:
    """Yields a function that appends `(time, height, width, 3)` frames: uint8, or floats in [-1, 1].

    The array may be refilled as soon as the function returns. The output appears when the block ends. After an error
    or an interruption, `path` is as it was before. Sound or alpha that the format cannot hold is named in a warning.

    Args:
        path: The suffix chooses the format: `.mp4`, `.m4v` and `.mov` (H.264), `.webm` (VP9), `.mkv` (lossless FFV1),
            `.gif`, `.png` or `.jpg` (one frame), or none for a folder of PNGs.
        clip: The size and rate.
        alpha: The frames are RGBA. A `.mov` is then ProRes 4444.
        audio: A reader whose sound, if it has any, is kept from its first frame for as long as the frames last.
        origin: Any text that names what the frames are made from, such as their source's path. An existing file is
            replaced only if it is empty, or if jaxvae wrote it with the same origin.
        overwrite: Replaces any other file too.
    """
    path, written, has_warned = Path(path), 0, False
    guard = OverwriteGuard(origin, overwrite)
    check_target(path, 1, clip.rate, guard)
    shape = (clip.height, clip.width, 4 if alpha else 3)
    drops_alpha = alpha and not holds_alpha(path)

    def write(frames: Frames) -> None:
        nonlocal written, has_warned
        pixels = np.asarray(frames)
        if pixels.shape[1:] != shape:
            hint = "; pass alpha=True for RGBA" if pixels.shape[-1:] == (4,) and not alpha else ""
            raise ValueError(f"frames must be (time, {', '.join(map(str, shape))}); got {pixels.shape}{hint}")
        check_holds(path, written + len(pixels))
        for frame in pixels:
            levels = to_uint8(frame, f"frame {written}")
            if frame.dtype != np.uint8 and frame.max() > _OVERSHOOT and frame.min() >= 0:
                raise ValueError(
                    f"frame {written} has floats up to {frame.max():g} and none below 0, but black is -1 and white is "
                    "1; pass uint8, or x / 127.5 - 1"
                )
            if drops_alpha and not has_warned and levels[..., 3].min() < 255:
                advice, has_warned = "write .png, .mov, .webm or .mkv to keep it", True
                warnings.warn(f"alpha is put on white, because {path} cannot hold it; {advice}", stacklevel=2)
            levels = np.array(levels, order="C")  # A copy, which an encoder may keep.
            sink(on_white(levels) if drops_alpha else levels)
            written += 1

    with open_sink(path, clip, alpha, _sound_of(audio), guard) as sink:
        yield write
        if written == 0:
            raise ValueError(f"there are no frames to write to {path}")


def write_video(
    path: PathLike, frames: Frames, rate: float | Fraction = DEFAULT_RATE, *, overwrite: bool = False
) -> None:
    """Writes a whole clip, which appears atomically.

    Args:
        path: The suffix chooses the format, as for `video_writer`.
        frames: RGB or RGBA frames, `(time, height, width, 3 or 4)`, as uint8 or as floats in [-1, 1].
        rate: Frames per second.
        overwrite: Replaces an existing file that this function did not write.
    """
    pixels = np.asarray(frames)
    if pixels.ndim != 4 or pixels.shape[-1] not in (3, 4):
        raise ValueError(f"frames must be (time, height, width, 3 or 4), with no batch axis; got {pixels.shape}")
    _, height, width, channels = pixels.shape
    with video_writer(path, Clip(height, width, as_rate(rate)), alpha=channels == 4, overwrite=overwrite) as write:
        write(pixels)


def _sound_of(reader: VideoReader | None) -> Excerpt | None:
    if reader is None or not reader.has_audio:
        return None
    excerpt = reader._excerpt
    if excerpt.rate not in (None, excerpt.source.clip.rate):
        warnings.warn("the audio is dropped, because another rate changes the clip's speed", stacklevel=4)
        return None
    return excerpt
