"""Writes one class for all the submodules of a kind. The numbers in which they differ become its arguments."""

import builtins
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxvae import nn
from jaxvae.translation._format import tidy, wrap
from jaxvae.translation._methods import Constants, Method
from jaxvae.translation._modules import NUMBERED, Module, is_index
from jaxvae.translation._program import Call, Code, Path, is_name, literal

_RESERVED = {"jax", "jnp", "math", "nn", "nnx", "np", "rearrange", "rngs", "self", "I", "O", "l", *dir(builtins)}
_ABSENT = object()

Member = Call | list[Any] | None
"""A constructor's call, or a list of members with None in its gaps."""


@dataclasses.dataclass(eq=False)
class _Instance:
    """A submodule whose own submodules have their classes."""

    module: Module
    members: dict[str, Member]
    chain: str | None
    methods: list[str]

    def covers(self, other: "_Instance") -> bool:
        """Returns whether one class does for both, if it can leave out a shortcut or a list of layers."""
        chain = self.chain
        for name in self.members.keys() - other.members.keys():
            optional = rf", (shortcut=|\*)self\.{re.escape(name)}(?=[,)])"
            if not (chain and is_name(name) and re.search(optional, chain)):
                return False
            chain = re.sub(optional, "", chain)
        is_alike = all(_outline(x) == _outline(self.members.get(name)) for name, x in other.members.items())
        return is_alike and (chain, self.methods) == (other.chain, other.methods)


def _outline(member: Member) -> object:
    if isinstance(member, Call):
        return member.name, list(member.arguments), member.defaults, member.template
    return member and list(map(_outline, member))


def _settings(member: Member) -> Iterator[tuple[str, Any]]:
    if isinstance(member, Call):
        yield from member.arguments.items()
    elif member:
        yield from itertools.chain.from_iterable(map(_settings, member))


def _code(member: Member, values: Iterator[Any]) -> str:
    """Returns the code that makes a member, with `values` for its settings in turn."""
    if not isinstance(member, list):
        return "None" if member is None else member.replace(**{n: next(values) for n in member.arguments}).code()
    items = [_code(item, values) for item in member]
    if len(items) > 1 and len(set(items)) == 1:
        return f"nnx.List([{items[0]} for _ in range({len(items)})])"
    return f"nnx.List([{', '.join(items)}])"


class _Parameters:
    """Finds a class's parameters: one for each way in which a setting varies among its instances."""

    def __init__(self, instances: Sequence[_Instance]) -> None:
        self.columns: list[tuple[Any, ...]] = []
        """The value of each parameter in each instance."""
        self.uses: list[list[tuple[str, str]]] = []
        """The members and the settings that each parameter gives."""
        self.members: dict[str, list[Any]] = {}
        """For each of a member's settings, the index of its parameter in a list, or else its constant value."""
        full = instances[0].members
        for name in sorted(full, key=lambda name: any(name not in each.members for each in instances)):
            names = [setting for setting, _ in _settings(full[name])]
            rows = [
                [value for _, value in _settings(each.members[name])]
                if name in each.members
                else [_ABSENT] * len(names)
                for each in instances
            ]
            self.members[name] = [self._find(name, *pair) for pair in zip(names, zip(*rows, strict=True), strict=True)]

    def _find(self, member: str, setting: str, column: tuple[Any, ...]) -> Any:
        given = {index: literal(value) for index, value in enumerate(column) if value is not _ABSENT}
        if len(set(given.values())) == 1 and (len(given) == len(column) or not setting.endswith("features")):
            return column[0]
        for index, other in enumerate(self.columns):
            if all(other[row] is not _ABSENT and literal(other[row]) == value for row, value in given.items()):
                self.uses[index].append((member, setting))
                return [index]
        if len(set(given.values())) == 1:
            return column[0]
        self.columns.append(column)
        self.uses.append([(member, setting)])
        return [len(self.columns) - 1]

    def names(self) -> list[str]:
        names: list[str] = []
        for index, uses in enumerate(self.uses):
            settings = [setting for _, setting in uses]
            is_width = any(setting.endswith("features") for setting in settings)
            widths = sum(any(setting.endswith("features") for _, setting in each) for each in self.uses)
            usual = (
                ["features"] if widths == 1 else [name for name in ("in_features", "out_features") if name in settings]
            )
            member = re.sub(r"\W", "_", uses[0][0], flags=re.ASCII)
            options = [*usual * is_width, settings[0], f"{member}_{settings[0]}", f"{settings[0]}_{index + 1}"]
            names.append(next(name for name in options if is_name(name) and name not in (*names, *_RESERVED)))
        return names


