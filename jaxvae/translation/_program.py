"""A translated computation as a flat list of statements on JAX arrays, before it is cut into classes."""

import dataclasses
import keyword
import math
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxvae.translation._sizes import Size

Path = tuple[str, ...]
"""The attributes that lead from the model to a submodule or a weight."""


class Code(str):
    """Source code, as opposed to a string that the source should hold as data."""


def literal(value: Any) -> str:
    """Returns source code for a value. This is the only way by which a module's strings reach the source."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        quote = "'" if value.count('"') > value.count("'") else '"'
        return quote + value.encode("unicode_escape").decode().replace(quote, f"\\{quote}") + quote
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "jnp.inf", "-inf": "(-jnp.inf)", "nan": "jnp.nan"}[str(value)]
    if value is None or isinstance(value, bool | int | float | complex):
        return repr(value)
    raise TypeError(f"{value!r} cannot be written as source code.")


def is_name(text: str) -> bool:
    """Returns whether a string can stand in source code as an attribute, with no change of meaning."""
    is_normal = unicodedata.is_normalized("NFKC", text)  # Python reads any other name as its normal form.
    return is_normal and text.isidentifier() and not keyword.iskeyword(text) and not text.startswith("__")


@dataclasses.dataclass(frozen=True)
class Call:
    """The call of a constructor."""

    name: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    positional: int = 0
    """How many of the first arguments go without their names."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values at which arguments are left out."""
    takes_rngs: bool = False
    template: str = "{name}({arguments})"
    facts: Any = None
    """Whatever a later step needs in order to build the call anew."""

    def replace(self, **arguments: Any) -> "Call":
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def code(self) -> Code:
        parts = [
            literal(value) if index < self.positional else f"{name}={literal(value)}"
            for index, (name, value) in enumerate(self.arguments.items())
            if name not in self.defaults or literal(value) != literal(self.defaults[name])
        ]
        return Code(self.template.format(name=self.name, arguments=", ".join(parts + ["rngs=rngs"] * self.takes_rngs)))


@dataclasses.dataclass(eq=False)
class Array:
    """A value in the translated code: an input, a statement's result, a weight, or a constant."""

    shape: tuple[Size, ...] = ()
    path: Path | None = None
    """Where the model keeps it, if it is a weight."""
    value: np.ndarray | None = None
    """Its value, if it is a constant."""
    origin: Any = None
    """What a rule knows of how it was made, for a later rule that recognises a pattern."""


class Frame(NamedTuple):
    """One call of a PyTorch submodule."""

    path: Path
    key: str


@dataclasses.dataclass(eq=False)
class Statement:
    """Computes `results` from `operands`, by a `template` of code or else by a `layer`."""

    results: list[Array]
    operands: list[Array]
    scope: tuple[Frame, ...]
    template: str = ""
    """Code with `{0}`, `{1}` and so on for the operands."""
    layer: Call | None = None
    path: Path | None = None
    """Where the model keeps the layer, or the submodule that is called. A layer without weights has no place."""
    method: str = "__call__"
    gain: Array | None = None
    """A weight in PyTorch's layout from which the layer is made. It stands in the layer's call as `{0}`."""
    wrapper: str = "{0}"
    """Code for what is called in place of the layer at `path`, which stands in it as `{0}`."""

    @property
    def weights(self) -> list[Path]:
        """The places of the weights that it reads outside any layer."""
        return [x.path for x in (*self.operands, self.gain) if x and x.path]


@dataclasses.dataclass
class Program:
    inputs: list[Array]
    statements: list[Statement]
    result: Any
    """Arrays in tuples and dicts."""


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict | tuple | list):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]
    return [] if tree is None else [tree]
