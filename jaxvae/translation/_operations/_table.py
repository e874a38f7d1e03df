"""Holds the rule for each of PyTorch's operations."""

import types
from collections.abc import Callable
from typing import Any

from jaxvae.translation._builder import Builder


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


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enters a function as the rule for each of the ATen operations that `names` lists."""

    def enter(function: Rule) -> Rule:
        OPERATIONS.update({f"aten.{name}": function for name in names.split()})
        return function

    return enter
