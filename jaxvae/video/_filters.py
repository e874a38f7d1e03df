"""FFmpeg's filters: from frames as they are stored to upright RGB at a chosen size and rate."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import Interpolation, VideoReformatter

from jaxvae.video._clip import Clip, check_size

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
    alpha: bool,
    threads: int,
) -> Iterator[av.VideoFrame]:
    """A clip's frames in RGB. With `size`, they are scaled to cover it, and its middle is kept."""
    height, width = (clip.height, clip.width) if size is None else _covering(clip, size)
    crop = [] if size in (None, (height, width)) else [("crop", "h={}:w={}".format(*size))]
    if TRANSPOSE in upright:
        height, width = width, height
    scaler, pixel_format = VideoReformatter(), "rgba" if alpha else "rgb24"

    # FFmpeg's scaler is called directly, because its filter ignores where a frame says that its chroma lies.
    def scaled(frame: av.VideoFrame) -> av.VideoFrame:
        return scaler.reformat(frame, width, height, pixel_format, interpolation=_SCALER, threads=threads)

    return filtered(map(scaled, frames), [*upright, *crop], Fraction(1), threads=threads)


def _covering(clip: Clip, size: tuple[int, int]) -> tuple[int, int]:
    """The smallest height and width in square pixels that have the picture's shape and cover `size`."""
    shape = Fraction(clip.width, clip.height) * clip.pixel_aspect
    height, width = max(size[0], round(size[1] / shape)), max(size[1], round(size[0] * shape))
    check_size(height, width, "scaled to cover the size asked for, a picture")
    return height, width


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
