"""The one place that decides how a clip is cut into steps. Calls, streams, plans and commands all ask here."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

from jaxvae.kernels.conv import back_end_for
from jaxvae.models.clips import Clips
from jaxvae.models.options import Direction
from jaxvae.parallel.mesh import TIME, Placement

if TYPE_CHECKING:
    from jaxvae.models._base import VAE

_MOST_FILLED = 4
"""The largest chunk that a clip shorter than one chunk is filled up to. A larger one is a way to say "all at once"."""
_SINGLE_PICTURE_PIXELS = 2**20
"""A lone frame of more pixels than this is taken for a picture, and spared the memory of a stream's state."""
_SLOTS = 32
"""A memory of past latent frames is made in multiples of this, so that clips of many lengths share its programs."""


class Pace(NamedTuple):
    """What a network asks of the way that its input is cut. A model gives one for each direction."""

    first: int = 1
    """The input frames of a clip's first step, after which the state keeps its shapes. A stream waits for them."""
    chunk: int | None = None
    """Latent frames for a step, if the network knows better than the back end."""
    fixed: bool = False
    """That chunk is part of the model's arithmetic: nothing changes it, and frames left over join the first step."""
    looks_ahead: bool = False
    """Results lag behind the input, until a last step that is unlike the others flushes them."""
    remembers_all: bool = False
    """The state holds every past frame, so a stream must say how many there will be."""
    clips: Clips | None = None
    """The network keeps no state: it takes these clips one by one, as tiles in time."""
    tiles_at_once: int = 1
    """The most tiles of such clips that a device takes in a step, unless the caller's `chunk` says."""

    @classmethod
    def in_clips(cls, clips: Clips, direction: str, tiles_at_once: int = 1) -> "Pace":
        first = clips.stride(direction) + clips.ending(direction)
        return cls(first, looks_ahead=True, clips=clips, tiles_at_once=tiles_at_once)


class Leg(NamedTuple):
    """Some equal steps in a row, each of `frames` input frames."""

    frames: int
    times: int = 1
    first: bool = False
    last: bool = False
    filler: int = 0
    """How many of those frames are repeats of the clip's last, whose results are dropped."""


