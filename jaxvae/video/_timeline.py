"""When each frame of a file is shown."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np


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
        """When a frame starts. The index after the last frame's gives the duration."""
        return int(self.ticks[index]) * self.unit

    def index_at(self, seconds: Fraction) -> int:
        """The first frame that starts at or after a time, which is rounded to a tick as FFmpeg rounds it."""
        tick = min(nearest(seconds / self.unit), int(self.ticks[-1]))
        return int(np.searchsorted(self.ticks, tick))

    def rate(self, stated: Fraction) -> Fraction:
        """The stated rate, or the mean where the frames come so unevenly that the duration would change."""
        gaps, duration = np.diff(self.ticks[:-1]), self.seconds(len(self))
        is_even = len(gaps) == 0 or np.ptp(gaps) <= 1
        if is_even or abs(duration * stated - len(self)) < Fraction(1, 2):
            return stated
        return (len(self) / duration).limit_denominator(1001)


def nearest(value: Fraction) -> int:
    """Rounds halves up, where `round` takes them to the even number."""
    return math.floor(value + Fraction(1, 2))
