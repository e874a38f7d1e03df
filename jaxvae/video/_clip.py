"""What a clip is apart from its pixels, and the limit on its size."""

import math
import numbers
from dataclasses import dataclass
from fractions import Fraction

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
DEFAULT_RATE = Fraction(25)

# ITU-T H.273 numbers colour primaries and transfer curves. In both tables 1 is BT.709.
BT709 = 1

_MAX_RATIO_TERM = 2**31 - 1  # FFmpeg holds a ratio as two 32-bit integers.


@dataclass(frozen=True)
class Clip:
    """The size and timing of upright RGB frames, and what a player needs to show them.

    Attributes:
        height: Rows of pixels.
        width: Columns of pixels.
        rate: Frames per second, as a `Fraction`.
        pixel_aspect: A pixel's width over its height.
        primaries: The H.273 number of the colour primaries. They are carried from input to output, never converted.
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
    """A number of frames per second as a fraction with small terms, where it is not a fraction already."""
    if not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
        raise ValueError(f"{name}={rate!r} must be a positive number of frames a second, like 24 or 12.5")
    return rate if isinstance(rate, Fraction) else Fraction(float(rate)).limit_denominator(1001)
