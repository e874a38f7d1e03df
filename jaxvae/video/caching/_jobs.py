"""Which clips a source gives, and their pixels."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from humanize import naturalsize

from jaxvae.models import VAE
from jaxvae.runtime.options import float_dtype
from jaxvae.video._clip import Clip
from jaxvae.video._header import LatentHeader
from jaxvae.video._read import Excerpt, Source, check_selection
from jaxvae.video.caching._stamps import SourceFile

MAX_CLIP_BYTES = 4 << 30
_ALIKE = math.log(1.05)  # Shapes this close, such as those of 480x832 and 720x1280, count as one.


class TooShort(ValueError):
    """A sound file that has too few frames."""


@dataclasses.dataclass(frozen=True)
class CacheSettings:
    """What decides the files that a source gives.

    Attributes:
        sizes: `(height, width)` pairs, of which each source goes to the nearest. Without any it keeps its size.
        start: The seconds to skip in each video.
        frames: The length of a clip. Without it, a video is one clip. A picture is always one frame.
        clips: The most clips, one after another, from a video. None is as many as it holds.
        fps: The rate to resample to.
        dtype: Of the stored values.
    """

    sizes: tuple[tuple[int, int], ...] = ()
    start: float = 0
    frames: int | None = None
    clips: int | None = 1
    fps: Fraction | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        float_dtype("the stored dtype", self.dtype)
        for size in self.sizes or [None]:
            check_selection(self.start, self.frames, size)
        if self.clips != 1 and self.frames is None:
            raise ValueError("several clips from a video need a length; give --frames too")

    def check_suits(self, vae: VAE) -> None:
        """Padding every clip of a data set would teach a model the padding, so a size that needs it is refused."""
        for height, width in self.sizes:
            padded = padded_size(vae, 1, Clip(height, width))[1:]
            if padded != (height, width):
                raise ValueError(
                    f"--size {height}x{width} is not valid: {vae.family} takes multiples of {vae.space_ratio}, such as "
                    f"{padded[0]}x{padded[1]}"
                )
        some_size = Clip(2 * vae.space_ratio, 2 * vae.space_ratio)
        if self.frames and (longer := padded_size(vae, self.frames, some_size)[0]) != self.frames:
            raise ValueError(f"--frames {self.frames} is not a length that {vae.family} takes; the next is {longer}")


@dataclasses.dataclass(frozen=True)
class Job:
    """One clip, and the file that it becomes."""

    source: SourceFile
    excerpt: Excerpt
    header: LatentHeader
    target: Path
    share: Fraction
    """Of its source's work."""


class ClipReader:
    """Reads a job's frames a segment at a time, and pads them by repeating the last row, column and frame.

    Attributes:
        error: Why the job has failed, in reading or at any later stage. Nothing more is read then.
    """

    def __init__(self, job: Job, *, alpha: bool, is_long: bool) -> None:
        self.job = job
        self.error: Exception | None = None
        self._frames = job.excerpt.read(alpha=alpha, threads=0 if is_long else 1)
        self._count, self._last = 0, np.zeros(0, np.uint8)

    def read_into(self, pixels: np.ndarray) -> int:
        """Fills `(time, height, width, channels)` pixels, and returns how many frames have decoded so far."""
        try:
            if self.error:
                raise self.error
            self._fill(pixels)
        except Exception as error:
            self.error = error
            self._frames.close()
            raise
        if self._count == self.job.header.frames:
            self._frames.close()
        return self._count

    def _fill(self, pixels: np.ndarray) -> None:
        clip, promised, count = self.job.header.clip, self.job.header.frames, 0
        wanted = min(len(pixels), promised - self._count)
        for count, frame in enumerate(itertools.islice(self._frames, wanted), start=1):
            pixels[count - 1, : clip.height, : clip.width] = frame
        self._count += count
        if self._count == 0 or (count < wanted and self.job.excerpt.frames is not None):
            raise TooShort(f"{self.job.source.path} ended after {self._count} of a clip's {promised} frames")
        pixels[:count, clip.height :] = pixels[:count, clip.height - 1 : clip.height]
        pixels[:count, :, clip.width :] = pixels[:count, :, clip.width - 1 : clip.width]
        self._last = pixels[count - 1].copy() if count else self._last
        pixels[count:] = self._last


def padded_size(vae: VAE, frames: int, clip: Clip) -> tuple[int, int, int]:
    """The frames, height and width that the model is given for a clip."""
    front = (1, 1 if vae.is_framewise else frames) if vae.is_video else (1,)
    shape = vae.padded_shape((*front, clip.height, clip.width, vae.pixel_channels))
    return frames if vae.is_framewise else shape[1], shape[-3], shape[-2]


def excerpts(source: Source, settings: CacheSettings) -> list[Excerpt]:
    """The clips of a source. There is at least one."""
    size = nearest_size(source.clip, settings.sizes) if settings.sizes else None
    if len(source.timeline) == 1:
        return [Excerpt(source, size=size)]
    rest = Excerpt(source, source.timeline.index_at(Fraction(settings.start)), None, size, settings.fps)
    clips = list(itertools.islice(_consecutive(rest, settings.frames), settings.clips))
    if not clips:
        after = f" after {settings.start:g} s" if settings.start else ""
        at = f" at {settings.fps} fps" if settings.fps else ""
        raise TooShort(f"{source.path} has {rest.expected_frames} frames{at}{after}, of {settings.frames or 1} needed")
    return clips


def check_fits_in_memory(excerpt: Excerpt) -> None:
    """Refuses a clip that is too long for a model that takes it whole."""
    needed = 3 * excerpt.expected_frames * excerpt.clip.height * excerpt.clip.width
    if needed > MAX_CLIP_BYTES:
        raise ValueError(
            f"{excerpt.source.path} has {naturalsize(needed, binary=True)} of pixels, over the limit of "
            f"{naturalsize(MAX_CLIP_BYTES, binary=True)} for a clip that is encoded whole; lower --frames or --size"
        )


def _consecutive(rest: Excerpt, frames: int | None) -> Iterator[Excerpt]:
    timeline = rest.timeline
    while rest.expected_frames >= (frames or 1):
        yield dataclasses.replace(rest, frames=frames)
        if frames is None:
            return
        following = rest.first + frames
        if rest.fps is not None:
            following = max(timeline.index_at(timeline.seconds(rest.first) + frames / rest.fps), rest.first + 1)
        rest = dataclasses.replace(rest, first=following)


def nearest_size(clip: Clip, sizes: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    """The size of the nearest shape, which crops least, and among those the one of the nearest area."""
    height, width = clip.height, clip.width * clip.pixel_aspect
    mismatch = {size: abs(math.log(size[1] / size[0] * height / width)) for size in sizes}
    alike = [size for size in sizes if mismatch[size] <= min(mismatch.values()) + _ALIKE]
    return min(alike, key=lambda size: abs(math.log(size[0] * size[1] / (height * width))))
