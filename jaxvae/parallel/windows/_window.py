"""Plans, in plain Python, which rows each device needs for a sliding window over a split dimension."""

import dataclasses
import functools
import math

PADDING_MODES = ("zeros", "replicate", "reflect", "circular")

Rows = tuple[int | None, ...]
"""Row numbers of the whole array. None is a row of zeros; -1, -2, ... count back into a stream's history."""


@dataclasses.dataclass(frozen=True)
class Window:
    """A convolution's geometry along one dimension.

    `mode` fills the padding, at the array's true edges only. With a padding of 2 around `1 2 3`:

        zeros    0 0 1 2 3 0 0      replicate  1 1 1 2 3 3 3
        reflect  3 2 1 2 3 2 1      circular   2 3 1 2 3 1 2
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    mode: str = "zeros"

    def __post_init__(self) -> None:
        if self.mode not in PADDING_MODES:
            raise ValueError(f"The padding mode {self.mode!r} is unknown; choose one of {PADDING_MODES}.")
        if min(self.kernel, self.stride, self.dilation) < 1 or min(self.padding) < 0:
            raise ValueError(f"{self}: kernel, stride and dilation must be at least 1, and padding at least 0.")

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


@dataclasses.dataclass(frozen=True)
class WindowPlan:
    """Device `d` convolves, with no further padding, the rows `before[d] + body[d] + after[d]`.

    That gives it `out_block` results, from row `d * out_block` of the `out_size` that there are.
    """

    block: int
    out_size: int
    out_block: int
    before: tuple[Rows, ...]
    body: tuple[Rows, ...] | None
    """The rows between the halos, or None if they are each device's block as it lies, so that only halos move."""
    after: tuple[Rows, ...]
    unfinished: Rows
    """The rows from the next window's start to the array's end, which a stream must keep as its history."""


@functools.lru_cache(maxsize=4096)
def plan_window(size: int, devices: int, window: Window, history: int | None = None) -> WindowPlan:
    """Plans `window` over `size` rows that lie on `devices` devices in blocks of `ceil(size / devices)`.

    `history` rows of an earlier chunk, if given, take the place of the padding in front.
    """
    front, back = window.padding[0] if history is None else history, window.padding[1]
    if window.mode == "reflect" and (back >= size + (history or 0) or (history is None and front >= size)):
        raise ValueError(
            f"Reflecting a border of {window.padding} needs at least {max(window.padding) + 1} rows, columns or "
            f"frames, but there are {size}. Use a larger input."
        )

    def source(row: int) -> int | None:
        first, last = -(history or 0), size - 1
        if first <= row <= last:
            return row
        if window.mode == "zeros" or row > last + back:
            return None
        if window.mode == "circular":
            return row % size
        edge = first if row < first else last
        return edge if window.mode == "replicate" else 2 * edge - row

    out_size = max((front + size + back - window.reach) // window.stride + 1, 0)
    block, out_block = math.ceil(size / devices), math.ceil(out_size / devices)
    length = front + size + back if devices == 1 else (out_block - 1) * window.stride + window.reach
    starts = [d * out_block * window.stride - front for d in range(devices)]
    windows = [tuple(source(start + i) for i in range(length)) for start in starts]
    unfinished = tuple(source(row) for row in range(out_size * window.stride - front, size))

    local = [tuple(row if row < size else None for row in range(d * block, (d + 1) * block)) for d in range(devices)]
    if all(rows[front : front + block] == mine for rows, mine in zip(windows, local, strict=True)):
        before, after = tuple(rows[:front] for rows in windows), tuple(rows[front + block :] for rows in windows)
        return WindowPlan(block, out_size, out_block, before, None, after, unfinished)
    nothing = ((),) * devices
    return WindowPlan(block, out_size, out_block, nothing, tuple(windows), nothing, unfinished)
