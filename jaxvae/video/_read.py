"""Reads a video file, a picture or a folder of frames, one frame at a time."""

import functools
import math
import numbers
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from jaxtyping import Float32, UInt8
from PIL import Image

from jaxvae.video._appearance import on_white
from jaxvae.video._clip import Clip, Timeline, as_rate, check_size, round_half_up
from jaxvae.video._filters import ACCURATE, TRANSPOSE, filtered
from jaxvae.video._paths import PathLike, check_input
from jaxvae.video._pictures import Pictures, is_picture
from jaxvae.video._threads import prefetch
from jaxvae.video._video_file import VideoFile

MediaSource = VideoFile | Pictures

_DECODED_AHEAD = 4  # frames

_SCALER = Interpolation.BICUBIC | ACCURATE


def open_source(path: Path) -> MediaSource:
    if path.is_dir():
        return Pictures(path)
    check_input(path)
    return Pictures(path) if is_picture(path) else VideoFile(path)


@dataclass(frozen=True)
class Excerpt:
    """A part of a source, at some size and rate. `VideoReader` explains the fields; `first` is a frame's index."""

    source: MediaSource
    first: int = 0
    frames: int | None = None
    size: tuple[int, int] | None = None
    fps: Fraction | None = None
    rate: Fraction | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            what = f"{self.source.path}: scaled to cover the size asked for, a picture"
            check_size(*_covering(self.source.clip, self.size), what)

    @property
    def timeline(self) -> Timeline:
        timeline = self.source.timeline
        return timeline if self.rate is None else Timeline.even(len(timeline), self.rate)

    @property
    def clip(self) -> Clip:
        clip = replace(self.source.clip, rate=self.fps or self.rate or self.source.clip.rate)
        if self.size is None:
            return clip
        return replace(clip, height=self.size[0], width=self.size[1], pixel_aspect=Fraction(1))

    @property
    def expected_frames(self) -> int:
        count = len(self.source.timeline) - self.first
        if self.fps is not None and count > 1:
            seconds = self.timeline.seconds(len(self.timeline)) - self.timeline.seconds(self.first)
            count = max(round_half_up(seconds * self.fps), 1)
        return min(count, self.frames or count)

    def read(self, *, alpha: bool, threads: int = 0) -> Generator[np.ndarray]:
        """Yields the frames in 8-bit RGB or RGBA. `threads=0` takes every core, and 1 decodes in the calling thread."""
        limit, resampling, source = self.frames, [], self.source
        if self.fps is not None and replace(self, frames=None).expected_frames == 1:
            limit = 1  # The filter would repeat a still picture, and give nothing for less than half a frame.
        elif self.fps is not None:
            resampling = [("fps", f"fps={self.fps}")]
        with (
            closing(self._stored_frames(threads)) as frames,
            nullcontext(frames) if threads == 1 else prefetch(frames, _DECODED_AHEAD) as stored,
        ):
            chosen = islice(filtered(stored, resampling, self.timeline.unit, threads=1), limit)
            frame = None
            try:
                for frame in _in_rgb(chosen, source, self.size, alpha=alpha, threads=threads):
                    yield frame.to_ndarray()
            except av.FFmpegError as error:
                raise ValueError(f"{source.path} cannot be converted to RGB: FFmpeg says {error.strerror!r}") from error
            if frame is None:
                raise ValueError(f"{source.path} has no frame that can be decoded")

    def _stored_frames(self, threads: int) -> Generator[av.VideoFrame]:
        """Yields the source's frames as they are stored, with times that start from zero."""
        start = int(self.source.timeline.ticks[self.first])
        with closing(self.source.frames(self.first, threads=threads)) as frames:
            for index, frame in enumerate(frames):
                if self.rate is None and frame.pts is not None:
                    frame.pts -= start
                else:
                    frame.pts, frame.duration = index, 1
                yield frame


