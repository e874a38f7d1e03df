"""Sizes that depend on the input's, each known by its values at a dozen input shapes that the export allows."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

SAMPLES = 12


@dataclasses.dataclass(frozen=True)
class Size:
    """A whole number at each sampled input shape. The first of those is the one that was exported."""

    values: tuple[int, ...]

    @classmethod
    def of(cls, value: "Size | int") -> "Size":
        return value if isinstance(value, Size) else cls((int(value),) * SAMPLES)

    @property
    def is_fixed(self) -> bool:
        return len(set(self.values)) == 1

    @property
    def is_one(self) -> bool:
        return set(self.values) == {1}

    def __int__(self) -> int:
        return self.values[0]

    def map(self, fn: Callable[..., Any], *others: "Size | int") -> "Size":
        return Size(tuple(map(fn, self.values, *(Size.of(other).values for other in others))))

    def __add__(self, other: "Size | int") -> "Size":
        return self.map(operator.add, other)

    def __sub__(self, other: "Size | int") -> "Size":
        return self.map(operator.sub, other)

    def __mul__(self, other: "Size | int") -> "Size":
        return self.map(operator.mul, other)

    def __floordiv__(self, other: "Size | int") -> "Size":
        return self.map(operator.floordiv, other)

    def divides(self, other: "Size") -> bool:
        return all(a and not b % a for a, b in zip(self.values, other.values, strict=True))


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, Size.of(1))


def formula(size: Size, known: Size, name: str) -> str | None:
    """Returns code that computes `size` from `known`, which is called `name`, if one is a line through the other."""
    if known.is_fixed:
        return None
    pairs = sorted(zip(known.values, size.values, strict=True))
    (x0, y0), (x1, y1) = pairs[0], pairs[-1]
    slope = (y1 - y0) // (x1 - x0)
    if slope and all(y == y0 + slope * (x - x0) for x, y in pairs):
        return _plus(name if slope == 1 else f"{slope} * {name}", y0 - slope * x0)
    divisor = round((x1 - x0) / (y1 - y0)) if y1 > y0 else 0
    # Rounding is settled only by samples that leave every remainder that can occur, so a line must do.
    if divisor > 1 and len({x - divisor * y for x, y in pairs}) == 1:
        return f"({_plus(name, divisor * y0 - x0)}) // {divisor}"
    return None


def _plus(code: str, number: int) -> str:
    return f"{code} {'+' if number > 0 else '-'} {abs(number)}" if number else code
