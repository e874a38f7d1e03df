"""Lays generated code out as ruff would."""

import ast
import io
import itertools
import textwrap
import tokenize

import numpy as np

from jaxvae.translation._program import literal

WIDTH = 120
INDENT = "    "


def _tokens(code: str) -> list[tokenize.TokenInfo]:
    return list(tokenize.generate_tokens(io.StringIO(code).readline))


def tidy(code: str) -> str:
    """Returns one line of code without needless brackets, and with its strings in double quotes."""
    code = ast.unparse(ast.parse(code))
    for token in reversed(_tokens(code)):
        if token.type == tokenize.STRING:
            code = code[: token.start[1]] + literal(ast.literal_eval(token.string)) + code[token.end[1] :]
    return code


def wrap(code: str, depth: int) -> list[str]:
    """Returns a line at this depth of indentation, broken inside its brackets if it is too long."""
    indent = INDENT * depth
    if len(indent + code) <= WIDTH:
        return [indent + code]
    target, _, value = code.partition(" = ")
    if target.replace(".", "").isidentifier() and isinstance(ast.parse(value).body[0].value, ast.IfExp):  # type: ignore[attr-defined]
        return [f"{indent}{target} = (", *_wrap_choice(value, depth + 1), f"{indent})"]
    level, groups = 0, list[list[int]]()
    for token in _tokens(code):
        level -= token.string in (")", "]", "}")
        if token.type == tokenize.OP and token.string in "([{" and not level:
            groups.append([token.start[1]])
        elif token.type == tokenize.OP and (token.string, level) in ((",", 1), (")", 0), ("]", 0), ("}", 0)):
            groups[-1].append(token.start[1])
        level += token.string in ("(", "[", "{")
    if not groups:
        return [indent + code]
    marks = max(groups, key=lambda group: group[-1] - group[0])
    inside = code[marks[0] + 1 : marks[-1]]
    parts = [part for start, end in itertools.pairwise(marks) if (part := code[start + 1 : end].strip())]
    is_call = code[marks[0]] == "(" and code[: marks[0]][-1:] not in ("", " ", "=")
    if len(marks) == 2 or (is_call and len(indent + INDENT + inside) <= WIDTH):
        lines = wrap(inside, depth + 1)
    else:
        lines = [line for part in parts for line in wrap(f"{part},", depth + 1)]
    return [indent + code[: marks[0] + 1], *lines, indent + code[marks[-1] :]]


def _wrap_choice(code: str, depth: int) -> list[str]:
    """Returns `a if condition else b` on one line, or else on three."""
    chosen, _, rest = code.rpartition(" if ")
    condition, _, otherwise = rest.partition(" else ")
    parts = [code] if len(INDENT * depth + code) <= WIDTH else [chosen, f"if {condition}", f"else {otherwise}"]
    return [line for part in parts for line in wrap(part, depth)]


def numbers(value: np.ndarray) -> object:
    """Returns an array as nested lists, with the fewest digits that give each entry back."""
    return value.astype(str).astype(float).tolist() if value.dtype.kind == "f" else value.tolist()


def constant_lines(name: str, value: np.ndarray) -> list[str]:
    """Returns the assignment of a constant. Axes along which it only repeats are left to a broadcast."""
    dtype, small = {"f": "float32", "b": "bool_", "c": "complex64"}.get(value.dtype.kind, "int32"), value
    for axis in range(value.ndim if value.size else 0):
        first = small.take([0], axis)
        small = first if np.broadcast_to(first, small.shape).tobytes() == small.tobytes() else small
    start, entries = f"{name} = np.array(", literal(numbers(small.ravel()))
    ending = f"np.{dtype})" + f".reshape({literal(small.shape)})" * (small.ndim > 1)
    if small.shape != value.shape:
        start, ending = f"{name} = np.broadcast_to(np.array(", f"{ending}, {literal(value.shape)})"
    if len(line := f"{start}{entries}, {ending}") <= WIDTH:
        return [line]
    rows = textwrap.wrap(entries[1:-1], WIDTH, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
    return [f"{start}[", *rows, f"], {ending}  # fmt: skip"]