class VideoReader:
    """Reads a video file, a picture or a folder of pictures. Iterating gives `(height, width, 3)` uint8 RGB frames.

    Only a few frames are held at a time, and each iteration starts afresh. A folder's pictures are taken in the natural
    order of their names, so `2.png` comes before `10.png`.

    Args:
        path: A file or a folder. It is never taken for an address or a pattern.
        rate: Frames per second, in place of the file's own: the same frames at another speed. Folders and still
            pictures, which have none, default to 25.
        start: The seconds to skip.
        frames: The most frames to give.
        size: `(height, width)`. The picture is scaled, keeping its shape, until it covers this, and its middle is kept.
        fps: Frames per second to resample to, by dropping and repeating frames: other frames at the same speed.
        alpha: Gives RGBA, which is opaque for a source without alpha. Otherwise transparency is put on white.

    Attributes:
        clip: The size and rate of the frames that it gives.
        expected_frames: Their number, as far as it can be told without decoding. Count them to be sure.
        has_audio: Whether the file has sound, which `video_writer` can take from this reader.
        files: The files that it reads.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        rate: float | Fraction | None = None,
        start: float | Fraction = 0,
        frames: int | None = None,
        size: tuple[int, int] | None = None,
        fps: float | Fraction | None = None,
        alpha: bool = False,
    ) -> None:
        check_selection(start, frames, size)
        rate = None if rate is None else as_rate(rate)
        fps = None if fps is None else as_rate(fps, "fps")
        size = None if size is None else (int(size[0]), int(size[1]))
        self.path, self.alpha = Path(path), alpha
        whole = Excerpt(open_source(self.path), 0, frames, size, fps, rate)
        timeline = whole.timeline
        self._excerpt = replace(whole, first=timeline.index_at(Fraction(float(start))))
        if self._excerpt.first >= len(timeline):
            last = float(timeline.seconds(len(timeline) - 1))
            raise ValueError(
                f"{path} has no frame from {float(start):g} s on: its last is at {last:g} s; start earlier"
            )
        self.clip: Clip = self._excerpt.clip
        self.expected_frames: int = self._excerpt.expected_frames
        self.has_audio: bool = whole.source.has_audio
        self.files: list[Path] = whole.source.files

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "height width channels"]]:
        return self._excerpt.read(alpha=self.alpha)


def read_video(
    path: PathLike,
    *,
    start: float | Fraction = 0,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | Fraction | None = None,
    alpha: bool = False,
) -> tuple[Float32[np.ndarray, "time height width channels"], Fraction]:
    """Reads a whole clip into memory.

    Args:
        path: A video file, a picture or a folder of pictures.
        start: The seconds to skip.
        frames: The most frames to read.
        size: `(height, width)`. The picture is scaled, keeping its shape, until it covers this, and its middle is kept.
        fps: Frames per second to resample to, by dropping and repeating frames.
        alpha: Gives RGBA. Otherwise transparency is put on white.

    Returns:
        The frames, as `(time, height, width, channels)` float32 in [-1, 1], and their number per second.
    """
    reader = VideoReader(path, start=start, frames=frames, size=size, fps=fps, alpha=alpha)
    return np.stack(list(reader)) / np.float32(127.5) - 1, reader.clip.rate


def check_selection(start: float | Fraction, frames: int | None, size: tuple[int, int] | None) -> None:
    if not (isinstance(start, numbers.Real) and 0 <= start < math.inf):
        raise ValueError(f"start={start!r} must be a number of seconds, at least 0")
    if frames is not None and not (isinstance(frames, numbers.Integral) and frames >= 1):
        raise ValueError(f"frames={frames!r} must be a whole number, at least 1")
    if size is not None:
        if np.shape(size) != (2,) or not all(isinstance(side, numbers.Integral) for side in size):
            raise ValueError(f"size={size!r} must be (height, width) in whole pixels, like (480, 832)")
        check_size(*size)


def _in_rgb(
    frames: Iterable[av.VideoFrame], source: MediaSource, size: tuple[int, int] | None, *, alpha: bool, threads: int
) -> Iterator[av.VideoFrame]:
    """Yields a clip's frames in RGB, or with `alpha` in RGBA. With `size`, they cover it and its middle is kept.

    Frames that have transparency are put on white, or else weighted by their alpha, before they are
    scaled. Otherwise the colours of transparent pixels would show along the edges.
    """
    height, width = (source.clip.height, source.clip.width) if size is None else _covering(source.clip, size)
    crop = [] if size in (None, (height, width)) else [("crop", "h={}:w={}".format(*size))]
    if TRANSPOSE in source.orientation:
        height, width = width, height
    # FFmpeg's scaler is called directly, because its filter ignores where a frame says that its chroma lies.
    scale = functools.partial(VideoReformatter().reformat, interpolation=_SCALER, threads=threads)
    convert = functools.partial(VideoReformatter().reformat, interpolation=_SCALER, threads=threads)

    def scaled(frame: av.VideoFrame) -> av.VideoFrame:
        if not source.has_alpha or frame.format.name == "rgb24":
            frame = scale(frame, width, height, "rgb24")
            return convert(frame, format="rgba") if alpha else frame
        pixels = np.ascontiguousarray(convert(frame, format="rgba").to_ndarray())
        if alpha:  # Pillow weights the colours as it scales.
            return av.VideoFrame.from_ndarray(np.array(Image.fromarray(pixels).resize((width, height))), "rgba")
        return scale(av.VideoFrame.from_ndarray(on_white(pixels), "rgb24"), width, height, "rgb24")

    return filtered(map(scaled, frames), [*source.orientation, *crop], Fraction(1), threads=threads)


def _covering(clip: Clip, size: tuple[int, int]) -> tuple[int, int]:
    """Returns the smallest height and width in square pixels that have the picture's shape and cover `size`."""
    shape = Fraction(clip.width, clip.height) * clip.pixel_aspect
    return max(size[0], round(size[1] / shape)), max(size[1], round(size[0] * shape))
