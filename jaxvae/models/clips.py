"""The arithmetic of a model that takes time in clips of one length, each of which goes through it alone."""

import dataclasses
import math
from typing import NamedTuple

Span = tuple[int, int]
"""Start and stop along one axis."""


class Portion(NamedTuple):
    """What a call does with the input frames that it has."""

    ready: int
    """So many go through the model, with repeats of the last if there are too few."""
    spent: int
    """So many are not needed again."""


@dataclasses.dataclass(frozen=True)
class Clips:
    """A clip's first frame has a latent to itself, and each of its other `latents` stands for `ratio` frames.

    A video ends in a short clip of `overlap` latents. The encoder sees one clip. The decoder also sees the next clip's
    first `overlap` latents, and fades what it makes of them into that clip. With 3 latents and an overlap of 1::

        encode   a b c | d e f | g          decode   a b c d
                                                           d e f g
    """

    ratio: int
    latents: int
    overlap: int

    @property
    def frames(self) -> int:
        return self.frames_of(self.latents)

    @property
    def overlap_frames(self) -> int:
        return self.frames_of(self.overlap)

    def frames_of(self, latents: int) -> int:
        return latents * self.ratio - (self.ratio - 1) * math.ceil(latents / self.latents)

    def latents_of(self, frames: int) -> int:
        clips, rest = divmod(frames, self.frames)
        return clips * self.latents + math.ceil(rest / self.ratio)

    def stride(self, direction: str) -> int:
        """From one clip to the next, in input frames."""
        return self.frames if direction == "encode" else self.latents

    def ending(self, direction: str) -> int:
        """The input frames of the short clip."""
        return self.overlap_frames if direction == "encode" else self.overlap

    def spans(self, direction: str, length: int) -> tuple[list[Span], list[Span]]:
        """In latents and in frames, the pieces of an input whose `length` is some portion's `ready`."""
        latents = self.latents_of(length) if direction == "encode" else length
        more = 0 if direction == "encode" else self.overlap
        small = [(start, min(start + self.latents + more, latents)) for start in range(0, latents - more, self.latents)]
        return small, [(self.frames_of(start), self.frames_of(stop)) for start, stop in small]

    def portion(self, direction: str, length: int, *, starts: bool, ends: bool) -> Portion:
        """For `length` input frames, which begin at a clip's start."""
        if direction == "encode":
            ready = length if ends else length - length % self.frames
            return Portion(ready, ready)
        beyond = (length - self.overlap) / self.latents
        clips = max(math.ceil(beyond), int(starts)) if ends else max(math.floor(beyond), 0)
        return Portion(clips and clips * self.latents + self.overlap, length if ends else clips * self.latents)
