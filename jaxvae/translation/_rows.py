"""Recognises padding, cropping and upsampling, however they are spelt.

Slices, repeats and concatenations of one video only choose among its rows, columns and frames. Those choices are
followed at each sampled size, and where they amount to `Upsample` and `Pad`, they are written so.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxvae.translation._builder import Builder, Filled
from jaxvae.translation._program import Array, Call, Frame
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Tensor

ZERO = -1
"""The index that stands for a row of zeros."""

MODES = {"zeros": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}
_MOST_PADDING = 64

Indices = Sequence[np.ndarray]
"""The source's index for each row of the result, at each sample."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Says that a video is a choice of the rows of `source`, along each axis of time and space."""

    source: Array
    indices: Mapping[int, Indices]
    scope: tuple[Frame, ...]

    @classmethod
    def of(cls, b: Builder, x: Tensor, *, follow: bool = True) -> "Rows":
        """Returns the choice that `x` is, going back no further than the call of the current submodule."""
        origin = x.array.origin
        if follow and isinstance(origin, Rows) and origin.scope == b.scope:
            return origin
        return cls(x.array, {i: [np.arange(n) for n in x.array.shape[i].values] for i in range(1, x.space)}, b.scope)

    def along(self, axis: int, indices: Indices) -> "Rows":
        return dataclasses.replace(self, indices={**self.indices, axis: indices})


class _Resampling(NamedTuple):
    """Repeats each row, and then pads or crops."""

    repeats: int
    padding: tuple[int, int]
    mode: str


def padded(rows: np.ndarray, before: int, after: int, mode: str) -> np.ndarray:
    """Pads indices as PyTorch pads rows. A negative amount crops."""
    options = {"constant_values": ZERO} if mode == "zeros" else {}
    rows = np.pad(rows, (max(before, 0), max(after, 0)), MODES[mode], **options)  # type: ignore[call-overload]
    return rows[max(-before, 0) : max(len(rows) - max(-after, 0), 0)]


def _resampling(indices: Indices, size: Size) -> _Resampling | None:
    pairs = sorted(zip(size.values, indices, strict=True), key=lambda pair: -pair[0])
    (longest, first), (shortest, last) = pairs[0], pairs[-1]
    counts = range(1, 17) if size.is_fixed else [(len(first) - len(last)) // (longest - shortest)]
    for repeats in counts if len(first) and shortest else ():
        extra = len(first) - longest * repeats
        for before in sorted(range(-_MOST_PADDING, _MOST_PADDING + 1), key=lambda n: abs(n) + abs(extra - n)):
            # The middle of the result rules out nearly every candidate.
            middle = min(max(len(first) // 2, before), before + longest * repeats - 1)
            if repeats < 1 or not 0 <= middle < len(first) or first[middle] != (middle - before) // repeats:
                continue
            for mode in MODES:
                made = (padded(np.arange(n).repeat(repeats), before, extra - before, mode) for n, _ in pairs)
                if all(np.array_equal(rows, wanted) for rows, (_, wanted) in zip(made, pairs, strict=True)):
                    return _Resampling(repeats, (before, extra - before), mode)
    return None


def resample(b: Builder, like: Tensor, rows: Rows) -> Tensor | None:
    """Writes a choice of rows as layers, or returns None if it is no upsampling, padding or cropping."""
    found = [_resampling(indices, rows.source.shape[axis]) for axis, indices in rows.indices.items()]
    steps = [step for step in found if step is not None]
    if len(steps) < len(found):
        return None
    y, shape = rows.source, list(rows.source.shape)
    if any(step.repeats > 1 for step in steps):
        shape[1:-1] = [size * step.repeats for size, step in zip(shape[1:-1], steps, strict=True)]
        layer = Call("nn.Upsample", {"factors": without_time([step.repeats for step in steps], 1)}, 1)
        y = b.apply(Tensor.of(Array(tuple(shape))), layer, y).array
    for mode in dict.fromkeys(step.mode for step in steps if any(step.padding)):
        padding = [step.padding if step.mode == mode else (0, 0) for step in steps]
        shape[1:-1] = [size + sum(pair) for size, pair in zip(shape[1:-1], padding, strict=True)]
        layer = Call("nn.Pad", {"padding": without_time(padding, (0, 0)), "mode": mode}, 1, {"mode": "zeros"})
        y = b.apply(Tensor.of(Array(tuple(shape))), layer, y).array
    if y is not rows.source:
        y.origin = rows
    return dataclasses.replace(like, array=y)


def without_time(values: Sequence[object], neutral: object) -> tuple[object, ...]:
    """Returns a layer's setting for (time, height, width) as one for (height, width), if time is left alone."""
    return tuple(values[1:] if len(values) == 3 and values[0] == neutral else values)


Choice = Callable[[np.ndarray, int], np.ndarray]
"""Takes the indices along an axis and the number of the sample, and returns those that are chosen."""


def choose(
    b: Builder, x: Tensor, like: Tensor, choices: Mapping[int, Choice], otherwise: Callable[[], Tensor]
) -> Tensor:
    """Chooses rows along some axes: by layers where possible, and `otherwise` by code that is still followed."""
    if not all(0 < axis < x.space for axis in choices) or len(x.axes) != x.space + 1:
        return otherwise()
    candidates = []
    for follow in (True, False):
        rows = Rows.of(b, x, follow=follow)
        for axis, choice in choices.items():
            rows = rows.along(axis, [choice(indices, sample) for sample, indices in enumerate(rows.indices[axis])])
        candidates.append(rows)
    y = resample(b, like, candidates[0]) or resample(b, like, candidates[1]) or otherwise()
    if y.array not in (x.array, candidates[0].source):
        y.array.origin = candidates[0]
    return y


def concatenation(b: Builder, parts: Sequence[Tensor], axis: int) -> Rows | None:
    """Returns the choice that these parts make when joined, if all are zeros or come from one video."""
    if not 0 < axis < parts[0].space or len(parts[0].axes) != parts[0].space + 1:
        return None
    choices = [
        None if x.array.origin == Filled(0) else Rows.of(b, dataclasses.replace(x, space=parts[0].space)) for x in parts
    ]
    known = [rows for rows in choices if rows is not None]
    for rows in known:
        others = (
            pair for i in rows.indices if i != axis for pair in zip(rows.indices[i], known[0].indices[i], strict=True)
        )
        if rows.source is not known[0].source or not all(np.array_equal(*pair) for pair in others):
            return None
    pieces = [
        [np.full(n, ZERO) for n in x.array.shape[axis].values] if rows is None else rows.indices[axis]
        for x, rows in zip(parts, choices, strict=True)
    ]
    return known[0].along(axis, [np.concatenate(sample) for sample in zip(*pieces, strict=True)]) if known else None
