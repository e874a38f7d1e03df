"""Decides which clips a source gives, and writes the latent file of each."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path

from humanize import naturalsize
from jaxtyping import Array

from jaxvae.models import VAE
from jaxvae.runtime.options import float_dtype
from jaxvae.video._clip import Clip
from jaxvae.video._header import LatentHeader
from jaxvae.video._latent_formats import LatentWriter
from jaxvae.video._latents import Append, latent_shape, padded_shape
from jaxvae.video._read import Excerpt, MediaSource, check_selection
from jaxvae.video.caching._sources import SourceFile

MAX_CLIP_BYTES = 4 << 30
_ALIKE = math.log(1.05)  # Shapes this close, such as those of 480x832 and 720x1280, count as one.


class TooShort(ValueError):
    """A source is undamaged, but has too few frames."""


@dataclasses.dataclass(frozen=True)
class CacheSettings:
    """What decides the files that a source gives.

    Attributes:
        sizes: `(height, width)` pairs, of which each source goes to the nearest. Without any it keeps its size.
        start: The seconds to skip in each video.
        frames: The length of a clip. Without it, a video is one clip. A picture is always one frame.
        clips: The most clips, one after another, from a video. None is as many as it holds.
        fps: The rate to resample to.
        dtype: The dtype of the stored values.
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
        """Refuses a size or a length that needs padding, which a model would learn from a whole data set."""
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
class ClipJob:
    """One clip, and the file that it becomes."""

    source: SourceFile
    excerpt: Excerpt
    header: LatentHeader
    target: Path
    share: Fraction
    """The part of its source's work that it makes up, for the progress bar."""


def padded_size(vae: VAE, frames: int, clip: Clip) -> tuple[int, int, int]:
    """Returns the frames, height and width that the model is given for a clip."""
    *front, height, width, _ = padded_shape(vae, frames, clip)
    return math.prod(front), height, width


def excerpts(source: MediaSource, settings: CacheSettings) -> list[Excerpt]:
    """Returns the clips of a source. There is at least one."""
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
    """Returns the size of the nearest shape, which crops least, and among those the one of the nearest area."""
    height, width = clip.height, clip.width * clip.pixel_aspect
    mismatch = {size: abs(math.log(size[1] / size[0] * height / width)) for size in sizes}
    alike = [size for size in sizes if mismatch[size] <= min(mismatch.values()) + _ALIKE]
    return min(alike, key=lambda size: abs(math.log(size[0] * size[1] / (height * width))))


class Draft:
    """The file of one job, which is written a segment at a time and appears only when it is finished."""

    def __init__(self, writer: LatentWriter, job: ClipJob, check: Callable[[Path], None]) -> None:
        self._writer, self._job, self._check = writer, job, check
        self._stack, self._written = ExitStack(), 0
        self._append: Append | None = None

    def append(self, frames: int, mean: Array, logvar: Array) -> None:
        """Appends latents for a clip of which `frames` have decoded. Any that stand for padding alone are left out."""
        header = dataclasses.replace(self._job.header, frames=frames)
        wanted = math.prod(latent_shape(self._writer.vae, frames, header.clip)[:-3]) - self._written
        if self._append is None:
            self._job.target.parent.mkdir(parents=True, exist_ok=True)
            self._append = self._stack.enter_context(self._writer.appending(self._job.target, self._check))
        self._append(header, mean[:wanted], logvar[:wanted])
        self._written += min(len(mean), wanted)

    def finish(self) -> None:
        self._stack.close()

    def discard(self) -> None:
        with suppress(OSError), self._stack:
            raise InterruptedError  # A writer that is left by an error removes its draft.
