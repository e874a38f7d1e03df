"""Applies FFmpeg's filters, which take frames as they are stored to upright RGB at a chosen size and rate."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import Interpolation

Filter = tuple[str, str]
"""A filter's name and arguments."""

TRANSPOSE: Filter = ("transpose", "cclock_flip")

# The scaler's default trades accuracy for speed, and its errors add up over several passes.
ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP


def orientation_filters(frame: av.VideoFrame) -> tuple[Filter, ...]:
    """Returns the nearest of the eight rotations and mirrorings to a frame's display matrix, which phones set."""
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


def filtered(
    frames: Iterable[av.VideoFrame], filters: Sequence[Filter], unit: Fraction, *, threads: int
) -> Iterator[av.VideoFrame]:
    """Takes frames, whose times count in `unit` seconds, through a chain of filters. `threads=0` takes every core."""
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
        yield from pull_frames(graph)


def video_source(graph: Graph, frame: av.VideoFrame, unit: Fraction) -> FilterContext:
    """Adds an input for frames like this one to a graph."""
    colours = f"colorspace={frame.colorspace}:range={frame.color_range}"
    picture = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:pixel_aspect=1"
    return graph.add("buffer", f"{picture}:{colours}:time_base={unit}")


def pull_frames(graph: Graph) -> Iterator[Any]:
    """Yields the frames that a graph can give without more input."""
    while True:
        try:
            frame = graph.pull()
        except (av.BlockingIOError, av.EOFError):
            return
        yield frame