class Schedule(NamedTuple):
    """A call's frames: a head that starts the clip, some `chunks` of equal `size`, and a tail. Any may be absent.

    With a head of 1 and chunks of 2, six frames end in a tail or, where one program must serve all lengths, in filler::

        a | b c | d e | f          a | b c | d e | f f
    """

    head: int
    chunks: int = 0
    size: int = 1
    tail: int | None = None
    closes: bool = True
    """The final step is told that the clip ends, and leaves no state."""
    filler: int = 0

    @property
    def steps(self) -> int:
        return bool(self.head) + self.chunks + (self.tail is not None)

    @property
    def frames(self) -> int:
        """Filler included."""
        return self.head + self.chunks * self.size + (self.tail or 0)

    @property
    def legs(self) -> list[Leg]:
        """The steps in order. The call's first step, and one with filler, are legs of their own."""
        if self.steps == 1:
            return [Leg(self.frames, first=self.head > 0, last=self.closes)]
        opening = Leg(self.head, first=True) if self.head else Leg(self.size)
        legs = [opening, Leg(self.size, self.chunks - (not self.head) - bool(self.filler))]
        if self.filler:
            legs.append(Leg(self.size, filler=self.filler))
        if self.tail is not None:
            legs.append(Leg(self.tail, last=self.closes))
        return [leg for leg in legs if leg.times]


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """Cuts the inputs of one direction of a model, at one picture size, on one mesh or device.

    Attributes:
        shape: Of an input: pixels to encode, latents to decode. Its length plays no part.
        chunk, implementation, remat: The caller's options.
    """

    vae: "VAE"
    direction: Direction
    shape: tuple[int, ...]
    place: Placement
    chunk: int | None = None
    implementation: str | None = None
    remat: bool = False

    @property
    def streams(self) -> bool:
        return self.vae.streaming_refusal(self.direction) is None

    @property
    def pace(self) -> Pace:
        return self.vae._pace(self.direction) if self.streams else Pace()

    @property
    def size(self) -> int:
        """The input frames of a steady step, over all the devices along time."""
        if self.pace.clips:
            return self.pace.clips.stride(self.direction) * self.place.layout.counts[TIME]
        if self.pace.fixed:
            return self._ratio * (self.pace.chunk or 1)
        return self._least * (self.chunk or self.pace.chunk or self._liked_chunk())

    def schedule(self, frames: int, *, starts: bool, ends: bool, on_host: bool) -> Schedule:
        """For `frames` that may start a clip and may end it.

        One program for all of a call's steps is made for its length in any case. Steps that are driven `on_host` are
        cut so that they serve other lengths too.
        """
        if not self.streams or self.pace.clips:
            return Schedule(frames)
        pace, size = self.pace, self.size
        head = self._head(frames) if starts else 0
        rest = frames - head
        if on_host and starts and ends and not pace.looks_ahead:
            if not rest:
                return Schedule(head, closes=head < pace.first or self._is_picture())
            if rest >= size or size <= _MOST_FILLED * self._least:
                return Schedule(head, math.ceil(rest / size), size, closes=False, filler=-rest % size)
        if not (self.chunk or pace.chunk):  # A remainder would be one more set of kernels to compile.
            size = self._least * math.gcd(size // self._least, rest // self._least)
        chunks, tail = divmod(rest, size)
        closes = ends and (pace.looks_ahead or not on_host)
        if ends and pace.looks_ahead and not tail and (chunks or not head):
            return Schedule(head, max(chunks - 1, 0), size, size if chunks else 0)
        return Schedule(head, chunks, size, tail or None, closes)

    def calls(self, frames: int) -> list[Leg]:
        """The calls in which to stream a clip of `frames`, so that every length takes the same programs.

        The caller adds the filler. A model that looks ahead takes none, and is flushed by a last call instead.
        """
        head, size = self._head(frames), self.size
        if head == frames:
            return [Leg(frames, first=True, last=True)]
        if self.pace.looks_ahead:
            chunks = (frames - head - 1) // size
            return Schedule(head, chunks, size, frames - head - chunks * size).legs
        return Schedule(head, math.ceil((frames - head) / size), size, filler=(head - frames) % size).legs

    def room(self, frames: int) -> int:
        """A `max_frames` for a clip of `frames` and its filler, which clips of other lengths share."""
        filled = sum(leg.frames * leg.times for leg in self.calls(frames))
        return filled + -filled % (_SLOTS * self._ratio)

    def slots(self, max_frames: int | None) -> int | None:
        """How many latent frames a state must have room for."""
        return math.ceil(max_frames / self._ratio) if max_frames and self.pace.remembers_all else None

    @property
    def _ratio(self) -> int:
        return self.vae.time_ratio if self.direction == "encode" else 1

    @property
    def _least(self) -> int:
        """The input frames that give each device along time one latent frame."""
        return self._ratio * self.place.layout.counts[TIME]

    def _head(self, frames: int) -> int:
        pace = self.pace
        if pace.looks_ahead and frames <= pace.first + (pace.chunk or 1):
            return frames
        return min(frames, pace.first + (frames % pace.first if pace.fixed else 0))

    def _frame_pixels(self) -> int:
        """Of one frame of every sample, on one device."""
        batch, _, height, width = self.place.layout.block((self.shape[0], 1, *self.shape[-3:]))
        return batch * height * width * (self.vae.space_ratio**2 if self.direction == "decode" else 1)

    def _is_picture(self) -> bool:
        return self.vae.is_framewise or self._frame_pixels() > _SINGLE_PICTURE_PIXELS

    def _liked_chunk(self) -> int:
        if self.remat:
            return 1
        back_end = back_end_for(self.place.target, self.vae.dtype, self.implementation)
        return back_end.chunk(self.vae.time_ratio * self._frame_pixels())
