"""FFmpeg's filters: from frames as they are stored to upright RGB at a chosen size and rate."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from jaxvae.video._appearance import on_white
from jaxvae.video._clip import Clip

Filter = tuple[str, str]
"""A filter's name and arguments."""

TRANSPOSE: Filter = ("transpose", "cclock_flip")

# The scaler's default trades accuracy for speed, and its errors add up over several passes.
ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
_SCALER = Interpolation.BICUBIC | ACCURATE


def turns(frame: av.VideoFrame) -> tuple[Filter, ...]:
    """The nearest of the eight turns and mirrorings to a frame's display matrix, which phones set."""
    # PyAV frees a colour profile's name twice if it is asked for any of the frame's side data.
    (plain,) = filtered([frame], [("sidedata", "mode=delete:type=ICC_PROFILE")], Fraction(1), threads=1)
    data = plain.side_data.get("DISPLAYMATRIX")
    if data is None:
        return ()
    matrix = np.frombuffer(bytes(data), np.int32, 9).reshape(3, 3)[:2, :2].astype(float)
    is_transposed = abs(matrix[0, 1]) > abs(matrix[0, 0])
    across, down = np.diag(matrix[::-1] if is_transposed else matrix)
    steps = {TRANSPOSE: is_transposed, ("hflip", ""): across < 0, ("vflip", ""): down < 0}
    return tuple(step for step, is_needed in steps.items() if is_needed)


def in_rgb(
    frames: Iterable[av.VideoFrame],
    clip: Clip,
    upright: Sequence[Filter],
    size: tuple[int, int] | None,
    *,
    has_alpha: bool,
    alpha: bool,
    threads: int,
) -> Iterator[av.VideoFrame]:
    """Yields a clip's frames in RGB, or with `alpha` in RGBA. With `size`, they cover it and its middle is kept.

    Frames that have transparency (`has_alpha`) are put on white, or else weighted by their alpha, before they are
    scaled. Otherwise the colours of transparent pixels would show along the edges.
    """
    height, width = (clip.height, clip.width) if size is None else covering(clip, size)
    crop = [] if size in (None, (height, width)) else [("crop", "h={}:w={}".format(*size))]
    if TRANSPOSE in upright:
        height, width = width, height
    # FFmpeg's scaler is called directly, because its filter ignores where a frame says that its chroma lies.
    scale = functools.partial(VideoReformatter().reformat, interpolation=_SCALER, threads=threads)
    convert = functools.partial(VideoReformatter().reformat, interpolation=_SCALER, threads=threads)

    def scaled(frame: av.VideoFrame) -> av.VideoFrame:
        if not has_alpha or frame.format.name == "rgb24":
            frame = scale(frame, width, height, "rgb24")
            return convert(frame, format="rgba") if alpha else frame
        pixels = np.ascontiguousarray(convert(frame, format="rgba").to_ndarray())
        if alpha:  # Pillow weights the colours as it scales.
            return av.VideoFrame.from_ndarray(np.array(Image.fromarray(pixels).resize((width, height))), "rgba")
        return scale(av.VideoFrame.from_ndarray(on_white(pixels), "rgb24"), width, height, "rgb24")

    return filtered(map(scaled, frames), [*upright, *crop], Fraction(1), threads=threads)


def covering(clip: Clip, size: tuple[int, int]) -> tuple[int, int]:
    """The smallest height and width in square pixels that have the picture's shape and cover `size`."""
    shape = Fraction(clip.width, clip.height) * clip.pixel_aspect
    return max(size[0], round(size[1] / shape)), max(size[1], round(size[0] * shape))


def filtered(
    frames: Iterable[av.VideoFrame], filters: Sequence[Filter], unit: Fraction, *, threads: int
) -> Iterator[av.VideoFrame]:
    """Takes frames, whose times count in `unit` seconds, through a chain of filters. No `threads` means every core."""
    if not filters:
        yield from frames
        return
    graph = Graph()
    graph.threads = threads
    for index, frame in enumerate(chain(frames, [None])):  # None ends the clip.
        if index == 0:
            if frame is None:
                return
            steps = [graph.add(name, arguments) for name, arguments in filters]
            graph.link_nodes(video_source(graph, frame, unit), *steps, graph.add("buffersink")).configure()
        graph.push(frame)
        yield from ready(graph)


def video_source(graph: Graph, frame: av.VideoFrame, unit: Fraction) -> FilterContext:
    """Adds an entry for frames like this one."""
    colours = f"colorspace={frame.colorspace}:range={frame.color_range}"
    picture = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:pixel_aspect=1"
    return graph.add("buffer", f"{picture}:{colours}:time_base={unit}")


def ready(graph: Graph) -> Iterator[Any]:
    """The frames that a graph can give without more input."""
    while True:
        try:
            frame = graph.pull()
        except (av.BlockingIOError, av.EOFError):
            return
        yield frame
