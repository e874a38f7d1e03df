"""Assembles the source file of a translation, and runs it."""

import ast
import dataclasses
import hashlib
import linecache
import sys
import textwrap
import types
from collections.abc import Mapping, Sequence

from jaxvae.translation._classes import Classes
from jaxvae.translation._export import Forward
from jaxvae.translation._format import INDENT, WIDTH, constant_lines, tidy
from jaxvae.translation._guards import Guards, python_code
from jaxvae.translation._interpret import axis_names
from jaxvae.translation._modules import module_tree, paths_read
from jaxvae.translation._program import Array, Call, Code, Path, Program, Statement, literal
from jaxvae.translation._weights import Weights

_HEADER = '''"""A PyTorch model in Flax, written by jaxvae. Arrays are channels-last.

`jaxvae.checkpoints.load_state_dict` gives it PyTorch's weights, and `jaxvae.testing.compare` checks an edit.
"""'''
_IMPORTS = (
    {"math": "import math"},
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "np": "import numpy as np",
        "rearrange": "from einops import rearrange",
        "nnx": "from flax import nnx",
    },
    {"nn": "from jaxvae import nn"},
)
_AXES = {4: ("batch", "height", "width", "channels"), 5: ("batch", "time", "height", "width", "channels")}
_ADVICE = "For another size, translate the module again with such an example."


@dataclasses.dataclass
class Network:
    """A translated computation, and the sizes for which it holds."""

    program: Program
    guards: Guards
    axes: list[list[int]]
    """For each input, the dimension in PyTorch of each of its axes."""
    forward: Forward
    """What was exported."""
    singles: set[int] = dataclasses.field(default_factory=set)
    """The first input's axes that may also have a size of 1, which no export covers."""

    def sizes(self, index: int, axis: int) -> list[range]:
        dim = self.axes[index][axis]
        sizes, size = self.guards.allowed(index, dim), self.guards.shapes[index][dim]
        if not any(size == self.guards.shapes[0][self.axes[0][single]] for single in self.singles):
            return [sizes]
        return [range(1, sizes.stop, sizes.step)] if sizes.start - sizes.step == 1 else [range(1, 2), sizes]


def axis_name(axis: int, rank: int) -> str:
    return _AXES[rank][axis] if rank in _AXES else f"axis_{axis}"


def _range_code(sizes: range) -> str:
    if len(sizes) == 1:
        return str(sizes[0])
    step = f"{sizes.step}" * (sizes.step > 1)
    if sizes.stop == sys.maxsize:
        return f"nn.at_least({sizes.start}{step and f', step={step}'})"
    return f"range({sizes.start}, {sizes[-1] + 1}{step and f', {step}'})"


def _with_checks(network: Network, weights: Weights) -> tuple[Program, list[str]]:
    """Returns the program with a `CheckSize` on each input, and the lines that check the guards on several axes."""
    program, guards = network.program, network.guards
    names = axis_names(guards, program.inputs)
    tests = [python_code(~condition, names) for condition in guards.conditions]
    inputs, statements, limited = [Array(x.shape) for x in program.inputs], [], set()
    for condition in guards.conditions:
        limited |= condition.free_symbols
    for index, (x, checked) in enumerate(zip(inputs, program.inputs, strict=True)):
        arguments: dict[str, object] = {"advice": _ADVICE}
        for axis, dim in enumerate(network.axes[index]):
            codes = [Code(_range_code(sizes)) for sizes in network.sizes(index, axis)]
            arguments[axis_name(axis, len(x.shape))] = codes[0] if len(codes) == 1 else Code(literal(codes))
            size, own = guards.shapes[index][dim], f"{{{index}}}.shape[{axis}]"
            if size.free_symbols and names.get(size) != own:  # The export has tied this axis to others.
                tests.append(f"{own} != {python_code(size, names)}")
                limited |= size.free_symbols
        name = "check_size" + f"_{index + 1}" * bool(index)
        while hasattr(weights.module, name):
            name += "_"
        statements.append(Statement([checked], [x], (), layer=Call("nn.CheckSize", arguments, 1), path=(name,)))
    if len(inputs[0].shape) == 5 and guards.shapes[0][network.axes[0][1]] in limited and statements[0].layer:
        statements[0].layer = statements[0].layer.replace(streams=False)
    parameters = list("xyz") if len(inputs) <= 3 else [f"x{index + 1}" for index in range(len(inputs))]
    tests = list(dict.fromkeys(tidy(test.format(*parameters)) for test in tests))
    lines = [line for test in tests for line in _refusal(test)]
    return Program(inputs, statements + program.statements, program.result), lines


def _refusal(test: str) -> list[str]:
    """Returns the lines that raise if a test of the inputs' sizes is true."""
    head = [f"{INDENT * 2}if {test}:"]
    if len(head[0]) > WIDTH:
        rows = textwrap.wrap(test, WIDTH, initial_indent=INDENT * 3, subsequent_indent=INDENT * 3)
        head = [f"{INDENT * 2}if (", *rows, f"{INDENT * 2}):  # fmt: skip"]
    problem = f"This model refuses {f'an input with {test}' if len(test) < 60 else 'this size'}. "
    message = [literal(problem + _ADVICE)]
    message = message if len(INDENT * 4 + message[0]) <= WIDTH else [literal(problem), literal(_ADVICE)]
    return [*head, f"{INDENT * 3}raise ValueError(", *(INDENT * 4 + part for part in message), f"{INDENT * 3})"]


def write_source(networks: Mapping[str, Network], weights: Weights, *, as_layers: bool) -> str:
    """Returns a file that defines a class for each network. The last also holds the weights that none of them reads."""
    read = {
        path for each in networks.values() for statement in each.program.statements for path in paths_read(statement)
    }
    spare: Sequence[Path] = [p for p in dict.fromkeys(weights.paths.values()) if p not in read and p[:-1] not in read]
    classes, roots = Classes(list(networks)), {}
    for name, network in networks.items():
        program, checks = _with_checks(network, weights)
        roots[name] = (*module_tree(program, weights, spare if name == list(networks)[-1] else ()), checks)
    classes.add_submodules([root for root, _, _ in roots.values()])
    for name, (root, ties, checks) in roots.items():
        classes.add_root(name, root, ties, checks, is_layer=as_layers)
    constants = [line for name, value in classes.constants.arrays.items() for line in constant_lines(name, value)]
    body = "\n\n\n".join("\n".join(lines) for lines in (constants, *classes.definitions) if lines)
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    imports = ["\n".join(line for name, line in group.items() if name in used) for group in _IMPORTS]
    return "\n\n".join([_HEADER, *filter(None, imports)]) + "\n" * (2 if constants else 3) + body + "\n"


def run_source(source: str) -> types.ModuleType:
    """Imports source code from memory, such that tracebacks and `inspect` show its lines."""
    name = f"jaxvae_translated_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module = types.ModuleType(name)
        module.__file__ = filename = f"{name}.py"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]
