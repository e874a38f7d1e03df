"""Finds everything that a model returns, and pairs the outputs of the Flax model with those of the PyTorch one."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np


def named_outputs(result: Any, name: str = "output") -> dict[str, Any]:
    """Returns the arrays, tensors and numbers in a result, in order, under names such as "output.0.key"."""
    found: dict[str, Any] = {}
    if isinstance(result, numbers.Number) and not hasattr(result, "shape"):
        result = np.asarray(result)
    if not hasattr(result, "shape"):
        for key, member in _members(result):
            found |= named_outputs(member, f"{name}.{key}")
    elif "complex" in str(result.dtype):
        found |= {f"{name}.real": result.real, f"{name}.imag": result.imag}
    else:
        found[name] = result
    return found


def _members(result: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(result, Mapping):
        return result.items()
    if isinstance(result, list | tuple):
        return enumerate(result)
    if dataclasses.is_dataclass(result):
        return [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    if hasattr(result, "mean") and hasattr(result, "logvar"):  # A Gaussian's other attributes follow from these two.
        return [("mean", result.mean), ("logvar", result.logvar)]
    attributes = getattr(result, "__dict__", {}).items()
    return [(key, value) for key, value in attributes if hasattr(value, "shape") and not key.startswith("_")]


class OutputPairs(NamedTuple):
    """The names of the outputs that both models give, and of those that only one gives."""

    shared: dict[str, str]
    """This maps the Flax model's name for an output to PyTorch's."""
    extra: list[str]
    missing: list[str]

    @classmethod
    def of(cls, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> "OutputPairs":
        """Pairs the outputs that have the same key or field in both models, and then the rest in order."""
        if not ours or not theirs:
            raise ValueError(f"The {'PyTorch' if ours else 'Flax'} model gives no array, alone or in a tuple or dict.")
        is_same = ours.keys() == theirs.keys()
        named = {name for name in ours if name in theirs and (is_same or not name.rpartition(".")[2].isdigit())}
        rest = iter([name for name in theirs if name not in named])
        partners = {name: name if name in named else next(rest, None) for name in ours}
        shared = {name: partner for name, partner in partners.items() if partner is not None}
        return cls(shared, [name for name in ours if name not in shared], list(rest))
