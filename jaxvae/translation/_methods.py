"""Writes the body of one method: as a chain of layers where it is one, and otherwise line by line."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxvae.translation._format import numbers, tidy
from jaxvae.translation._modules import Module
from jaxvae.translation._program import Array, Code, Path, Program, Statement, leaves, literal

_LONGEST_INLINED = 80
_FUNCTION = re.compile(r"([\w.]+)\(\{0\}\)")


@dataclasses.dataclass
class Constants:
    """The constant arrays of a file, by name."""

    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def code(self, value: np.ndarray) -> str:
        if not value.ndim:
            return f"({literal(numbers(value))})"
        for name, other in self.arrays.items():
            if (other.shape, other.dtype, other.tobytes()) == (value.shape, value.dtype, value.tobytes()):
                return name
        self.arrays[name := f"CONSTANT_{len(self.arrays) + 1}"] = value
        return name


@dataclasses.dataclass(frozen=True)
class _Residual:
    block: list["Statement | _Residual"]
    shortcut: list["Statement | _Residual"]


def _flat(links: Sequence[Statement | _Residual]) -> list[Statement]:
    return [s for x in links for s in (_flat(x.block + x.shortcut) if isinstance(x, _Residual) else [x])]


@dataclasses.dataclass(frozen=True)
class Method:
    """A method of the `module` that lies at `path`."""

    program: Program
    module: Module
    path: Path
    constants: Constants

    def _callee(self, statement: Statement) -> str:
        if statement.path is None:
            assert statement.layer is not None
            return statement.layer.code().format(*(self._atom(x, {}) for x in filter(None, [statement.gain])))
        code = statement.wrapper.format(self.module.reference(statement.path[len(self.path) :]))
        return code if statement.method == "__call__" else f"{code}.{statement.method}"

    def chain(self) -> str | None:
        """Returns the method as a `Chain` or `Residual`, if each array goes to one layer or round one block."""
        program = self.program
        arrays = [*program.inputs, *(x for statement in program.statements for x in statement.results)]
        if len(program.inputs) != 1 or not isinstance(program.result, Array) or {len(x.shape) for x in arrays} - {4, 5}:
            return None
        makers = {x: statement for statement in program.statements for x in statement.results}
        found: dict[Array, list[Statement | _Residual]] = {program.inputs[0]: []}
        for statement in program.statements:
            if len(statement.results) != 1 or not statement.operands or not found.keys() >= set(statement.operands):
                return None
            first, *others = (found[x] for x in statement.operands)
            if not others:
                found[statement.results[0]] = [*first, statement]
            elif statement.template == "{0} + {1}" and statement.operands[0].shape == statement.operands[1].shape:
                shared = len(list(itertools.takewhile(lambda p: p[0] is p[1], zip(first, others[0], strict=False))))
                shortcut, block = sorted((others[0][shared:], first[shared:]), key=lambda links: len(_flat(links)))
                found[statement.results[0]] = [*first[:shared], _Residual(block, shortcut)]
            else:
                return None
        links = found.get(program.result, [])
        used = _flat(links)
        if len(set(used)) < len(used) or all(s.template for s in used) or program.result not in makers:
            return None
        if any(statement.method != "__call__" for statement in used):  # A chain cannot see a bound method's weights.
            return None
        return tidy(self._link(links[0]) if len(links) == 1 and isinstance(links[0], _Residual) else self._chain(links))

    def _chain(self, links: Sequence[Statement | _Residual], name: str = "nn.Chain", *more: str) -> str:
        codes = list(map(self._link, links))
        for path, module in self.module.walk():
            if module.is_list or (module.is_numbered and not path):
                whole = [self.module.reference((*path, str(index))) for index in range(len(module.numbered()))]
                start = next((i for i in range(len(codes)) if codes[i : i + len(whole)] == whole), None)
                if start is None or not whole[0].endswith("[0]"):
                    continue
                # A lone layer between two of another list keeps its index, as they do.
                sides = [code.rpartition("[")[0] for code in codes[max(start - 1, 0) : start + 2 : 2]]
                if not (len(whole) == 1 and start and len(sides) == 2 and sides[0] == sides[1] != ""):
                    codes[start : start + len(whole)] = [f"*{whole[0].removesuffix('[0]')}"]
        return f"{name}({', '.join([*codes, *more])})"

    def _link(self, link: Statement | _Residual) -> str:
        if isinstance(link, _Residual):
            shortcut = self._link(link.shortcut[0]) if len(link.shortcut) == 1 else self._chain(link.shortcut)
            return self._chain(link.block, "nn.Residual", *[f"shortcut={shortcut}"] * bool(link.shortcut))
        if not link.template:
            return self._callee(link)
        return match[1] if (match := _FUNCTION.fullmatch(link.template)) else f"lambda x: {link.template.format('x')}"

    def parameters(self) -> list[str]:
        count = len(self.program.inputs)
        return list("xyz"[:count]) if count <= 3 else [f"x{index}" for index in range(1, count + 1)]

    def lines(self) -> list[str]:
        """Returns the body as assignments and a return."""
        program, inlined = self.program, self._inlined()
        kept = [statement for statement in program.statements if statement.results[0] not in inlined]

        def reads(arrays: Sequence[Array]) -> list[Array]:
            return [y for x in arrays for y in (reads(inlined[x].operands) if x in inlined else [x])]

        last_read = {x: index for index, statement in enumerate(kept) for x in reads(statement.operands)}
        last_read |= dict.fromkeys(reads(leaves(program.result)), len(kept))
        names, lines = dict(zip(program.inputs, self.parameters(), strict=True)), []

        def code(x: Array) -> str:
            return f"({self._expression(inlined[x], code)})" if x in inlined else self._atom(x, names)

        for index, statement in enumerate(kept):
            expression = self._expression(statement, code)
            previous = [names[x] for x in reads(statement.operands) if x in names]
            names = {x: name for x, name in names.items() if last_read.get(x, -1) > index}
            for result in statement.results:
                fresh = itertools.chain(previous, ["h"], (f"h{number}" for number in itertools.count(2)))
                names[result] = next(name for name in fresh if name not in names.values())
            lines.append(f"{', '.join(names[x] for x in statement.results)} = {expression}")
        return [*map(tidy, lines), f"return {tidy(_tree_code(program.result, code))}"]

    def _inlined(self) -> dict[Array, Statement]:
        """Returns the results that are written where they are read, and get no name."""
        statements, results = self.program.statements, leaves(self.program.result)
        reads = collections.Counter(results)
        for statement in statements:
            for index, x in enumerate(statement.operands):
                reads[x] += statement.template.count(f"{{{index}}}") or 1
        makers = {s.results[0]: s for s in statements if len(s.results) == 1 and reads[s.results[0]] == 1}
        inlined = {x: makers[x] for x in results if x in makers and len(results) == 1}

        def code(x: Array) -> str:
            return self._expression(inlined[x], code) if x in inlined else self._atom(x, {x: "h"})

        def calls_layer(statement: Statement) -> bool:
            return not statement.template or any(calls_layer(inlined[x]) for x in statement.operands if x in inlined)

        for statement in statements:
            for x in (x for x in statement.operands if x in makers):
                is_nested = calls_layer(makers[x]) and not (statement.template and not makers[x].template)
                inlined[x] = makers[x]
                if is_nested or len(self._expression(statement, code)) > _LONGEST_INLINED:
                    del inlined[x]
        return inlined

    def _atom(self, x: Array, names: Mapping[Array, str]) -> str:
        if x.value is not None:
            return self.constants.code(x.value)
        return f"{self.module.reference(x.path[len(self.path) :])}[...]" if x.path else names[x]

    def _expression(self, statement: Statement, code: Callable[[Array], str]) -> str:
        operands = list(map(code, statement.operands))
        if statement.template:
            return statement.template.format(*operands)
        return f"{self._callee(statement)}({', '.join(operands)})"


def _tree_code(tree: Any, code: Callable[[Array], str]) -> Code:
    if isinstance(tree, dict):
        return Code("{" + ", ".join(f"{literal(key)}: {_tree_code(x, code)}" for key, x in tree.items()) + "}")
    if isinstance(tree, tuple | list):
        return Code(literal(tuple(_tree_code(x, code) for x in tree)))
    return Code("None" if tree is None else code(tree))
