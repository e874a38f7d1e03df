"""Converts between the lengths of a video and of its latents."""

import dataclasses
import math

Span = tuple[int, int]
"""A start and a stop along one axis."""


@dataclasses.dataclass(frozen=True)
class FrameRatio:
    """The first latent frame stands for one frame, and each of the others for `ratio` frames."""

    ratio: int = 1

    @property
    def multiple(self) -> int:
        """A valid length is a multiple of this, plus `extra`."""
        return self.ratio

    @property
    def extra(self) -> int:
        return 1

    def frames_of(self, latents: int) -> int:
        return (latents - 1) * self.ratio + 1

    def latents_of(self, frames: int) -> int:
        return math.ceil(frames / self.ratio)

    def padded(self, frames: int) -> int:
        """Returns the least valid length that holds `frames`. A single frame is valid if it has a latent to itself."""
        return 1 if frames == 1 and self.extra else frames + (self.extra - frames) % self.multiple

    def round_trips(self, frames: int) -> bool:
        return self.padded(frames) == frames


@dataclasses.dataclass(frozen=True)
class UniformFrames(FrameRatio):
    """Every latent frame, the first included, stands for `ratio` frames."""

    @property
    def extra(self) -> int:
        return 0

    def frames_of(self, latents: int) -> int:
        return latents * self.ratio


@dataclasses.dataclass(frozen=True)
class PairedFrames(FrameRatio):
    """Latent frames go in pairs, as in CogVideoX. The first stands for one frame only if it is the odd one out."""

    @property
    def multiple(self) -> int:
        return 2 * self.ratio

    def frames_of(self, latents: int) -> int:
        return super().frames_of(latents) if latents % 2 else latents * self.ratio

    def round_trips(self, frames: int) -> bool:
        return frames % self.multiple in (0, 1)


@dataclasses.dataclass(frozen=True)
class FixedClips(FrameRatio):
    """A video is cut into clips of `latents` latent frames, each of which starts with a latent for one frame.

    It ends in a short clip of `overlap` latents. The encoder sees one clip. The decoder also sees the next clip's first
    `overlap` latents, and fades what it makes of them into that clip. With 3 latents and an overlap of 1::

        encode   a b c | d e f | g          decode   a b c d
                                                           d e f g
    """

    latents: int = 1
    overlap: int = 0

    @property
    def multiple(self) -> int:
        return self.frames_of(self.latents)

    @property
    def extra(self) -> int:
        return self.frames_of(self.overlap)

    def frames_of(self, latents: int) -> int:
        return latents * self.ratio - (self.ratio - 1) * math.ceil(latents / self.latents)

    def latents_of(self, frames: int) -> int:
        clips, rest = divmod(frames, self.multiple)
        return clips * self.latents + math.ceil(rest / self.ratio)
