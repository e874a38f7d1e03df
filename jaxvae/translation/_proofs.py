"""Proves guards from the ranges of their symbols. Most of an export's guards only compare strides, and always hold."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

Bounds = tuple[tuple[Any, range], ...]


def is_implied(guard: Any, ranges: Mapping[Any, range]) -> bool:
    """Returns whether a guard is sure to hold for all sizes in these ranges. False means that no proof was found."""
    import sympy

    if _holds(guard, tuple(ranges.items())):
        return True
    # In terms of the number of steps, divisions by a factor of the step come out even.
    steps = {symbol: sympy.Symbol(f"{symbol}_steps", integer=True, nonnegative=True) for symbol in ranges}
    stepped = guard.xreplace({symbol: sizes.start + sizes.step * steps[symbol] for symbol, sizes in ranges.items()})
    return _holds(stepped, tuple((steps[symbol], range(len(sizes))) for symbol, sizes in ranges.items()))


def _holds(guard: Any, bounds: Bounds) -> bool:
    kind = type(guard).__name__
    if kind in ("And", "Or"):
        return (all if kind == "And" else any)(_holds(part, bounds) for part in guard.args)
    if not guard.is_Relational:
        return kind == "BooleanTrue"
    gap = _resolved(guard.lhs, bounds) - _resolved(guard.rhs, bounds)
    cases = {"==": [[gap, -gap]], "!=": [[gap - 1], [-gap - 1]], ">=": [[gap]], ">": [[gap - 1]]}
    cases |= {"<=": [[-gap]], "<": [[-gap - 1]]}
    return any(all(_is_never_negative(each, bounds) for each in case) for case in cases[guard.rel_op])


@functools.lru_cache(4096)
def _resolved(expression: Any, bounds: Bounds) -> Any:
    """Replaces each minimum and maximum by the operand that always wins, where one does, and so for remainders."""
    from torch.utils._sympy.functions import FloorDiv

    if not expression.args:
        return expression
    if type(expression).__name__ == "CeilToInt" and type(quotient := expression.args[0]).__name__ == "IntTrueDiv":
        dividend, divisor = quotient.args
        if divisor.is_positive:
            return _resolved(FloorDiv(dividend + divisor - 1, divisor), bounds)
    parts = [_resolved(part, bounds) for part in expression.args]
    if sign := {"Max": 1, "Min": -1}.get(type(expression).__name__):
        for part in parts:
            if all(_is_never_negative(sign * (part - other), bounds) for other in parts):
                return part
    is_remainder = type(expression).__name__ in ("Mod", "PythonMod")
    if is_remainder and all(_is_never_negative(gap, bounds) for gap in (parts[0], parts[1] - parts[0] - 1)):
        return parts[0]
    return expression if tuple(parts) == expression.args else expression.func(*parts)


def _is_never_negative(expression: Any, bounds: Bounds) -> bool:
    """Takes the expression as a polynomial in how far each term exceeds its least value, and looks at the signs."""
    import sympy
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    intervals = {s: ValueRanges(r[0], int_oo if r.stop > sys.maxsize // 2**12 else r[-1]) for s, r in bounds}

    def shifted(part: Any) -> Any:
        if part.is_Add or part.is_Mul or part.is_Pow:
            return part.func(*map(shifted, part.args))
        if part.is_number:
            return part
        least = bound_sympy(part, intervals).lower
        return least + sympy.Symbol(f"excess of {part}") if least.is_Integer else sympy.nan

    polynomial = sympy.expand(shifted(expression))
    return not polynomial.has(sympy.nan) and all(c >= 0 for c in polynomial.as_coefficients_dict().values())
