"""Writes 8-bit frames to a video file, a picture or a folder of pictures, which appears whole or not at all."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
import jax.numpy as jnp
import numpy as np
from av.container import OutputContainer
from av.filter import Graph
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from PIL import Image, PngImagePlugin

from jaxvae.files import atomic_write
from jaxvae.video._audio import soundtrack
from jaxvae.video._clip import BT709, Clip
from jaxvae.video._filters import ACCURATE, pull_frames, video_source
from jaxvae.video._paths import OverwriteGuard, check_new_folder
from jaxvae.video._read import Excerpt

Sink = Callable[[np.ndarray], None]
"""A function that takes a clip's next frame."""

_SCALER = Interpolation.AREA | ACCURATE
_FASTEST_GIF = 50  # Its delays are hundredths of a second, and players take a delay of 1 for 10.


@dataclass(frozen=True)
class _Codec:
    name: str
    pixel_format: str
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Container:
    """A container, and the codecs for its picture, for a picture with alpha, and for its sound."""

    muxer: str
    opaque: _Codec
    alpha: _Codec | None
    audio: str | None
    holds_pixel_aspect: bool = False


# A short look-ahead, because the encoder holds that many frames. Without `cpu-independent`, x264's rate control reads
# uninitialised memory on processors with AVX-512, so the same frames sometimes give another file.
_H264_OPTIONS = {"crf": "14", "preset": "fast", "rc-lookahead": "10", "x264-params": "cpu-independent=1"}
_H264 = _Codec("libx264", "yuv420p", _H264_OPTIONS)
_VP9_OPTIONS = {"crf": "18", "b": "0", "cpu-used": "4", "row-mt": "1", "lag-in-frames": "10"}
_VP9, _VP9_ALPHA = (_Codec("libvpx-vp9", name, _VP9_OPTIONS) for name in ("yuv420p", "yuva420p"))
_MP4 = _Container("mp4", _H264, None, "aac", holds_pixel_aspect=True)

_VIDEOS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": _Container("mov", _H264, _Codec("prores_ks", "yuva444p10le"), "aac", holds_pixel_aspect=True),
    # Matroska has a place for the pixels' shape, but PyAV cannot set it.
    ".webm": _Container("webm", _VP9, _VP9_ALPHA, "libopus"),
    ".mkv": _Container("matroska", _Codec("ffv1", "bgr0"), _Codec("ffv1", "bgra"), "flac"),
    ".gif": _Container("gif", _Codec("gif", "pal8"), _Codec("gif", "pal8", {"gifflags": "0"}), None),
}
_JPEG: dict[str, Any] = {"format": "JPEG", "quality": 95, "subsampling": 0}
_PNG: dict[str, Any] = {"format": "PNG", "compress_level": 3}
_PICTURES = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG}
_TAGGED = _VIDEOS.keys() - {".gif"}  # These record the colour primaries and the transfer curve.
_WIDE_PRIMARIES = (9, 11, 12)  # In H.273's numbers, BT.2020, DCI-P3 and Display P3.
_HDR_TRANSFERS = (16, 18)  # PQ and HLG.


def check_target(path: Path, frames: int, rate: Fraction, guard: OverwriteGuard) -> None:
    """Refuses a path to which such a clip cannot be written."""
    suffix = _suffix(path)
    if suffix and suffix not in (*_VIDEOS, *_PICTURES):
        known = ", ".join([*_VIDEOS, *_PICTURES])
        raise ValueError(f"cannot write {path}: end the name with one of {known}, or with no suffix for a folder")
    check_holds(path, frames)
    if suffix == ".gif" and rate > _FASTEST_GIF:
        raise ValueError(f"{path} can hold at most {_FASTEST_GIF} frames a second, not {rate}; lower the rate")
    (guard.check if suffix else check_new_folder)(path)


def check_holds(path: Path, frames: int) -> None:
    if frames > 1 and _suffix(path) in _PICTURES:
        raise ValueError(f"{path} can hold only one frame; write a video, or leave the suffix off for a folder")


def holds_rate(path: Path) -> bool:
    return _suffix(path) in _VIDEOS


