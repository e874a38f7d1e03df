"""Groups frames that arrive one by one into the calls of a stream, so that every length takes the same programs."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxvae.runtime.scheduler import Scheduler


class Block(NamedTuple):
    """The input of one call, padded with repeats of its last frame."""

    frames: list[np.ndarray]
    last: bool
    results: int | None = None
    """How many frames of the call's result count; by default all."""


def stream_blocks(scheduler: Scheduler, frames: Iterator[np.ndarray], expected: int) -> Iterator[Block]:
    """Yields the blocks for a stream of about `expected` frames. Pixels are padded to a length that the model takes."""
    spec, encodes, size = scheduler.call.spec, scheduler.call.direction == "encode", scheduler.step_frames
    fed = 0
    for block, is_last in batched(frames, scheduler.stream_calls(expected)[0].frames, size):
        length = spec.frames.padded(fed + len(block)) - fed if encodes and spec.frames else len(block)
        if not fed or scheduler.looks_ahead:
            yield Block(padded(block, length), is_last)
        else:
            yield Block(padded(block, size), False, length // spec.time_ratio if encodes else length * spec.time_ratio)
        fed += length


def batched(frames: Iterator[np.ndarray], first: int, size: int) -> Iterator[tuple[list[np.ndarray], bool]]:
    """Yields a list of `first` frames and then lists of `size`, each with whether it is the last one."""
    block = list(itertools.islice(frames, first))
    while block:
        following = list(itertools.islice(frames, 1))
        yield block, not following
        block = following + list(itertools.islice(frames, size - 1))


def padded(block: list[np.ndarray], length: int) -> list[np.ndarray]:
    return block + block[-1:] * (length - len(block))
