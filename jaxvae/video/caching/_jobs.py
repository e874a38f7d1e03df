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
from jaxvae.models.options import float_dtype
from jaxvae.video._clip import Clip
from jaxvae.video._header import LatentHeader
from jaxvae.video._read import Excerpt, Source, check_selection

MAX_CLIP_BYTES = 4 << 30
_ALIKE = math.log(1.05)  # Shapes this close, such as those of 480x832 and 720x1280, count as one.


class TooShort(ValueError):
    """A sound file that has too few frames."""


@dataclasses.dataclass(frozen=True)
class Settings:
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

    excerpt: Excerpt
    header: LatentHeader
    target: Path
    share: Fraction
    """Of its source's work."""

    def read_into(self, pixels: np.ndarray, *, is_whole: bool) -> LatentHeader:
        """Fills padded `(time, height, width, channels)` pixels. Returns the header, with the length that decoded."""
        clip, count = self.header.clip, 0
        frames = self.excerpt.read(alpha=pixels.shape[-1] == 4, threads=1)
        for count, frame in enumerate(itertools.islice(frames, self.header.frames), start=1):
            pixels[count - 1, : clip.height, : clip.width] = frame
        if count == 0 or (count < self.header.frames and not is_whole):
            raise TooShort(f"{self.excerpt.source.path} ended after {count} of a clip's {self.header.frames} frames")
        pixels[:count, clip.height :] = pixels[:count, clip.height - 1 : clip.height]
        pixels[:count, :, clip.width :] = pixels[:count, :, clip.width - 1 : clip.width]
        pixels[count:] = pixels[count - 1]
        return dataclasses.replace(self.header, frames=count)


def padded_size(vae: VAE, frames: int, clip: Clip) -> tuple[int, int, int]:
    """The frames, height and width that the model is given for a clip."""
    front = (1, 1 if vae.is_framewise else frames) if vae.is_video else (1,)
    shape = vae.padded_shape((*front, clip.height, clip.width, vae.pixel_channels))
    return frames if vae.is_framewise else shape[1], shape[-3], shape[-2]


def excerpts(source: Source, settings: Settings) -> list[Excerpt]:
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
    needed = 3 * clips[0].expected_frames * rest.clip.height * rest.clip.width
    if needed > MAX_CLIP_BYTES:
        raise ValueError(
            f"{source.path} has {naturalsize(needed, binary=True)} of pixels, over the limit of "
            f"{naturalsize(MAX_CLIP_BYTES, binary=True)} for one clip; lower --frames or --size"
        )
    return clips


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
