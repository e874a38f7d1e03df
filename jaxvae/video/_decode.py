"""One video or image file, through FFmpeg, as upright 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation, VideoReformatter

from jaxvae.video._clip import BT709, DEFAULT_RATE, MAX_PIXELS, Clip, check_size
from jaxvae.video._paths import check_input
from jaxvae.video._truncation import is_truncated

# The scaler's default trades accuracy for speed, and its errors add up over several passes.
ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP

# Formats that hold their own pictures. FFmpeg also knows playlists, which open other files and addresses, and will
# render plain text as a video.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,ivf,yuv4mpegpipe,h264,hevc,m4v,mjpeg,gif,apng,"
    "png_pipe,jpeg_pipe,webp_pipe,bmp_pipe,tiff_pipe,ppm_pipe,pgm_pipe"
)
# A little over our own limit, because decoders count their padding too.
_DECODER_OPTIONS: dict[str, Any] = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 16)}
_PICTURE_CODECS = ("png", "mjpeg", "webp", "bmp", "tiff")
_UNTAGGED = (0, 2, 3)
# Before version 19, PyAV refuses a file whose title is not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def describe(path: Path) -> tuple[Clip, int]:
    """The clip in a file and the number of its packets, which is nearly always the number of its frames."""
    with _open(path) as (stream, packets):
        count, duration = _scan(stream, packets)
        rate = _rate(stream, count, duration)
        aspect = stream.sample_aspect_ratio or Fraction(1)
    with _open(path) as (stream, packets):
        first = next(_decoded(stream, packets))
        matrix = _display_matrix(first)
        height, width = _upright(np.broadcast_to(0, (first.height, first.width)), matrix).shape
        primaries, transfer = (BT709 if tag in _UNTAGGED else tag for tag in (first.color_primaries, first.color_trc))
        aspect = Fraction(aspect.numerator, aspect.denominator) ** (-1 if _is_transposed(matrix) else 1)
        return Clip(height, width, rate, aspect, int(primaries), int(transfer)), count


def frames(path: Path) -> Iterator[np.ndarray]:
    """Every frame that decodes, each `(height, width, 3)` uint8."""
    reformatter, matrix = VideoReformatter(), None
    with _open(path) as (stream, packets):
        for frame in _decoded(stream, packets):
            matrix = _display_matrix(frame) if matrix is None else matrix
            # The matrix and range are the frame's own. An untagged frame is BT.601, limited range, as in FFmpeg.
            rgb = reformatter.reformat(frame, format="rgb24", interpolation=Interpolation.BICUBIC | ACCURATE)
            yield _upright(rgb.to_ndarray(), matrix)


class _Unreadable(Exception):
    """What is wrong with a file, worded to follow its name."""


@contextmanager
def _open(path: Path) -> Iterator[tuple[av.VideoStream, Iterator[av.Packet]]]:
    """Opens a file's main video stream, and names the file in every error until the block ends.

    FFmpeg gets a descriptor and never the name, in which it would look for protocols (`:`) and patterns (`%d`).
    """
    check_input(path)
    if is_truncated(path):
        raise ValueError(f"{path} is truncated: the file ends before its contents do; copy or download it again")
    with path.open("rb", buffering=0) as file:
        source = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "format_whitelist": _FORMATS}
        try:
            container = av.open("fd:", options=_DECODER_OPTIONS, container_options=source, **_LENIENT_TAGS)
        except av.FFmpegError as error:
            raise ValueError(f"{path} is not a video or an image in a supported format") from error
        try:
            with container:
                stream = _main_stream(container)
                packets = (packet for packet in container.demux(stream) if packet.size)
                # What follows a picture in its file is a thumbnail, a depth map or a maker's notes, not a next frame.
                is_picture = container.format.name.endswith(("_pipe", "mjpeg"))
                is_still = is_picture and path.suffix.lower() not in (".mjpeg", ".mjpg")
                yield stream, islice(packets, 1 if is_still else None)
        except av.FFmpegError as error:
            raise ValueError(f"{path} is damaged or truncated: FFmpeg says {error.strerror!r}") from error
        except _Unreadable as error:
            raise ValueError(f"{path} {error}") from None


def _main_stream(container: InputContainer) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise _Unreadable("has no video stream")
    if len(streams) > 1 and container.metadata.get("major_brand") in ("heic", "heix", "mif1", "avif"):
        raise _Unreadable("is a HEIF picture in several parts, which is not supported; convert it to PNG or JPEG")
    stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
    decoder = stream.codec_context
    if decoder is None:
        raise _Unreadable("uses a video codec that FFmpeg cannot decode")
    if not (decoder.height and decoder.width):  # A decoder that refuses a size forgets it.
        fault = "animated, damaged" if decoder.name == "webp" else "damaged"
        raise _Unreadable(f"states no usable picture size: it is {fault}, or over the limit of {MAX_PIXELS} pixels")
    _check_size(decoder.height, decoder.width)
    # Left to itself, a picture's decoder fills in whatever is missing.
    strict: dict[str, Any] = {"err_detect": "explode"} if decoder.name in _PICTURE_CODECS else {}
    decoder.options = {**_DECODER_OPTIONS, **strict}
    return stream


def _check_size(height: int, width: int) -> None:
    try:
        check_size(height, width)
    except ValueError as error:
        raise _Unreadable(f"is too large: {error}") from None


def _decoded(stream: av.VideoStream, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    count = 0
    for packet in chain(packets, [None]):  # None drains the decoder.
        for frame in stream.decode(packet):
            if frame.is_corrupt:
                raise _Unreadable(f"is damaged or truncated at frame {count}")
            count += 1
            yield frame
    if count == 0:
        raise _Unreadable("has no frame that can be decoded")


def _scan(stream: av.VideoStream, packets: Iterator[av.Packet]) -> tuple[int, Fraction]:
    """The number of packets and the seconds that they span (0 if they carry no times), without decoding them."""
    count, first, last, last_duration = 0, None, None, 0
    for packet in packets:
        if packet.is_discard:
            continue
        count += 1
        if packet.pts is not None:
            first = packet.pts if first is None else min(first, packet.pts)
            last = packet.pts if last is None else max(last, packet.pts)
            last_duration = packet.duration or 0
    if first is None or last is None or not stream.time_base:
        return count, Fraction(0)
    return count, Fraction((last + last_duration - first) * stream.time_base.numerator, stream.time_base.denominator)


def _rate(stream: av.VideoStream, count: int, duration: Fraction) -> Fraction:
    """The stated rate if the timestamps bear it out, or else the mean rate, which keeps the clip's duration."""
    rates = (stream.guessed_rate, stream.average_rate)
    stated = [Fraction(rate.numerator, rate.denominator) for rate in rates if rate]
    if count < 2 or duration <= 0:
        return stated[0] if stated else DEFAULT_RATE
    for rate in stated:
        if abs(duration * rate - count) < Fraction(1, 2):
            return rate
    return (count / duration).limit_denominator(1001)


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """The 2x2 matrix that takes stored `(x, y)` to shown `(x, y)`, from a phone's rotation or a photo's EXIF tag."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), np.int32, 9).reshape(3, 3)[:2, :2].astype(float)


def _is_transposed(matrix: np.ndarray) -> bool:
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))


def _upright(picture: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies the nearest of the eight turns and mirrorings that keep the pixel grid."""
    if _is_transposed(matrix):
        picture, matrix = picture.swapaxes(0, 1), matrix[::-1]
    return picture[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
