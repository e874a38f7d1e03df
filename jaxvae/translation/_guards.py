"""Turns the guards of an export into the input sizes that a translation accepts, and samples those."""

import dataclasses
import functools
import math
import random
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxvae.translation._errors import TranslationError
from jaxvae.translation._proofs import is_implied
from jaxvae.translation._sizes import SAMPLES, Size

_SCANNED = 4096
"""Guards on a single axis are tried on every size up to this."""

_ORDERS = ("<", "<=", ">", ">=")
_JOINERS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "And": "and"}
_JOINERS |= {"Or": "or", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "PowByNatural": "**", "FloatPow": "**"}
_FUNCTIONS = {"Max": "max", "Min": "min", "Abs": "abs", "Not": "not ", "ToFloat": "float", "TruncToInt": "int"}
_FUNCTIONS |= {"CeilToInt": "math.ceil", "ceiling": "math.ceil", "FloorToInt": "math.floor", "floor": "math.floor"}
_FUNCTIONS |= {"RoundToInt": "round", "TruncToFloat": "math.trunc", "OpaqueUnaryFn_sqrt": "math.sqrt", "Identity": ""}


def python_code(expression: Any, names: Mapping[Any, str] | None = None) -> str:
    """Returns one of PyTorch's symbolic expressions as Python, with `names` for its symbols."""
    kind, parts = type(expression).__name__, [python_code(part, names) for part in expression.args]
    if expression.is_Symbol:
        return str(expression) if names is None else names[expression]
    if not parts:
        return f"({expression})"
    if joiner := getattr(expression, "rel_op", _JOINERS.get(kind)):
        return f"({f' {joiner} '.join(parts)})"
    if kind in _FUNCTIONS:
        return f"({_FUNCTIONS[kind]}({', '.join(parts)}))"
    raise TranslationError(f"The module computes a size as {expression}, and {kind} has no translation.")


@functools.lru_cache(4096)
def _evaluator(expression: Any) -> Callable[[Mapping[str, int]], Any]:
    code = compile(python_code(expression), "<size>", "eval")
    return lambda sizes: eval(code, {"math": math}, sizes)


