"""Encodes batches of clips of one size. They are read in threads, sent as uint8, and encoded in segments."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxvae.models import VAE, Posterior, StreamState
from jaxvae.parallel.mesh import BATCH, TIME, Placement
from jaxvae.runtime.call import Call
from jaxvae.runtime.options import Options
from jaxvae.runtime.pixels import from_uint8
from jaxvae.video._clip import Clip
from jaxvae.video.caching._jobs import ClipJob, TooShort, padded_size

_READ_AHEAD_BYTES = 2 << 30
# A clip within both limits, as the usual training clips are, is read whole and encoded in one call.
_SHORT_FRAMES, _SHORT_BYTES = 129, 512 << 20
_SEGMENT_FRAMES = 16
_LARGEST_DEFAULT_CHUNK = 4


class ClipReader:
    """Reads a job's frames a segment at a time, and pads them by repeating the last row, column and frame.

    Attributes:
        error: Why the job has failed, in reading or at any later stage. Nothing more is read then.
    """

    def __init__(self, job: ClipJob, *, alpha: bool, is_long: bool) -> None:
        self.job = job
        self.error: Exception | None = None
        self._frames = job.excerpt.read(alpha=alpha, threads=0 if is_long else 1)
        self._count, self._last = 0, np.zeros(0, np.uint8)

    def read_into(self, pixels: np.ndarray) -> int:
        """Fills `(time, height, width, channels)` pixels, and returns how many frames have decoded so far."""
        try:
            if self.error:
                raise self.error
            self._fill(pixels)
        except Exception as error:
            self.error = error
            self._frames.close()
            raise
        if self._count == self.job.header.frames:
            self._frames.close()
        return self._count

    def _fill(self, pixels: np.ndarray) -> None:
        clip, promised, count = self.job.header.clip, self.job.header.frames, 0
        wanted = min(len(pixels), promised - self._count)
        for count, frame in enumerate(itertools.islice(self._frames, wanted), start=1):
            pixels[count - 1, : clip.height, : clip.width] = frame
        self._count += count
        if self._count == 0 or (count < wanted and self.job.excerpt.frames is not None):
            raise TooShort(f"{self.job.source.path} ended after {self._count} of a clip's {promised} frames")
        pixels[:count, clip.height :] = pixels[:count, clip.height - 1 : clip.height]
        pixels[:count, :, clip.width :] = pixels[:count, :, clip.width - 1 : clip.width]
        self._last = pixels[count - 1].copy() if count else self._last
        pixels[count:] = self._last


@dataclasses.dataclass
class Segment:
    """Consecutive frames of each clip in a batch. A short clip has only one segment.

    Attributes:
        readers: One for each clip. The segments of a batch share them.
        size: The padded frames, height and width of the whole clips.
        start: The index of its first frame.
        stop: The index after its last frame.
        reads: Each gives how many of its clip's frames have decoded so far, or raises what is wrong with the source.
        pixels: The frames on the host, while they are being read.
        sent: The frames on the devices: one array for each if the model takes pictures, and otherwise one in all.
    """

    readers: list[ClipReader]
    size: tuple[int, int, int]
    start: int
    stop: int
    reads: list[Future[int]]
    pixels: np.ndarray | None
    sent: list[jax.Array] = dataclasses.field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.stop == self.size[0]


class BatchEncoder:
    """A model on its devices. Every batch of a size has the same shape, so that a size compiles once.

    Attributes:
        takes_whole_clips: Whether a clip cannot be cut into segments without changing its latents.
    """

    def __init__(self, vae: VAE, per_device: int, options: Options, tiles: bool | None) -> None:
        self._place = Placement.find(options.get("mesh"), None, vae)
        self.vae, self.tiles, self._options = self._place.replicate(vae), tiles, options
        self._batch_size = per_device * self._place.layout.counts[BATCH]
        self._state: StreamState | None = None
        self.takes_whole_clips = not vae.is_framewise and bool(self.tiles or vae.streaming_refusal("encode"))

    def segments(self, jobs: Iterable[ClipJob], pool: ThreadPoolExecutor, threads: int) -> Iterator[Segment]:
        """Yields each batch's segments on the devices. Enough batches are begun to keep `threads` threads busy."""
        begun = deque[Segment]()
        for size, group in self._groups(jobs):
            # Short clips are read side by side. A long one is read alone for most of its length, so it gets every core.
            is_long = self._segment_end(size, 0) < size[0]
            readers = [ClipReader(job, alpha=self.vae.pixel_channels == 4, is_long=is_long) for job in group]
            begun.append(self._read(readers, size, 0, pool))
            while len(begun) > 1 and (
                sum(len(segment.readers) for segment in begun) > threads
                or sum(segment.pixels.nbytes for segment in begun if segment.pixels is not None) > _READ_AHEAD_BYTES
            ):
                yield from self._remaining_segments(begun.popleft(), pool)
        while begun:
            yield from self._remaining_segments(begun.popleft(), pool)

    def encode(self, segment: Segment) -> list[Posterior]:
        """Starts the work for a segment, and returns without waiting for it. Segments must come in order."""
        floats = (_as_floats(piece, self.vae.dtype) for piece in segment.sent)
        state, self._state = self._state if segment.start else None, None
        if self.vae.is_framewise or not segment.sent or (segment.start == 0 and segment.is_last):
            return [self.vae.encode(x, tiles=self.tiles, **self._options) for x in floats]
        # A model that attends to all earlier frames compiles for this number, so clips of similar lengths share it.
        room = None if segment.start else segment.stop * math.ceil(segment.size[0] / segment.stop)
        options: Options = {**self._options, "max_frames": room}
        posterior, self._state = self.vae.encode_step(next(floats), state, last=segment.is_last, **options)
        return [posterior]

    def memory_advice(self, segment: Segment) -> str:
        """Returns the command's flags that would make a segment of this size take less memory."""
        shape = (self._batch_size, *segment.size, self.vae.pixel_channels)
        call = Call.of(self.vae.spec, "encode", shape, self._options, arrays=self.vae, tiles=self.tiles)
        return call.memory_advice(as_flags=True)

    def fetch(self, posteriors: list[Posterior]) -> Posterior:
        """Returns a segment's posteriors joined and on the host, as `(batch, time, height, width, channels)`."""

        def joined(*pieces: jax.Array) -> np.ndarray:
            return np.concatenate([np.asarray(x) if x.ndim == 5 else np.asarray(x)[:, None] for x in pieces], 1)

        return jax.tree.map(joined, *posteriors)

    def _groups(self, jobs: Iterable[ClipJob]) -> Iterator[tuple[tuple[int, int, int], list[ClipJob]]]:
        waiting = defaultdict(list)
        for job in jobs:
            size = padded_size(self.vae, job.header.frames, job.header.clip)
            waiting[size].append(job)
            if len(waiting[size]) == self._batch_size:
                yield size, waiting.pop(size)
        yield from waiting.items()

    def _segment_end(self, size: tuple[int, int, int], start: int) -> int:
        """Returns where a segment ends. That is always a length that the model takes, so `encode_step` accepts it."""
        frames, height, width = size
        is_short = frames <= _SHORT_FRAMES and math.prod(size) * self.vae.pixel_channels <= _SHORT_BYTES
        if self.takes_whole_clips or is_short:
            return frames
        chunk = (self._options.get("chunk") or _LARGEST_DEFAULT_CHUNK) * self._place.layout.counts[TIME]
        step = 1 if self.vae.is_framewise else chunk * self.vae.time_ratio
        stop = start + max(_SEGMENT_FRAMES - _SEGMENT_FRAMES % step, step)
        return min(padded_size(self.vae, stop, Clip(height, width))[0], frames)

    def _read(
        self, readers: list[ClipReader], size: tuple[int, int, int], start: int, pool: ThreadPoolExecutor
    ) -> Segment:
        stop = self._segment_end(size, start)
        pixels = np.zeros((self._batch_size, stop - start, *size[1:], self.vae.pixel_channels), np.uint8)
        reads = [pool.submit(reader.read_into, pixels[index]) for index, reader in enumerate(readers)]
        return Segment(readers, size, start, stop, reads, pixels)

    def _remaining_segments(self, segment: Segment, pool: ThreadPoolExecutor) -> Iterator[Segment]:
        """Yields a segment and those after it, each while the next is being read. It stops once every clip fails."""
        while not all([read.exception() for read in segment.reads]):
            following = None if segment.is_last else self._read(segment.readers, segment.size, segment.stop, pool)
            yield self._send(segment)
            if following is None:
                return
            segment = following
        yield segment

    def _send(self, segment: Segment) -> Segment:
        assert segment.pixels is not None
        pieces = [segment.pixels]
        if self.vae.is_framewise:
            frames = np.moveaxis(segment.pixels, 1, 0)
            pieces = list(frames[:, :, None] if self.vae.is_video else frames)
        # Nothing refills these arrays, so they need not be copied first, as a model copies what it is given.
        mesh, spec = self._place.mesh, self._place.layout.spec(pieces[0].shape, even_only=True)
        sent = jax.device_put(pieces, None if mesh is None else NamedSharding(mesh, spec))
        segment.pixels, segment.sent = None, jax.block_until_ready(sent)
        return segment


@functools.partial(jax.jit, static_argnums=1)
def _as_floats(levels: jax.Array, dtype: np.dtype) -> jax.Array:
    return from_uint8(levels).astype(dtype)
