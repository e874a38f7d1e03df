"""Carries the sound of an excerpt into a video that is being written."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import chain

import av
from av.container import OutputContainer
from av.filter import Graph

from jaxvae.video._filters import ready
from jaxvae.video._movie import open_container
from jaxvae.video._read import Excerpt

_BITS_PER_CHANNEL = 128_000
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}  # Every encoder takes these. Others are mixed to stereo.
_SAMPLE_FORMATS = {"aac": "fltp", "libopus": "flt", "flac": "s32"}
_FULL_RATE = 48_000


class Soundtrack:
    """An audio stream of an output, which is filled as the picture advances and ends when that does."""

    def __init__(self, container: OutputContainer, stream: av.AudioStream, frames: Iterator[av.AudioFrame]) -> None:
        self._container, self._stream, self._frames, self._samples = container, stream, frames, 0
        self._rate = stream.codec_context.rate

    def advance(self, seconds: Fraction) -> None:
        while self._samples < seconds * self._rate and (frame := next(self._frames, None)) is not None:
            frame.pts, frame.time_base = self._samples, Fraction(1, self._rate)
            self._container.mux(self._stream.encode(frame))
            self._samples += frame.samples

    def finish(self) -> None:
        self._container.mux(self._stream.encode())


@contextmanager
def soundtrack(container: OutputContainer, codec: str, excerpt: Excerpt) -> Iterator[Soundtrack]:
    """Adds a stream for the main audio stream of the excerpt's file.

    The sound is encoded again, since only then can it be cut at any sample and go into any container.
    """
    with open_container(excerpt.source.path) as source:
        original = source.streams.best("audio")
        if (
            not isinstance(original, av.AudioStream)
            or original.codec_context is None
            or not original.codec_context.rate
        ):
            raise ValueError(f"{excerpt.source.path} has sound that FFmpeg cannot decode; remove that track first")
        layout, rate = _LAYOUTS.get(original.codec_context.layout.nb_channels, "stereo"), original.codec_context.rate
    rates = av.Codec(codec, "w").audio_rates
    stream = container.add_stream(codec, rate=rate if not rates or rate in rates else _FULL_RATE, layout=layout)
    assert isinstance(stream, av.AudioStream)
    encoder = stream.codec_context
    encoder.format, encoder.bit_rate = _SAMPLE_FORMATS[codec], _BITS_PER_CHANNEL * encoder.layout.nb_channels
    with closing(_samples(excerpt, encoder)) as frames:
        yield Soundtrack(container, stream, frames)


def _samples(excerpt: Excerpt, target: av.AudioCodecContext) -> Generator[av.AudioFrame]:
    """The sound from the excerpt's first frame on, with silence wherever the file has none."""
    origin, start = excerpt.source.origin, excerpt.source.timeline.seconds(excerpt.first)
    clock = "N/SR/TB" if origin is None else "PTS"
    filters = [
        ("asetpts", f"{clock}-({origin or 0}+{start})/TB"),
        ("atrim", "start=0"),
        ("aresample", "async=1:first_pts=0"),
        ("aformat", f"f={target.format.name}:r={target.rate}:cl={target.layout.name}"),
        ("asetnsamples", f"n={target.rate // 1000}:p=0"),  # So that it ends within a millisecond of the picture.
    ]
    graph = Graph()
    with open_container(excerpt.source.path) as source:
        stream = source.streams.best("audio")
        assert isinstance(stream, av.AudioStream)
        steps = [graph.add(name, arguments) for name, arguments in filters]
        graph.link_nodes(graph.add_abuffer(stream), *steps, graph.add("abuffersink")).configure()
        for frame in chain(source.decode(stream), [None]):
            graph.push(frame)
            yield from ready(graph)
