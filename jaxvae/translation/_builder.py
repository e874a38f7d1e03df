"""Collects the statements of a translation. Rules write their code through it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxvae.translation._errors import Unsupported
from jaxvae.translation._program import Array, Call, Code, Frame, Path, Statement, literal
from jaxvae.translation._sizes import Size, formula, product
from jaxvae.translation._tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Filled:
    """The origin of an array that holds one number everywhere, and so can be made anew in any layout."""

    value: Any


class Operation(NamedTuple):
    """One call of an ATen operation, as its rule saw it."""

    name: str
    arguments: Any
    results: list[Any]


@dataclasses.dataclass
class Builder:
    """The statements so far, and the facts about the operation that is being translated."""

    whole_layers: Mapping[Path, frozenset[str]]
    """The names of the weights of each submodule that may become one layer."""
    inputs: list[Array]
    statements: list[Statement] = dataclasses.field(default_factory=list)
    layers: dict[Path, Call] = dataclasses.field(default_factory=dict)

    conflicts: set[Path] = dataclasses.field(default_factory=set)
    """The submodules that were called in two ways, which one layer cannot do."""
    formulas: dict[Size, str] = dataclasses.field(default_factory=dict)
    """PyTorch's own formula for each size that it passes to an operation, with `{0}` and so on for the inputs."""
    makers: dict[Tensor, Operation] = dataclasses.field(default_factory=dict)
    """The operation that made each tensor. One that hands its operand on, such as `contiguous`, does not count."""

    scope: tuple[Frame, ...] = ()
    operands: list[Array] = dataclasses.field(default_factory=list)
    shapes: list[tuple[Size, ...]] = dataclasses.field(default_factory=list)
    """The shape of each of the operation's results in PyTorch."""
    dtype: str = "float32"
    """The dtype of its first result."""
    operand_dtypes: list[str] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.shapes[0]

    def write(self, like: Tensor, template: str, *values: Any) -> Tensor:
        """Adds a statement whose result is laid out like `like`. Each value fills a `{0}`, `{1}` of the template."""
        return dataclasses.replace(like, array=self.compute(like.array.shape, template, *values))

    def compute(self, shape: Sequence[Size], template: str, *values: Any) -> Array:
        operands: list[Array] = []

        def code(value: Any) -> str:
            value = self.number(value) if isinstance(value, Size) else value
            if isinstance(value, Tensor | Array):
                operands.append(value.array if isinstance(value, Tensor) else value)
                return f"{{{len(operands) - 1}}}"
            if isinstance(value, list | tuple):
                return literal(type(value)(Code(code(part)) for part in value))
            text = literal(value).replace("{", "{{").replace("}", "}}")
            return f"({text})" if text.startswith("-") else text

        codes = [code(value) if f"{{{index}}}" in template else "" for index, value in enumerate(values)]
        self.statements.append(Statement([Array(tuple(shape))], operands, self.scope, template.format(*codes)))
        return self.statements[-1].results[0]

    def fill(self, like: Tensor, value: Any) -> Tensor:
        y = self.write(like, "jnp.full({0}, {1})", like.array.shape, value)
        y.array.origin = Filled(value)
        return y

    def apply(self, like: Tensor, layer: Call, x: Tensor | Array, path: Path | None = None) -> Tensor:
        """Adds the call of a layer, which the model keeps at `path` if it has weights."""
        if path is not None and self.layers.setdefault(path, layer) != layer:
            self.conflicts.add(path)
        result, operand = Array(like.array.shape), x.array if isinstance(x, Tensor) else x
        self.statements.append(Statement([result], [operand], self.scope, layer=layer, path=path))
        return dataclasses.replace(like, array=result)

    def owner(self, **weights: Tensor | None) -> Path | None:
        """Returns the submodule that holds exactly these weights under these names, if it can become a layer."""
        given = {name: x for name, x in weights.items() if x is not None}
        owners = {x.array.path[:-1] if x.array.path and x.array.path[-1] == n else None for n, x in given.items()}
        path = owners.pop() if len(owners) == 1 else None
        is_untouched = all(x.axes == x.dims for x in given.values())
        return path if path and is_untouched and self.whole_layers.get(path) == given.keys() else None

    def number(self, size: Size) -> int | Array:
        """Returns a size as a constant, or as code that reads it off the arrays at hand."""
        if size.is_fixed:
            return int(size)
        arrays = list(dict.fromkeys(self._arrays_at_hand()))
        for count, array in itertools.product((1, 2, 3, 4), arrays):
            free = [axis for axis, length in enumerate(array.shape) if not length.is_fixed]
            for axes in itertools.combinations(free, count):
                name = "(" + " * ".join(f"{{0}}.shape[{axis}]" for axis in axes) + ")"
                if code := formula(size, product(array.shape[axis] for axis in axes), name):
                    return self.compute((), code, array)
        if size in self.formulas:
            return self.compute((), self.formulas[size], *self.inputs)
        raise Unsupported("it takes a size that is no multiple or part of the size of any array before it")

    def _arrays_at_hand(self) -> Iterator[Array]:
        yield from self.operands
        own = [each for each in self.statements if each.scope[: len(self.scope)] == self.scope]
        yield from (array for each in reversed(own) for array in (*each.results, *each.operands))
        # Of what lies outside the submodule, the last array of each shape will do.
        outside = [*self.inputs, *(array for each in self.statements for array in each.results)]
        yield from reversed({array.shape: array for array in outside}.values())


def constant(value: np.ndarray) -> Tensor:
    return Tensor.of(Array(tuple(map(Size.of, value.shape)), value=value))


def fixed(size: Size | int, what: str) -> int:
    """Returns a size that must not depend on the input's."""
    if isinstance(size, Size) and not size.is_fixed:
        raise Unsupported(f"its {what} depends on the input's size")
    return int(size)


def scalar(value: Any) -> float | None:
    """Returns a number, or a constant of one entry, as a float. Anything else gives None."""
    if isinstance(value, Tensor) and value.array.value is not None and math.prod(value.array.value.shape) == 1:
        return float(value.array.value.item())
    return float(value) if isinstance(value, int | float) else None
