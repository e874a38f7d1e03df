"""Reads a picture, still or animated, or a folder of pictures, through Pillow."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence

from jaxvae.video._appearance import in_eight_bits, in_srgb, scale_colour_key, upright
from jaxvae.video._clip import DEFAULT_RATE, MAX_PIXELS, Clip, Timeline, check_size
from jaxvae.video._filters import Filter
from jaxvae.video._paths import check_input, in_natural_order
from jaxvae.video._truncation import is_truncated, truncated

# Not all that Pillow knows: it runs Ghostscript for some formats, and recognises others that it cannot decode.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "QOI")
SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".tif", ".tiff"),
    *(".bmp", ".ppm", ".pgm", ".pbm", ".jp2", ".qoi"),
)
STILL_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix not in (".gif", ".apng"))

UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl")
_MILLISECOND = Fraction(1, 1000)


def is_picture(path: Path) -> bool:
    """Tells whether a file is Pillow's to read. Its contents decide, since a suffix is often wrong."""
    if path.suffix.lower() in (".mjpeg", ".mjpg"):  # A video, which starts as a JPEG does.
        return False
    with _EndDetectingFile(io.FileIO(path)) as file:
        try:
            Image.open(file, formats=_FORMATS)
        except Exception as error:  # `Pictures` names these two faults. FFmpeg would make up the end of a cut JPEG.
            return file.ran_out or isinstance(error, Image.DecompressionBombError)
    return True


def is_named_like_a_picture(path: Path) -> bool:
    return path.suffix.lower() in (*STILL_SUFFIXES, *UNSUPPORTED_SUFFIXES)


def is_still_picture(path: Path) -> bool:
    """Tells from its header whether a file is a single picture. One that cannot be opened is judged by its suffix."""
    if path.suffix.lower() in SUFFIXES and path.is_file():
        with suppress(Exception), Image.open(path, formats=_FORMATS) as image:  # Pillow raises errors of many classes.
            return image.format == "MPO" or not getattr(image, "is_animated", False)
    return is_named_like_a_picture(path)


class Pictures:
    """The frames of one picture file, or of a folder with a file for each. It offers what `VideoFile` offers."""

    has_audio = False
    origin = None
    orientation: tuple[Filter, ...] = ()

    def __init__(self, path: Path) -> None:
        self.path, self._is_folder = path, path.is_dir()
        self.files = _frame_files(path) if self._is_folder else [path]
        facts = [
            (page.size, page.info.get("duration"), page.has_transparency_data, bool(page.info.get("icc_profile")))
            for page in _pages(self.files[0])
        ]
        sizes, durations, alphas, profiles = zip(*facts, strict=True)
        # A later file of a folder may have transparency although the first has none.
        self.has_alpha, self.has_profile = self._is_folder or any(alphas), any(profiles)
        rate = DEFAULT_RATE
        self.timeline = Timeline.even(len(self.files) if self._is_folder else len(sizes), rate)
        if not self._is_folder and len(sizes) > 1 and None not in durations:
            # An animation that states no delay is played at ten frames a second, by browsers and FFmpeg alike.
            ticks = np.cumsum([0, *(duration or 100 for duration in durations)]).round().astype(np.int64)
            self.timeline = Timeline(ticks, _MILLISECOND)
            rate = (len(sizes) / self.timeline.seconds(len(sizes))).limit_denominator(1001)
        self.clip = Clip(sizes[0][1], sizes[0][0], rate)

    def frames(self, first: int, *, threads: int) -> Generator[av.VideoFrame]:
        """Yields the frames from index `first` on, upright, with their times in the ticks of `timeline`."""
        if self._is_folder:
            pages = ((file, _only_page(file)) for file in self.files[first:])
        else:
            pages = ((self.path, page) for page in islice(_pages(self.path), first, None))
        for index, (file, page) in enumerate(pages, first):
            if page.size != (self.clip.width, self.clip.height):
                raise ValueError(
                    f"{file} has a frame of height {page.height} and width {page.width}, after frames of "
                    f"height {self.clip.height} and width {self.clip.width}; scale them all to one size"
                )
            pixels = in_srgb(page)
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[-1] == 4 else "rgb24")
            start, end = self.timeline.ticks[index : index + 2]
            frame.pts, frame.duration = int(start), int(end - start)
            yield frame


def _frame_files(folder: Path) -> list[Path]:
    files = in_natural_order(f for f in folder.iterdir() if f.suffix.lower() in STILL_SUFFIXES and f.name[0] != ".")
    if not files:
        raise ValueError(f"{folder} holds no images; frames must end in one of {', '.join(STILL_SUFFIXES)}")
    return files


def _only_page(path: Path) -> Image.Image:
    page, *others = islice(_pages(path), 2)
    if others:
        raise ValueError(f"{path} holds several frames, but each file of a folder is one frame; read it by itself")
    return page


class _EndDetectingFile(io.BufferedReader):
    """A file that notes a read at its end, which shows that Pillow wanted more than it holds."""

    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        start, data = self.tell(), super().read(size)
        # Pillow asks for a signature and for blocks of pixels without knowing that there is so much.
        needed = 0 if start == 0 or size is None else size if size < ImageFile.MAXBLOCK else 1
        self.ran_out |= len(data) < needed
        return data


def _pages(path: Path) -> Iterator[Image.Image]:
    """Yields each frame of a file, decoded, upright and in 8 bits."""
    check_input(path)
    with _EndDetectingFile(io.FileIO(path)) as file:
        for page in _stored_pages(file, path):
            yield upright(in_eight_bits(page, path))


def _stored_pages(file: _EndDetectingFile, path: Path) -> Iterator[Image.Image]:
    with _naming_failures(file, path):
        image = Image.open(file, formats=_FORMATS)
    check_size(image.height, image.width, f"{path}: a picture")
    # An APNG may start with a still for programs that cannot play it. A photo's further pictures are previews.
    first, stop = int(image.info.get("default_image", 0)), 1 if image.format == "MPO" else None
    with _naming_failures(file, path):
        scale_colour_key(image)
        for index, page in enumerate(islice(ImageSequence.Iterator(image), first, stop)):
            is_thumbnail = page.format == "TIFF" and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
            if index == 0 or not is_thumbnail:
                page.load()
                yield page
    if image.format == "GIF" and file.ran_out:  # Pillow takes a GIF that is cut between two frames for a shorter one.
        raise truncated(path)


@contextmanager
def _naming_failures(file: _EndDetectingFile, path: Path) -> Iterator[None]:
    """Names the file in Pillow's errors. It is called truncated only if that has been seen."""
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS} pixels; scale it down first") from error
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        if file.ran_out or is_truncated(path):
            raise truncated(path) from error
        advice = "save it again with another program"
        raise ValueError(f"{path} cannot be decoded: Pillow says {str(error)!r}; {advice}") from error
