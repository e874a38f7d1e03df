"""Holds a model's configuration, in diffusers' terms, and gives its fields their proper types."""

import contextlib
import math
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import numpy as np

LOOK_ALIKES = "_look_alikes"
"""This field names the other families that a model's file fitted equally well. They compute the same as the model."""

_TYPE_NAMES: Mapping[object, str] = {
    int: "a whole number that is not negative",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}


class Config(Mapping[str, Any]):
    """A frozen, hashable mapping whose fields can also be read as attributes. Lists become tuples."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {name: _freeze(value) for name, value in fields.items()}
        self._hash = hash(frozenset(self._fields.items()))

    def require(self, name: str, holds: bool, supported: str) -> None:
        """Refuses the field `name` unless its value `holds`."""
        if not holds:
            raise ValueError(
                f"This {self['_class_name']} is an unsupported variant: it has {name}={self[name]!r}, and jaxvae "
                f"implements only {supported}."
            )

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Config, (self._fields,)

    def __repr__(self) -> str:
        return f"Config({self._fields})"


def type_of(default: object) -> object:
    """Returns the type of a field that has this default. A flag may also be None, which diffusers takes for False."""
    if isinstance(default, tuple):
        return types.GenericAlias(list, type(default[0]))
    return bool | None if isinstance(default, bool) else type(default)


def as_type(name: str, value: object, annotation: object) -> object:
    """Returns the value of the field `name` in its proper type, such as 4 for 4.0, or raises an error that names it."""
    try:
        return _converted(value, annotation)
    except TypeError:
        raise ValueError(f"The config's {name} is {value!r:.80}, but must be {_described(annotation)}.") from None


def _converted(value: object, annotation: object) -> object:
    if hasattr(value, "__array__") and not isinstance(value, str):
        value = np.asarray(value).tolist()
    if isinstance(annotation, types.UnionType):
        for member in get_args(annotation):
            with contextlib.suppress(TypeError):
                return _converted(value, member)
    elif get_origin(annotation) is list:
        if isinstance(value, list | tuple):
            return [_converted(entry, *get_args(annotation)) for entry in value]
    elif annotation is bool:
        if isinstance(value, numbers.Real) and value in (0, 1):
            return bool(value)
    elif annotation in (int, float):
        if isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf:
            if annotation is float:
                return value
            if value == int(value) >= 0:
                return int(value)
    elif isinstance(annotation, type) and isinstance(value, annotation):
        return value
    raise TypeError


def _described(annotation: object) -> str:
    if isinstance(annotation, types.UnionType):
        return ", or ".join(map(_described, get_args(annotation)))
    if get_origin(annotation) is list:
        return f"a list in which each entry is {_described(*get_args(annotation))}"
    return _TYPE_NAMES[annotation]


def _freeze(value: object) -> object:
    if isinstance(value, Mapping):
        return Config(value)
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple) else value