@dataclasses.dataclass
class Classes:
    """The classes of one file."""

    roots: Sequence[str]
    """The names of the classes of whole models."""
    taken: set[str] = dataclasses.field(default_factory=set)
    constants: Constants = dataclasses.field(default_factory=Constants)
    definitions: list[list[str]] = dataclasses.field(default_factory=list)
    _calls: dict[Module, Call] = dataclasses.field(default_factory=dict)

    def add_submodules(self, roots: Sequence[Module]) -> None:
        """Writes the classes for everything below these modules, each after those that it needs."""
        waiting = {module: path for root in roots for path, module in root.walk() if path and not module.is_list}
        while waiting:
            ready = [m for m in waiting if not any(inner in waiting for path, inner in m.walk() if path)]
            held_back = {module.kind for module in waiting if module not in ready}
            kind = next((module.kind for module in ready if module.kind not in held_back), ready[0].kind)
            instances = [self._instance(module, waiting.pop(module)) for module in ready if module.kind == kind]
            groups: list[list[_Instance]] = []
            for instance in sorted(instances, key=lambda each: -len(each.members)):
                group = next((group for group in groups if group[0].covers(instance)), None)
                groups.append([instance]) if group is None else group.append(instance)
            for group in groups:
                self._define(self._new_name(kind), group)

    def add_root(
        self, name: str, root: Module, ties: Mapping[Path, Path], checks: Sequence[str], *, is_layer: bool
    ) -> None:
        """Writes the class of a whole model. `checks` are lines that start its `__call__`."""
        instance = self._instance(root, (), checks, can_chain=is_layer and not checks)
        self._define(name, [instance], [_assignment(root, at, root.reference(path)) for at, path in ties.items()])

    def _new_name(self, kind: str) -> str:
        name = re.sub(r"\W", "_", kind, flags=re.ASCII).strip("_")[:60]
        name = "".join(part[:1].upper() + part[1:] for part in name.split("_")) if name.islower() else name
        name = name if is_name(name) and name not in _RESERVED and not name.startswith("CONSTANT") else f"Module{name}"
        options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(each for each in options if each not in self.taken and each not in self.roots)
        self.taken.add(name)
        return name

    def _member(self, member: Module | Call | None) -> Member:
        if not isinstance(member, Module):
            return member
        return list(map(self._member, member.numbered())) if member.is_list else self._calls[member]

    def _instance(self, module: Module, path: Path, checks: Sequence[str] = (), *, can_chain: bool = True) -> _Instance:
        members: dict[str, Member] = {}
        for name, member in module.members.items():
            if is_index(name) and NUMBERED not in module.members:
                members[NUMBERED] = list(map(self._member, module.numbered()))
            elif member is not None:
                members[name] = self._member(member)
        methods = {name: Method(program, module, path, self.constants) for name, program in module.methods.items()}
        can_chain = can_chain and len(methods) == 1 and not any(hasattr(nn.Block, name) for name in members)
        if chain := methods["__call__"].chain() if can_chain else None:
            return _Instance(module, members, chain, [])
        lines = []
        for name, method in methods.items():
            lines += ["", *wrap(f"def {name}({', '.join(['self', *method.parameters()])}):", 1), *checks]
            lines += [line for code in method.lines() for line in wrap(code, 2)]
        return _Instance(module, members, None, lines)

    def _define(self, name: str, instances: Sequence[_Instance], more: Sequence[str] = ()) -> None:
        full, found = instances[0], _Parameters(instances)
        names = found.names()
        parameters, body = dict(zip(names, found.columns, strict=True)), []
        for attribute, member in full.members.items():
            values = (Code(names[x[0]]) if isinstance(x, list) else x for x in found.members[attribute])
            code, present = _code(member, values), tuple(attribute in each.members for each in instances)
            if not all(present):
                condition = _condition(attribute, present, parameters)
                if isinstance(member, list):
                    code = f"nnx.List({code.removeprefix('nnx.List')} if {condition} else [])"
                else:
                    code = f"{code} if {condition} else None"
            body.append(
                tidy(
                    f"self.{attribute} = {code}"
                    if is_name(attribute)
                    else f"setattr(self, {literal(attribute)}, {code})"
                )
            )
        takes_rngs = name in self.roots or any("rngs=rngs" in line for line in body)
        lines = [f"class {name}({'nn.Block' if full.chain else 'nnx.Module'}):"]
        if full.module.is_numbered and NUMBERED not in full.module.members:
            lines += [f'    torch_omits = ("{NUMBERED}",)  # PyTorch knows them by their numbers alone.', ""]
        if body or takes_rngs:
            lines += wrap(f"def __init__({', '.join(['self', *parameters, *['rngs'] * takes_rngs])}):", 1)
            lines += [line for code in [*body, *more] or ["pass"] for line in wrap(code, 2)]
        lines += ["", "    def chain(self):", *wrap(f"return {full.chain}", 2)] if full.chain else full.methods
        lines = [line for index, line in enumerate(lines) if line or (index > 1 and lines[index - 1])]
        self.definitions.append(lines if len(lines) > 1 else [*lines, "    pass"])
        positional = len(list(itertools.takewhile(lambda name: name.endswith("features"), parameters)))
        for index, each in enumerate(instances):
            arguments = {key: None if column[index] is _ABSENT else column[index] for key, column in parameters.items()}
            self._calls[each.module] = Call(name, arguments, positional, takes_rngs=takes_rngs)


def _condition(attribute: str, present: tuple[bool, ...], parameters: dict[str, tuple[Any, ...]]) -> str:
    """Returns the code that says whether an instance has a member. That may take a new parameter."""
    inputs, outputs = parameters.get("in_features", ()), parameters.get("out_features", ())
    if tuple(a != b for a, b in zip(inputs, outputs, strict=False)) == present:
        return "in_features != out_features"
    name = next(n for n in (f"has_{attribute}{'_' * i}" for i in itertools.count()) if n not in parameters)
    parameters[name] = present
    return name


def _assignment(root: Module, path: Path, code: str) -> str:
    target = root.reference(path)
    if target.endswith(")"):
        return tidy(f"setattr({root.reference(path[:-1])}, {literal(path[-1])}, {code})")
    return f"{target} = {code}"
