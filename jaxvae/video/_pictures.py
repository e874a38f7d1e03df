"""A picture, still or animated, or a folder of pictures, through Pillow."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from jaxvae.video._clip import DEFAULT_RATE, MAX_PIXELS, Clip, check_size
from jaxvae.video._timeline import Timeline
from jaxvae.video.paths import check_input, in_natural_order

# Not all that Pillow knows: it runs Ghostscript for some formats, and recognises others that it cannot decode.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "QOI")
SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".tif", ".tiff"),
    *(".bmp", ".ppm", ".pgm", ".pbm", ".jp2", ".qoi"),
)
_FRAME_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix not in (".gif", ".apng"))  # Those are previews.
_MILLISECOND = Fraction(1, 1000)


def is_picture(path: Path) -> bool:
    """Whether a file is Pillow's to read: it is named like a picture, or Pillow recognises it."""
    if path.suffix.lower() in (".mjpeg", ".mjpg"):  # A video, which starts as a JPEG does.
        return False
    with _naming(path):
        try:
            Image.open(path, formats=_FORMATS).close()
        except UnidentifiedImageError:
            return path.suffix.lower() in SUFFIXES
    return True


class Pictures:
    """The frames of one picture file, or of a folder with a file for each. It offers what `Movie` offers."""

    has_audio = False
    origin = None
    turns = ()

    def __init__(self, path: Path) -> None:
        self.path, self._is_folder = path, path.is_dir()
        self.files = _frame_files(path) if self._is_folder else [path]
        sizes, durations = zip(*((page.size, page.info.get("duration")) for page in _pages(self.files[0])), strict=True)
        rate = DEFAULT_RATE
        self.timeline = Timeline.even(len(self.files) if self._is_folder else len(sizes), rate)
        if not self._is_folder and len(sizes) > 1 and None not in durations:
            # An animation that states no delay is played at ten frames a second, by browsers and FFmpeg alike.
            ticks = np.cumsum([0, *(duration or 100 for duration in durations)]).round().astype(np.int64)
            self.timeline = Timeline(ticks, _MILLISECOND)
            rate = (len(sizes) / self.timeline.seconds(len(sizes))).limit_denominator(1001)
        self.clip = Clip(sizes[0][1], sizes[0][0], rate)

    def frames(self, first: int, *, alpha: bool, threads: int) -> Generator[av.VideoFrame]:
        """The frames from the one at an index on, upright, with their times in the ticks of `timeline`."""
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
            page = _in_eight_bits(page, file)
            has_alpha = page.has_transparency_data
            pixels = np.array(page.convert("RGBA" if has_alpha else "RGB"))
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if has_alpha else "rgb24")
            start, end = self.timeline.ticks[index : index + 2]
            frame.pts, frame.duration = int(start), int(end - start)
            yield frame


def _frame_files(folder: Path) -> list[Path]:
    files = in_natural_order(f for f in folder.iterdir() if f.suffix.lower() in _FRAME_SUFFIXES and f.name[0] != ".")
    if not files:
        raise ValueError(f"{folder} holds no images; frames must end in one of {', '.join(_FRAME_SUFFIXES)}")
    return files


def _only_page(path: Path) -> Image.Image:
    page, *others = islice(_pages(path), 2)
    if others:
        raise ValueError(f"{path} holds several frames, but each file of a folder is one frame; read it by itself")
    return page


class _WatchedFile(io.BufferedReader):
    """Notes a read at the file's end. Pillow takes a GIF that is cut between two frames for a shorter one."""

    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out |= bool(size) and not data
        return data


def _pages(path: Path) -> Iterator[Image.Image]:
    """Each frame of a file, decoded and upright."""
    check_input(path)
    with _WatchedFile(io.FileIO(path)) as file:
        with _naming(path):
            image = Image.open(file, formats=_FORMATS)
        check_size(image.height, image.width, f"{path}: a picture")
        # An APNG may start with a still for programs that cannot play it. A photo's further pictures are previews.
        first, stop = int(image.info.get("default_image", 0)), 1 if image.format == "MPO" else None
        with _naming(path):
            for index, page in enumerate(islice(ImageSequence.Iterator(image), first, stop)):
                is_thumbnail = page.format == "TIFF" and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
                if index == 0 or not is_thumbnail:
                    yield ImageOps.exif_transpose(page)
            if image.format == "GIF" and file.ran_out:
                raise EOFError("it has no end mark")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS} pixels; scale it down first") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{path} is not a picture of a kind that Pillow can read, or is truncated") from error
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise ValueError(f"{path} is damaged or truncated: Pillow says {str(error)!r}") from error


def _in_eight_bits(page: Image.Image, path: Path) -> Image.Image:
    """Scales deep grey, which `Image.convert` would clip."""
    if not page.mode.startswith(("I", "F")):
        return page
    values, white = np.asarray(page), 1 if page.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"{path} holds values from {values.min()} to {values.max()}, where black is 0 and white is {white}; "
            "scale it to 8 or 16 bits first"
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