def holds_alpha(path: Path) -> bool:
    suffix = _suffix(path)
    return _VIDEOS[suffix].alpha is not None if suffix in _VIDEOS else _PICTURES.get(suffix) is not _JPEG


def to_uint8(frame: np.ndarray, name: str) -> np.ndarray:
    """Returns pixels as 8-bit levels. `name` identifies them in the error for values that are not finite."""
    if frame.dtype == np.uint8:
        return frame
    if not jnp.issubdtype(frame.dtype, jnp.floating):
        raise ValueError(f"frames must be uint8, or floats in [-1, 1]; got {frame.dtype}")
    values = frame.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinite values, which would show as black")
    return np.rint((np.clip(values, -1, 1) + 1) * 127.5).astype(np.uint8)


@contextmanager
def open_sink(path: Path, clip: Clip, alpha: bool, audio: Excerpt | None, guard: OverwriteGuard) -> Iterator[Sink]:
    """Yields the sink that `path` asks for by its suffix. The sink may keep the arrays that it is given.

    Where the format cannot say that pixels are not square, or that their colours are HDR or wide, the frames are
    converted so that they look the same without.
    """
    suffix, steps = _suffix(path), list[Callable[[np.ndarray], np.ndarray]]()
    video = _VIDEOS.get(suffix)
    if (clip.primaries in _WIDE_PRIMARIES or clip.transfer in _HDR_TRANSFERS) and suffix not in _TAGGED:
        steps.append(functools.partial(_in_bt709, VideoReformatter(), clip))
    if clip.pixel_aspect != 1 and not (video and video.holds_pixel_aspect):
        clip = _with_square_pixels(clip)
        steps.append(lambda pixels: np.array(Image.fromarray(pixels).resize((clip.width, clip.height))))
    if audio is not None and not (video and video.audio):
        warnings.warn(f"the audio is dropped, because {path} cannot hold it", stacklevel=5)
    with atomic_write(path, folder=not suffix) as draft:
        sink: AbstractContextManager[Sink]
        if video:
            codec = video.alpha if alpha and video.alpha else video.opaque
            sink = _video(draft, path, clip, video, codec, audio, guard.tag)
        else:
            sink = nullcontext(_picture(draft, _PICTURES[suffix], guard.tag) if suffix else _folder(draft))
        with sink as write:
            yield lambda pixels: write(functools.reduce(lambda frame, step: step(frame), steps, pixels))
        check_target(path, 1, clip.rate, guard)  # A file may have appeared there meanwhile.


def _with_square_pixels(clip: Clip) -> Clip:
    """Returns the clip stretched to the shape in which it is shown. Neither side shrinks, so no detail is lost."""
    aspect, square = Fraction(clip.pixel_aspect), Fraction(1)
    height, width = round(clip.height / min(aspect, square)), round(clip.width * max(aspect, square))
    return replace(clip, height=height, width=width, pixel_aspect=square)


def _in_bt709(reformatter: VideoReformatter, clip: Clip, pixels: np.ndarray) -> np.ndarray:
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[..., :3]), "rgb24")
    frame.color_primaries, frame.color_trc = clip.primaries, clip.transfer
    colours = reformatter.reformat(frame, dst_color_primaries=BT709, dst_color_trc=BT709).to_ndarray()
    return np.concatenate([colours, pixels[..., 3:]], axis=-1)


def _suffix(path: Path) -> str:
    """Returns the path's suffix in lower case, which is empty for a folder."""
    return "" if path.is_dir() else path.suffix.lower()


@contextmanager
def _video(
    draft: Path, path: Path, clip: Clip, kind: _Container, codec: _Codec, audio: Excerpt | None, comment: str
) -> Iterator[Sink]:
    with _output(draft, kind.muxer) as container, ExitStack() as stack:
        container.metadata["comment"] = comment
        stream = _add_picture(container, clip, codec)
        sound = stack.enter_context(soundtrack(container, kind.audio, audio)) if audio and kind.audio else None
        _start(container, path, clip)
        convert, times, unit = _converter(str(stream.codec_context.pix_fmt)), count(), 1 / Fraction(clip.rate)

        def write(pixels: np.ndarray) -> None:
            frame = convert(av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[-1] == 4 else "rgb24"))
            index = next(times)
            frame.pts, frame.duration, frame.time_base = index, 1, unit
            container.mux(stream.encode(frame))
            if sound:
                sound.advance((index + 1) * unit)

        yield write
        container.mux(stream.encode())
        if sound:
            sound.finish()
    if kind.muxer == "gif":  # FFmpeg writes no metadata there, so a comment block goes before the end mark.
        with draft.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\x21\xfe" + bytes([len(comment)]) + comment.encode() + b"\x00\x3b")


