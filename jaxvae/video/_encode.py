"""Sinks that take 8-bit RGB frames and make a video file, an image or a folder of images, all or nothing."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from jaxvae.video._clip import BT709, Clip
from jaxvae.video._decode import ACCURATE
from jaxvae.video._paths import atomic_file, atomic_folder, check_new_folder, naming_failures

Sink = Callable[[np.ndarray], None]


@dataclass(frozen=True)
class _Codec:
    name: str
    pixel_format: str
    options: dict[str, str] = field(default_factory=dict)


# A short look-ahead, because the encoder holds that many frames.
_H264 = _Codec("libx264", "yuv420p", {"crf": "14", "preset": "fast", "rc-lookahead": "10"})
_VP9 = _Codec("libvpx-vp9", "yuv420p", {"crf": "18", "b": "0", "cpu-used": "4", "row-mt": "1", "lag-in-frames": "10"})
_PNG = _Codec("png", "rgb24")
_JPEG = _Codec("mjpeg", "yuvj444p", {"qmin": "2", "qmax": "2"})

_VIDEOS = {
    ".mp4": ("mp4", _H264),
    ".m4v": ("mp4", _H264),
    ".mov": ("mov", _H264),
    ".webm": ("webm", _VP9),
    ".mkv": ("matroska", _Codec("ffv1", "bgr0")),
}
_IMAGES = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG}


def is_media(path: Path) -> bool:
    """Whether `path` is named like a video or an image."""
    return path.suffix.lower() in (*_VIDEOS, *_IMAGES)


def check_holds(path: Path, frames: int) -> None:
    if frames > 1 and path.suffix.lower() in _IMAGES and not path.is_dir():
        raise ValueError(f"{path} can hold only one frame; write a video, or leave the suffix off for a folder")


def open_sink(path: Path, clip: Clip) -> AbstractContextManager[Sink]:
    """The sink that `path` asks for by its suffix. A path without one is a folder."""
    suffix = path.suffix.lower()
    if path.is_dir() or not suffix:
        return _folder(path)
    if suffix in _VIDEOS:
        return _video(path, clip, *_VIDEOS[suffix])
    if suffix in _IMAGES:
        return _image(path, _IMAGES[suffix])
    known = ", ".join([*_VIDEOS, *_IMAGES])
    raise ValueError(f"cannot write {path}: end the name with one of {known}, or with no suffix for a folder of frames")


@contextmanager
def _video(path: Path, clip: Clip, muxer: str, codec: _Codec) -> Iterator[Sink]:
    with atomic_file(path) as draft:
        options = {"movflags": "+faststart"} if muxer in ("mp4", "mov") else {}
        container = av.open(f"file:{draft}", "w", format=muxer, container_options=options)
        try:
            stream = container.add_stream(codec.name, rate=clip.rate, options=dict(codec.options))
            assert isinstance(stream, av.VideoStream)
            pixel_format = _pixel_format(clip, codec)
            _configure(stream.codec_context, clip, pixel_format)
            _start(container, path, clip)
            reformatter, times = VideoReformatter(), count()

            def write(pixels: np.ndarray) -> None:
                frame = _convert(reformatter, pixels, pixel_format)
                frame.pts, frame.time_base = next(times), 1 / Fraction(clip.rate)
                container.mux(stream.encode(frame))

            yield write
            container.mux(stream.encode())
        except BaseException:
            with suppress(av.FFmpegError):
                container.close()
            raise
        container.close()


def _pixel_format(clip: Clip, codec: _Codec) -> str:
    """Subsampled chroma needs even sizes. It is kept where possible, because some players know nothing else."""
    is_odd = clip.height % 2 or clip.width % 2
    return "yuv444p" if is_odd and codec.pixel_format == "yuv420p" else codec.pixel_format


def _configure(encoder: av.VideoCodecContext, clip: Clip, pixel_format: str) -> None:
    encoder.height, encoder.width, encoder.pix_fmt = clip.height, clip.width, pixel_format
    encoder.sample_aspect_ratio = Fraction(clip.pixel_aspect)
    encoder.color_primaries, encoder.color_trc = clip.primaries, clip.transfer
    if pixel_format.startswith("yuv"):
        encoder.colorspace, encoder.color_range = BT709, ColorRange.MPEG
        # Where the scaler puts chroma. Untagged, it is read as lying further left, and moves on every pass.
        encoder.options = {**encoder.options, "chroma_sample_location": "center"}


def _start(container: av.container.OutputContainer, path: Path, clip: Clip) -> None:
    try:
        container.start_encoding()
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise ValueError(
            f"cannot write {path}: its codec refuses height {clip.height} and width {clip.width} at {clip.rate} frames "
            "a second; write a folder of frames instead"
        ) from error


def _convert(reformatter: VideoReformatter, pixels: np.ndarray, pixel_format: str) -> av.VideoFrame:
    """RGB as BT.709 in limited range for video, BT.601 in full range for JPEG, or RGB in another order."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
    if not pixel_format.startswith("yuv"):
        return reformatter.reformat(frame, format=pixel_format)
    is_jpeg = pixel_format.startswith("yuvj")
    return reformatter.reformat(
        frame,
        format=pixel_format,
        dst_colorspace=Colorspace.ITU601 if is_jpeg else Colorspace.ITU709,
        dst_color_range=ColorRange.JPEG if is_jpeg else ColorRange.MPEG,
        interpolation=Interpolation.AREA | ACCURATE,
    )


def _compress(pixels: np.ndarray, codec: _Codec) -> bytes:
    """The contents of an image file."""
    encoder = av.CodecContext.create(codec.name, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width = pixels.shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.options = codec.pixel_format, Fraction(1), dict(codec.options)
    packets = [*encoder.encode(_convert(VideoReformatter(), pixels, codec.pixel_format)), *encoder.encode()]
    return b"".join(map(bytes, packets))


@contextmanager
def _image(path: Path, codec: _Codec) -> Iterator[Sink]:
    with atomic_file(path) as draft:

        def write(pixels: np.ndarray) -> None:
            draft.write_bytes(_compress(pixels, codec))

        yield write


@contextmanager
def _folder(path: Path) -> Iterator[Sink]:
    """Gathers PNGs in one nameless file and lays them out at the end, since a folder cannot be nameless."""
    sizes: list[int] = []
    parent = check_new_folder(path).parent
    with naming_failures(path, parent), tempfile.TemporaryFile(dir=parent, prefix=".jaxvae-") as spool:
        yield lambda pixels: sizes.append(spool.write(_compress(pixels, _PNG)))
        spool.seek(0)
        with atomic_folder(path) as draft:
            for index, size in enumerate(sizes):
                (draft / f"{index:06d}.png").write_bytes(spool.read(size))