def _holds(guard: Any, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(_evaluator(guard)(sizes))
    except ZeroDivisionError:
        return False


@dataclasses.dataclass
class Guards:
    """The input shapes for which an exported graph does what its module does."""

    shapes: list[list[Any]]
    """For each input, in PyTorch's layout, each axis as a number or a symbolic expression."""
    ranges: dict[Any, range]
    """The sizes of each symbol."""
    conditions: list[Any]
    """The guards that those ranges do not imply."""
    samples: list[dict[str, int]]
    stated: list[Any]
    """All the guards."""

    @classmethod
    def of(cls, shapes: list[list[Any]], stated: list[Any], example: Mapping[Any, int]) -> "Guards":
        """Sums up the `stated` guards, given the value of each symbol in the export."""
        import sympy

        ranges = {s: _progression([g for g in stated if g.free_symbols == {s}], s, n) for s, n in example.items()}
        conditions = [g for g in stated if not (_holds_on if len(g.free_symbols) == 1 else is_implied)(g, ranges)]
        samples = _sample(ranges, conditions, {str(symbol): value for symbol, value in example.items()})
        for symbol, value in example.items():
            if len({sample[str(symbol)] for sample in samples}) == 1:  # It would be taken for a constant.
                ranges[symbol] = range(value, value + 1)
        # A guard that only fixed sizes could break says nothing more, and would hide which axis is at fault.
        if fixed := {symbol: sympy.Integer(sizes[0]) for symbol, sizes in ranges.items() if len(sizes) == 1}:
            conditions = [g for g in dict.fromkeys(g.xreplace(fixed) for g in conditions) if not is_implied(g, ranges)]
        return cls(shapes, ranges, conditions, samples, stated)

    def without(self, guards: Sequence[Any]) -> "Guards":
        return self._stating([guard for guard in self.stated if guard not in guards])

    def within_samples(self, sizes: Collection[Any]) -> "Guards":
        """Adds a guard wherever one of these expressions changes its form only beyond all the samples.

        An export does not guard `x[:3000]`, whose size is a minimum. Its samples would take that for all of `x`.
        """
        import sympy

        known = (size for size in sizes if size.free_symbols <= self.ranges.keys())
        parts = dict.fromkeys(part for size in known for part in sympy.preorder_traversal(size))
        forms = (form for part in parts for form in _forms(part, self.samples[0]))
        new = [g for g in forms if g.free_symbols and g not in self.stated and all(_holds(g, s) for s in self.samples)]
        new = [guard for guard in new if not is_implied(guard, self.ranges)]
        return self._stating([*self.stated, *dict.fromkeys(new)]).within_samples(sizes) if new else self

    def _stating(self, guards: list[Any]) -> "Guards":
        return self.of(self.shapes, guards, {symbol: self.samples[0][str(symbol)] for symbol in self.ranges})

    def limits(self) -> tuple[list[Any], dict[str, int]]:
        """Returns the guards that keep the input from growing, and sizes that pass all of those and no others."""
        inequalities = [guard for guard in self.stated if getattr(guard, "rel_op", "") in _ORDERS]
        limits = [guard for guard in inequalities if not _holds(guard, dict.fromkeys(self.samples[0], 2**30))]
        sizes, unlimited = dict(self.samples[0]), self.without(limits).ranges if limits else {}
        for _ in range(30):
            for symbol, allowed in unlimited.items():
                if any(symbol in guard.free_symbols and _holds(guard, sizes) for guard in limits):
                    sizes[str(symbol)] += allowed.step * (sizes[str(symbol)] // allowed.step + 1)
        return limits, sizes

    def beyond(self, known: Collection[Any]) -> list[Any]:
        """Returns the inequalities that are not among those `known`, and do not hold from the smallest sizes up."""
        ranges = {s: range(r.start % r.step + 4 * r.step, sys.maxsize, r.step) for s, r in self.ranges.items()}
        inequalities = (guard for guard in self.stated if getattr(guard, "rel_op", "") in _ORDERS)
        return [guard for guard in inequalities if guard not in known and not is_implied(guard, ranges)]

    def size(self, value: Any) -> Size:
        """Returns a number or a `SymInt` at each sample."""
        return Size.of(value) if isinstance(value, int) else self.evaluate(value.node.expr)

    def evaluate(self, expression: Any) -> Size:
        return Size(tuple(int(_evaluator(expression)(sample)) for sample in self.samples))

    def allowed(self, index: int, axis: int) -> range:
        """Returns the sizes of one axis of an input."""
        size = self.shapes[index][axis]
        if size.is_Integer:
            return range(int(size), int(size) + 1)
        return self.ranges.get(size, range(1, sys.maxsize))

    def admits(self, sizes: Mapping[str, int]) -> bool:
        return all(_holds(condition, sizes) for condition in self.conditions)

    def shapes_at(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        return [tuple(int(_evaluator(size)(sizes)) for size in shape) for shape in self.shapes]


def _holds_on(guard: Any, ranges: Mapping[Any, range]) -> bool:
    """Returns whether a guard on one symbol, which holds on the part of its range that was scanned, holds beyond."""
    (symbol,) = guard.free_symbols
    sizes = ranges[symbol]
    scanned, largest = ({str(symbol): sizes[:count][-1]} for count in (_SCANNED // sizes.step, 2**30))
    if getattr(guard, "rel_op", "") == "!=" and "Mod" not in str(guard):  # Its sides may cross in between.
        gap = _evaluator(guard.lhs - guard.rhs)
        return bool(gap(scanned) * gap(largest) > 0)
    return _holds(guard, largest)


def _forms(expression: Any, example: Mapping[str, int]) -> list[Any]:
    """Returns the guards under which a minimum, maximum, quotient or remainder does as it does at the example."""
    kind, parts = type(expression).__name__, expression.args
    if any(part.is_Integer and abs(part) > 2**62 for part in parts):  # That stands for "to the end".
        return []
    if kind in ("Min", "Max"):
        winner = (min if kind == "Min" else max)(parts, key=lambda part: _evaluator(part)(example))
        return [winner <= part if kind == "Min" else winner >= part for part in parts]
    if kind in ("FloorDiv", "Mod", "PythonMod") and parts[1].is_Integer and parts[1] > 0:
        return [parts[0] < parts[1] * (_evaluator(parts[0])(example) // int(parts[1]) + 1)]
    return []


def _progression(guards: list[Any], symbol: Any, example: int) -> range:
    """Returns the densest arithmetic progression through `example` on which all the guards hold."""
    end = example + _SCANNED
    allowed = set(range(2, end))  # An export takes every free size to be at least 2.
    for guard in guards:
        allowed = {size for size in allowed if _holds(guard, {str(symbol): size})}
    last = max(allowed, default=example)
    for step in range(1, min(last - example, _SCANNED // 8) + 1):
        if allowed.issuperset(range(example, last + 1, step)):
            start = next(size for size in range(example, -step, -step) if size - step not in allowed)
            return range(start, sys.maxsize if last >= end - step else last + 1, step)
    start = next(size for size in range(example, -1, -1) if size - 1 not in allowed)
    return range(start, next(size for size in range(example + 1, end + 1) if size not in allowed))


def _sample(ranges: Mapping[Any, range], conditions: list[Any], example: dict[str, int]) -> list[dict[str, int]]:
    """Returns the example, then the smallest sizes, some large ones, and some in between."""
    generator, samples = random.Random(0), [example]
    for most in [1, 1500, 600, *[64] * (SAMPLES - 4)]:
        sample = dict(samples[-1])
        for symbol, sizes in generator.sample(list(ranges.items()), len(ranges)):
            choices = sizes[: max(most // sizes.step, min(most, 16))]
            tried = ({**sample, str(symbol): generator.choice(choices)} for _ in range(20))
            sample = next((each for each in tried if all(_holds(c, each) for c in conditions)), sample)
        samples.append(sample)
    return samples
