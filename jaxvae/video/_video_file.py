"""Reads a video file through PyAV."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from jaxvae.video import _filters
from jaxvae.video._clip import BT709, DEFAULT_RATE, MAX_PIXELS, Clip, Timeline, check_size
from jaxvae.video._truncation import ends_inside_a_packet, is_truncated, truncated

# Formats that hold their own pictures. FFmpeg also knows playlists, which open other files and addresses, and will
# render plain text as a video. It gets the JPEGs and PNGs that Pillow does not open, such as for a bad text chunk.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,ivf,dv,yuv4mpegpipe,h264,hevc,m4v,mjpeg,"
    "jpeg_pipe,png_pipe"
)
# A little over our own limit, because decoders count their padding too.
_DECODER_OPTIONS: dict[str, Any] = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 16)}
# Before version 19, PyAV refuses a file whose title is not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_LONGEST_STEP = 10  # In seconds. FFmpeg's own tool takes a longer one for a reset clock, too.
_UNTAGGED = (0, 2, 3)
# The H.273 colour matrices that FFmpeg's scaler converts: RGB, BT.709, untagged, FCC, BT.601, SMPTE 240M and BT.2020.
_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp"}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave WebM's alpha out.


class VideoFile:
    """The main video stream of a file. Making one reads every packet, and decodes only the first frame.

    Attributes:
        origin: The first frame's time on the file's clock, or None if its timestamps cannot be relied on.
        orientation: The filters that make its frames upright.
        has_alpha: Whether its frames have transparency.
    """

    has_profile = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        with self._open() as (container, stream):
            first = next(self._decoded(stream.codec_context, _packets(container, stream), threads=1))
        with self._open() as (container, stream):
            self.has_audio = bool(container.streams.audio)
            rate = self._scan(container, stream, first.pts)
            aspect = as_fraction(stream.sample_aspect_ratio or 1)
            tags = {name.lower(): value for name, value in stream.metadata.items()}
            is_separate = tags.get("alpha_mode") == "1"  # WebM keeps alpha beside the picture.
            self._alpha_decoder = _ALPHA_DECODERS.get(stream.codec_context.name) if is_separate else None
            # The fourth byte of an uncompressed AVI's pixels is padding, which screen recorders leave at zero.
            is_padding = (container.format.name, stream.codec_context.name) == ("avi", "rawvideo")
        has_channel = first.format.has_palette or any(part.is_alpha for part in first.format.components)
        self.has_alpha = bool(self._alpha_decoder or (has_channel and not is_padding))
        if first.colorspace not in _MATRICES:
            name = _MATRIX_NAMES.get(first.colorspace, f"number {first.colorspace}")
            raise ValueError(f"{path} has the colour matrix {name}, which is not supported; convert it to BT.709")
        self.orientation = _filters.orientation_filters(first)
        height, width = first.height, first.width
        if _filters.TRANSPOSE in self.orientation:
            height, width, aspect = width, height, 1 / aspect
        primaries, transfer = (BT709 if tag in _UNTAGGED else tag for tag in (first.color_primaries, first.color_trc))
        self.clip = Clip(height, width, rate, aspect, int(primaries), int(transfer))

    def frames(self, first: int, *, threads: int) -> Generator[av.VideoFrame]:
        """Yields the frames from index `first` on, as they are stored, with their times in the ticks of `timeline`."""
        with self._open() as (container, stream):
            decoder = stream.codec_context
            if self._alpha_decoder:
                decoder = av.CodecContext.create(self._alpha_decoder, "r")  # type: ignore[assignment]
            if self.origin is None:
                decoded = self._decoded(decoder, _packets(container, stream), threads)
                for index, frame in islice(enumerate(decoded), first, None):
                    frame.pts, frame.duration = index, 1
                    yield frame
                return
            origin, start = int(self.origin / self.timeline.unit), int(self.timeline.ticks[first])
            last, end = (int(tick) for tick in self.timeline.ticks[-2:])
            for frame in self._decoded(decoder, self._packets_from(container, stream, origin + start), threads):
                frame.pts = (frame.pts or 0) - origin
                if frame.pts >= start:
                    frame.duration = end - last  # Only the last frame's matters: it says where the clip ends.
                    yield frame

    def _scan(self, container: InputContainer, stream: av.VideoStream, first: int | None) -> Fraction:
        """Sets the timeline, and returns the frame rate. `first` is the time of the first frame that decodes."""
        times, keys, duration = array("q"), [], 0
        # AVI stores no times, so FFmpeg can give the right ones only where frames are stored in order.
        is_timed = first is not None and not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        previous = None
        for packet in _packets(container, stream):
            is_timed = is_timed and packet.pts is not None and not _jumps(previous, packet)
            if packet.is_keyframe and packet.pts is not None:
                keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
            if not packet.is_discard and not (is_timed and (packet.pts or 0) < (first or 0)):
                times.append(packet.pts or 0)
                duration = packet.duration or 0
            previous = packet
        if previous is not None and previous.is_corrupt and container.format.name != "mpegts":
            raise truncated(self.path)
        is_bare = stream.start_time is None  # With no container round it, only the codec states a rate.
        stated = as_fraction((is_bare and stream.codec_context.framerate) or stream.guessed_rate or DEFAULT_RATE)
        self.origin: Fraction | None = None
        self.timeline = Timeline.even(max(len(times), 1), stated)
        if is_timed and times:
            unit, starts = as_fraction(stream.time_base), np.sort(times)
            end = starts[-1] + (duration or max(round(1 / (stated * unit)), 1))
            self.origin, self.timeline = int(starts[0]) * unit, Timeline(np.append(starts, end) - starts[0], unit)
            self._keys = np.array(keys)
        return self.timeline.rate(stated)

    def _packets_from(self, container: InputContainer, stream: av.VideoStream, time: int) -> Iterator[av.Packet]:
        """Returns the packets from the last key frame that is shown at or before a time."""
        key = int(np.searchsorted(self._keys[:, 0], time, "right")) - 1
        if key > 1:  # Some demuxers land after the frame that they are asked for, so this asks for the one before.
            container.seek(int(self._keys[key - 1, 1]), stream=stream)
        shown = self._keys[max(key, 0), 0]
        return dropwhile(lambda packet: not packet.is_keyframe or packet.pts < shown, _packets(container, stream))

    def _decoded(
        self, decoder: av.VideoCodecContext, packets: Iterator[av.Packet], threads: int
    ) -> Iterator[av.VideoFrame]:
        # These are threads within a frame, PyAV's default. With one for each frame, some damage goes unnoticed.
        decoder.options, decoder.thread_count = dict(_DECODER_OPTIONS), threads
        count = 0
        for packet in chain(packets, [None]):  # None drains the decoder.
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise ValueError(f"{self.path} is damaged or truncated: a frame decodes only in part")
                if frame.colorspace == 3:  # A reserved number, which some encoders write for "untagged".
                    frame.colorspace = 2
                count += 1
                yield frame
        if count == 0:
            raise ValueError(f"{self.path} has no frame that can be decoded")

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with open_container(self.path) as container:
            if is_truncated(self.path) or (container.format.name == "mpegts" and ends_inside_a_packet(self.path)):
                raise truncated(self.path)
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.disposition & Disposition.attached_pic:
                raise ValueError(f"{self.path} has no video stream")
            if container.metadata.get("major_brand") in ("heic", "heix", "mif1"):  # FFmpeg would give one tile.
                raise ValueError(f"{self.path} is a HEIF picture, which is not supported; convert it to PNG or JPEG")
            if stream.codec_context is None:
                raise ValueError(f"{self.path} uses a video codec that FFmpeg cannot decode")
            height, width = stream.codec_context.height, stream.codec_context.width
            if not (height and width):  # A decoder that refuses a size forgets it.
                reason = f"FFmpeg finds no picture size in it, or one over the limit of {MAX_PIXELS} pixels"
                raise ValueError(f"{self.path} cannot be decoded: {reason}")
            check_size(height, width, f"{self.path}: a video")
            yield container, stream


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Opens a file, and names it in FFmpeg's errors until the block ends.

    FFmpeg gets a descriptor and never the name, in which it would look for protocols (`:`) and patterns (`%d`).
    """
    with path.open("rb", buffering=0) as file:
        source = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "format_whitelist": _FORMATS}
        try:
            container = av.open("fd:", options=_DECODER_OPTIONS, container_options=source, **_LENIENT_TAGS)
        except av.FFmpegError as error:
            if is_truncated(path):
                raise truncated(path) from error
            raise ValueError(f"{path} is not a video or a picture in a supported format") from error
        try:
            with container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(f"{path} cannot be decoded: FFmpeg says {error.strerror!r}") from error


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Returns the packets from the first key frame on. A recorded broadcast may start with some that cannot decode."""
    return dropwhile(lambda packet: not packet.is_keyframe, (p for p in container.demux(stream) if p.size))


def _jumps(previous: av.Packet | None, packet: av.Packet) -> bool:
    """Returns whether the clock is reset between two packets, as where pieces of a transport stream are joined."""
    if previous is None or previous.dts is None or packet.dts is None:
        return False
    step = (packet.dts - previous.dts) * as_fraction(packet.time_base)
    may_leap = packet.stream.container.format.flags & av.format.Flags.ts_discont.value
    return step < 0 or bool(may_leap and step > _LONGEST_STEP)


def as_fraction(ratio: Any) -> Fraction:
    """Converts any of PyAV's ratios, which from version 19 on have a class of their own."""
    return Fraction(ratio.numerator, ratio.denominator)
