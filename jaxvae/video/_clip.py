"""Describes a clip apart from its pixels: its size, its rate, and when each of its frames is shown."""

import math
import numbers
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
DEFAULT_RATE = Fraction(25)

# ITU-T H.273 numbers colour primaries and transfer curves. In both tables 1 is BT.709.
BT709 = 1

_MAX_RATIO_TERM = 2**31 - 1  # FFmpeg holds a ratio as two 32-bit integers.


@dataclass(frozen=True)
class Clip:
    """The size and timing of upright RGB frames, and what a player needs to show them.

    Args:
        height: Rows of pixels.
        width: Columns of pixels.
        rate: Frames per second, as a `Fraction`.
        pixel_aspect: A pixel's width over its height.
        primaries: The H.273 number of the colour primaries. They are carried from input to output.
        transfer: The H.273 number of the transfer curve, carried likewise.
    """

    height: int
    width: int
    rate: Fraction = DEFAULT_RATE
    pixel_aspect: Fraction = Fraction(1)
    primaries: int = BT709
    transfer: int = BT709

    def __post_init__(self) -> None:
        check_size(self.height, self.width)
        for name in ("rate", "pixel_aspect"):
            ratio = getattr(self, name)
            if not isinstance(ratio, int | Fraction):
                raise ValueError(f"{name} must be an int or a Fraction, such as Fraction(30000, 1001); got {ratio!r}")
            if ratio <= 0 or max(ratio.numerator, ratio.denominator) > _MAX_RATIO_TERM:
                raise ValueError(f"{name} must be a positive ratio of two 32-bit integers; got {ratio}")
        if not (0 <= self.primaries < 256 and 0 <= self.transfer < 256):
            raise ValueError(f"primaries and transfer must lie in 0..255; got {self.primaries} and {self.transfer}")


def check_size(height: int, width: int, what: str = "a picture") -> None:
    """Refuses an empty picture, or one so large that it is more likely a mistake than a video."""
    if min(height, width) < 1:
        raise ValueError(f"a picture needs at least one row and one column; got height {height} and width {width}")
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise ValueError(
            f"{what} of height {height} and width {width} is over the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_PIXELS} in all; scale it down first"
        )


def as_rate(rate: float | Fraction, name: str = "rate") -> Fraction:
    """Returns a number of frames per second as a fraction. A float becomes one with small terms."""
    if not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
        raise ValueError(f"{name}={rate!r} must be a positive number of frames a second, like 24 or 12.5")
    return rate if isinstance(rate, Fraction) else Fraction(float(rate)).limit_denominator(1001)


@dataclass(frozen=True)
class Timeline:
    """The start of each frame and then the end of the last, in ticks of `unit` seconds from the first frame."""

    ticks: np.ndarray
    unit: Fraction

    @classmethod
    def even(cls, frames: int, rate: Fraction) -> Self:
        return cls(np.arange(frames + 1), 1 / rate)

    def __len__(self) -> int:
        return len(self.ticks) - 1

    def seconds(self, index: int) -> Fraction:
        """Returns when a frame starts. The index after the last frame's gives the duration."""
        return int(self.ticks[index]) * self.unit

    def index_at(self, seconds: Fraction) -> int:
        """Returns the first frame that starts at or after a time, which is rounded to a tick as FFmpeg rounds it."""
        tick = min(round_half_up(seconds / self.unit), int(self.ticks[-1]))
        return int(np.searchsorted(self.ticks, tick))

    def rate(self, stated: Fraction) -> Fraction:
        """Returns the stated rate, or the mean where the frames come so unevenly that the duration would change."""
        gaps, duration = np.diff(self.ticks[:-1]), self.seconds(len(self))
        is_even = len(gaps) == 0 or np.ptp(gaps) <= 1
        if is_even or abs(duration * stated - len(self)) < Fraction(1, 2):
            return stated
        return (len(self) / duration).limit_denominator(1001)


def round_half_up(value: Fraction) -> int:
    return math.floor(value + Fraction(1, 2))
