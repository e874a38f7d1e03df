"""Carries the sound of an excerpt into a video that is being written."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import chain, groupby

import av
from av.container import InputContainer, OutputContainer
from av.filter import Graph

from jaxvae.video._filters import pull_frames
from jaxvae.video._read import Excerpt
from jaxvae.video._video_file import as_fraction, open_container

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
        """Encodes the sound up to this time."""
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
        if not (isinstance(original, av.AudioStream) and original.codec_context and original.codec_context.rate):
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
    """Yields the sound from the excerpt's first frame on, with silence wherever the file has none."""
    origin, start = excerpt.source.origin, excerpt.source.timeline.seconds(excerpt.first)
    clock = "N/SR/TB" if origin is None else "PTS"
    filters = [
        ("asetpts", f"{clock}-({origin or 0}+{start})/TB"),
        ("atrim", "start=0"),
        ("aresample", "async=1:first_pts=0"),
        ("aformat", f"f={target.format.name}"),
        ("asetnsamples", f"n={target.rate // 1000}:p=0"),  # So that it ends within a millisecond of the picture.
    ]
    graph = Graph()
    with open_container(excerpt.source.path) as source:
        stream = source.streams.best("audio")
        assert isinstance(stream, av.AudioStream)
        steps = [graph.add(name, arguments) for name, arguments in filters]
        entry = graph.add_abuffer(
            sample_rate=target.rate,
            format=target.format.name,
            layout=target.layout.name,
            time_base=Fraction(1, target.rate),
        )
        graph.link_nodes(entry, *steps, graph.add("abuffersink")).configure()
        for frame in chain(_converted(_decoded(source, stream), target), [None]):
            graph.push(frame)
            yield from pull_frames(graph)


def _decoded(source: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Yields the stream's frames from the first packet that decodes, since a recording may start inside a packet."""
    has_started = False
    for packet in source.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if has_started:
                raise
            continue
        has_started = has_started or bool(frames)
        yield from frames


def _converted(frames: Iterator[av.AudioFrame], target: av.AudioCodecContext) -> Iterator[av.AudioFrame]:
    """Converts frames to the encoder's format. A broadcast changes its channels and rate between programmes."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler(target.format, target.layout, target.rate)
        for frame in chain(alike, [None]):
            for converted in resampler.resample(frame):
                if converted.pts is not None and converted.time_base is not None:
                    converted.pts = round(converted.pts * as_fraction(converted.time_base) * target.rate)
                yield converted