@contextmanager
def _output(draft: Path, muxer: str) -> Iterator[OutputContainer]:
    options = {"movflags": "+faststart"} if muxer in ("mp4", "mov") else {}
    container = av.open(f"file:{draft}", "w", format=muxer, container_options=options)
    try:
        yield container
    except BaseException:
        with suppress(av.FFmpegError):  # It would hide the first error.
            container.close()
        raise
    container.close()


def _add_picture(container: OutputContainer, clip: Clip, codec: _Codec) -> av.VideoStream:
    stream = container.add_stream(codec.name, rate=clip.rate, options=dict(codec.options))
    assert isinstance(stream, av.VideoStream)
    # Subsampled chroma needs even sizes. It is kept where possible, because some players know nothing else.
    is_odd = clip.height % 2 or clip.width % 2
    pixel_format = "yuv444p" if is_odd and codec.pixel_format == "yuv420p" else codec.pixel_format
    encoder = stream.codec_context
    encoder.height, encoder.width, encoder.pix_fmt = clip.height, clip.width, pixel_format
    encoder.sample_aspect_ratio = Fraction(clip.pixel_aspect)
    encoder.color_primaries, encoder.color_trc = clip.primaries, clip.transfer
    encoder.thread_type = "AUTO"  # PyAV's default cuts each frame into slices, which is slower and compresses worse.
    if pixel_format.startswith("yuv"):
        encoder.colorspace, encoder.color_range = BT709, ColorRange.MPEG
        # Where the scaler puts chroma. Untagged, it is read as lying further left, and moves on every pass.
        encoder.options = {**encoder.options, "chroma_sample_location": "center"}
    return stream


def _start(container: OutputContainer, path: Path, clip: Clip) -> None:
    try:
        container.start_encoding()
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise ValueError(
            f"cannot write {path}: its codec refuses height {clip.height} and width {clip.width} at {clip.rate} frames "
            "a second; write a folder of frames instead"
        ) from error


def _converter(pixel_format: str) -> Callable[[av.VideoFrame], av.VideoFrame]:
    """Returns a function that converts RGB to BT.709 in limited range, to a palette, or to RGB in another order."""
    if pixel_format == "pal8":
        return _with_palette
    colours: dict[str, Any] = {}
    if pixel_format.startswith("yuv"):
        colours = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG, "interpolation": _SCALER}
    reformatter = VideoReformatter()
    return lambda frame: reformatter.reformat(frame, format=pixel_format, **colours)


def _with_palette(frame: av.VideoFrame) -> av.VideoFrame:
    """Gives a frame a palette of its own, since one for the whole clip would need a second pass."""
    graph = Graph()
    split, palette, mapping = graph.add("split"), graph.add("palettegen"), graph.add("paletteuse")
    graph.link_nodes(video_source(graph, frame, Fraction(1)), split, mapping, graph.add("buffersink"))
    split.link_to(palette, 1, 0)
    palette.link_to(mapping, 0, 1)
    frame.pts = 0
    graph.push(frame)
    graph.push(None)
    return next(pull_frames(graph))


def _picture(draft: Path, options: dict[str, Any], comment: str) -> Sink:
    """Returns a sink for one picture. PNG and JPEG each take the comment under their own keyword."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", comment)
    return lambda pixels: Image.fromarray(pixels).save(draft, **options, comment=comment, pnginfo=text)


def _folder(draft: Path) -> Sink:
    numbers = count()
    return lambda pixels: Image.fromarray(pixels).save(draft / f"{next(numbers):06d}.png", **_PNG)
