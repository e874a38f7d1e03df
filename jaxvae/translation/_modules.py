"""Cuts a flat program into a tree of modules, with the attributes that PyTorch has and a method for each call."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jaxvae.translation._program import Array, Call, Frame, Path, Program, Statement, is_name, leaves, literal
from jaxvae.translation._weights import Weights

NUMBERED = "layers"
"""The attribute under which a class keeps the submodules that PyTorch only numbers."""


@dataclasses.dataclass(eq=False)
class Module:
    """One submodule that is no single layer."""

    kind: str
    """The name of its class in PyTorch."""
    members: dict[str, "Module | Call | None"] = dataclasses.field(default_factory=dict)
    """Its attributes. None holds the place of one that is tied to another."""
    methods: dict[str, Program] = dataclasses.field(default_factory=dict)
    is_called: bool = False

    @property
    def is_numbered(self) -> bool:
        return any(map(is_index, self.members))

    @property
    def is_list(self) -> bool:
        return not self.is_called and bool(self.members) and all(map(is_index, self.members))

    def numbered(self) -> list["Module | Call | None"]:
        length = max(int(name) for name in self.members if is_index(name)) + 1
        return [self.members.get(str(index)) for index in range(length)]

    def find(self, path: Path) -> "Module | Call | None":
        member = self.members.get(path[0]) if path else self
        return member.find(path[1:]) if isinstance(member, Module) and path else member

    def reference(self, path: Path, start: str = "self") -> str:
        """Returns code for the member at `path`, given the code for this module."""
        if not path:
            return start
        if is_index(path[0]) and (self.is_list or NUMBERED not in self.members):
            code = f"{start}[{path[0]}]" if self.is_list else f"{start}.{NUMBERED}[{path[0]}]"
        else:
            code = f"{start}.{path[0]}" if is_name(path[0]) else f"getattr({start}, {literal(path[0])})"
        member = self.members.get(path[0])
        return member.reference(path[1:], code) if isinstance(member, Module) else code

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Module"]]:
        """Yields the modules in this one, the innermost first, and then itself."""
        for name, member in self.members.items():
            if isinstance(member, Module):
                yield from member.walk((*path, name))
        yield path, self


def is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and str(int(name)) == name and int(name) < 10_000


def paths_read(statement: Statement) -> list[Path]:
    return [path for path in (statement.path, *statement.weights) if path]


def _lies_in(path: Path, outer: Path) -> bool:
    return len(path) > len(outer) and path[: len(outer)] == outer


def module_tree(program: Program, weights: Weights, spare: Iterable[Path]) -> tuple[Module, dict[Path, Path]]:
    """Returns the tree for a program, which also holds the `spare` weights, and the members that are tied to others."""
    root = Module(type(weights.module).__name__, is_called=True)

    def place(path: Path, member: "Module | Call | None") -> "Module | Call | None":
        parent = root
        for length in range(1, len(path)):
            kind = type(weights.module.get_submodule(".".join(path[:length]))).__name__
            child = parent.members.setdefault(path[length - 1], Module(path[length - 1] if kind == "Module" else kind))
            assert isinstance(child, Module)
            parent = child
        return parent.members.setdefault(path[-1], member)

    frames = _kept_frames(program.statements, weights)
    statements = [dataclasses.replace(s, scope=tuple(f for f in s.scope if f in frames)) for s in program.statements]
    for statement in statements:
        for frame in statement.scope:
            module = place(frame.path, Module(type(weights.module.get_submodule(".".join(frame.path))).__name__))
            assert isinstance(module, Module)
            module.is_called = True
        if statement.path:
            place(statement.path, statement.layer)
        for path in statement.weights:
            place(path, weights.variable(path))
    for path in spare:
        place(path, weights.variable(path))
    ties = {}
    for alias, path in weights.aliases.items():
        alias, path = (alias[:-1], path[:-1]) if isinstance(root.find(path[:-1]), Call) else (alias, path)
        if root.find(path) is not None:
            ties[alias] = path
            place(alias, None)
    root.methods["__call__"] = _cut(root, Program(program.inputs, statements, program.result), 0)
    return root, ties


def _kept_frames(statements: list[Statement], weights: Weights) -> set[Frame]:
    """Returns the calls of submodules that become calls of methods. The code of the others joins their callers'."""
    inside = collections.defaultdict(list)
    for statement in statements:
        for frame in statement.scope:
            inside[frame].append(statement)
    layers = {statement.path for statement in statements}
    kept = set()
    for frame, own in inside.items():
        module = type(weights.module.get_submodule(".".join(frame.path)))
        paths = [path for statement in own for path in paths_read(statement)]
        is_builtin = module.__module__.startswith("torch.nn.")
        if frame.path in layers or (is_builtin and module.__name__ == "Sequential" and _is_numbered(weights, frame)):
            continue
        if all(_lies_in(path, frame.path) for path in paths) and (paths or (len(own) > 1 and not is_builtin)):
            kept.add(frame)
    for statement in statements:  # A module may be handed another that is not its own.
        outer: Path = ()
        for frame in statement.scope:
            if frame in kept and not _lies_in(frame.path, outer):
                kept.remove(frame)
            outer = frame.path if frame in kept else outer
    return kept


def _is_numbered(weights: Weights, frame: Frame) -> bool:
    return all(map(is_index, weights.module.get_submodule(".".join(frame.path))._modules))


def _cut(root: Module, program: Program, depth: int) -> Program:
    """Replaces each run of statements that belongs to a submodule by a call of a new method of that submodule."""
    runs = [(f, list(run)) for f, run in itertools.groupby(program.statements, lambda s: s.scope[depth : depth + 1])]
    last_read = {x: index for index, (_, run) in enumerate(runs) for each in run for x in each.operands}
    last_read |= dict.fromkeys(leaves(program.result), len(runs))
    statements = []
    for index, (frames, run) in enumerate(runs):
        if not frames:
            statements += run
            continue
        made = dict.fromkeys(x for each in run for x in each.results)
        read = dict.fromkeys(x for each in run for x in each.operands if not x.path and x.value is None)
        # The largest array comes first, since that is the one which passes from layer to layer.
        inputs = sorted((x for x in read if x not in made), key=lambda x: (-len(x.shape), -sum(map(int, x.shape))))
        results = [x for x in made if last_read.get(x, index) > index]
        module = root.find(frames[0].path)
        assert isinstance(module, Module)
        method = _cut(root, Program(inputs, run, results[0] if len(results) == 1 else tuple(results)), depth + 1)
        name = next((name for name, other in module.methods.items() if _outline(other) == _outline(method)), None)
        name = name or (f"call_{len(module.methods) + 1}" if module.methods else "__call__")
        module.methods[name] = method
        statements.append(Statement(results, inputs, (), path=frames[0].path, method=name))
    return Program(program.inputs, statements, program.result)


def _outline(program: Program) -> list[object]:
    """Returns a value that is equal for programs of the same code."""
    arrays = [*program.inputs, *(x for statement in program.statements for x in statement.results)]
    numbers = {x: index for index, x in enumerate(arrays)}

    def key(x: Array) -> object:
        return numbers.get(x, x.path) if x.value is None else (x.value.shape, x.value.tobytes())

    outline = [
        (s.template, s.layer, s.wrapper, paths_read(s), s.method, list(map(key, s.operands)))
        for s in program.statements
    ]
    return [outline, list(map(key, leaves(program.result))), [len(x.shape) for x in program.inputs]]
