"""Holds the rule for each of PyTorch's operations."""

import ast
import builtins
import string
import types
from collections.abc import Callable
from typing import Any

from jaxvae.translation._builder import Builder
from jaxvae.translation._errors import Unsupported


class Arguments(types.SimpleNamespace):
    """An operation's arguments, in the order of its schema and by their names there. `self` is called `input`."""

    def get(self, name: str, default: Any = None) -> Any:
        value = vars(self).get(name)
        return default if value is None else value

    def values(self) -> list[Any]:
        return list(vars(self).values())


Rule = Callable[[Builder, Arguments], Any]
"""Writes the code for one call of an operation, and returns its result as a `Tensor` or a list of them."""

OPERATIONS: dict[str, Rule] = {}
"""The rules by name, such as `aten.add`, which also stands for all its overloads and for its form in place."""


_IN_SCOPE = {"jax", "jnp", "np", "math", "rearrange", "nnx", "nn", "_", *vars(builtins)}


def template_rule(template: str, write: Rule) -> Rule:
    """Returns `write`, with clear errors for a mistake in the template that it fills."""
    try:
        fields = [int(field) for _, field, _, _ in string.Formatter().parse(template) if field is not None]
        count = max(fields, default=-1) + 1
        nodes = list(ast.walk(ast.parse(template.format(*"_" * count), mode="eval")))
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The template {template!r} must be a string of one Python expression, with {{0}}, {{1}} and so on for "
            f"the arguments: {error}"
        ) from None
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {x.id for x in names if isinstance(x.ctx, ast.Store)} | {x.arg for x in nodes if isinstance(x, ast.arg)}
    if unknown := sorted({x.id for x in names} - bound - _IN_SCOPE):
        raise ValueError(
            f"The template {template!r} uses {unknown[0]}, but can use only jax, jnp, np, math, rearrange, nnx and nn."
        )

    def translate(b: Builder, a: Arguments) -> Any:
        if count > len(a.values()):
            raise Unsupported(f"its template reads {{{count - 1}}}, but its arguments are {', '.join(vars(a))}")
        return write(b, a)

    return translate


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enters a function as the rule for each of the ATen operations that `names` lists."""

    def enter(function: Rule) -> Rule:
        OPERATIONS.update({f"aten.{name}": function for name in names.split()})
        return function

    return enter
