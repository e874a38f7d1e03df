"""Describes how a call's frames are divided into steps."""

from typing import NamedTuple


class Chunk(NamedTuple):
    """The part of a clip that one call runs on."""

    frames: int
    """The input frames that go through the model, with repeats of the last if there are too few."""
    spent: int
    """The input frames that are not needed again. Any others wait for the next call."""
    starts: bool = True
    ends: bool = True
    max_frames: int | None = None


class StepGroup(NamedTuple):
    """Some equal steps in a row, each of `frames` input frames."""

    frames: int
    times: int = 1
    first: bool = False
    last: bool = False
    padding: int = 0
    """The number of those frames that are repeats of the clip's last, whose results are dropped."""


class Schedule(NamedTuple):
    """A call's frames: a head that starts the clip, some `chunks` of equal `size`, and a tail. Any may be absent.

    With a head of 1 and chunks of 2, six frames end in a tail or, if one program must serve all lengths, in padding::

        a | b c | d e | f          a | b c | d e | f f
    """

    head: int
    chunks: int = 0
    size: int = 1
    tail: int | None = None
    closes: bool = True
    """The final step is told that the clip ends, and leaves no state."""
    padding: int = 0

    @property
    def steps(self) -> int:
        return bool(self.head) + self.chunks + (self.tail is not None)

    @property
    def frames(self) -> int:
        """The frames of all the steps, padding included."""
        return self.head + self.chunks * self.size + (self.tail or 0)

    @property
    def groups(self) -> list[StepGroup]:
        """The steps in order. The call's first step, and one with padding, are groups of their own."""
        if self.steps == 1:
            return [StepGroup(self.frames, first=self.head > 0, last=self.closes)]
        opening = StepGroup(self.head, first=True) if self.head else StepGroup(self.size)
        groups = [opening, StepGroup(self.size, self.chunks - (not self.head) - bool(self.padding))]
        if self.padding:
            groups.append(StepGroup(self.size, padding=self.padding))
        if self.tail is not None:
            groups.append(StepGroup(self.tail, last=self.closes))
        return [group for group in groups if group.times]
