"""Walks an exported graph, and has the rule of each operation write its statements."""

import dataclasses
import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxvae.checkpoints import TorchModule, TorchTensor
from jaxvae.translation._builder import Builder, Operation, constant
from jaxvae.translation._errors import TranslationError, Unsupported
from jaxvae.translation._export import HOLDER, Export
from jaxvae.translation._guards import python_code
from jaxvae.translation._layout import channels_last, plain
from jaxvae.translation._operations import Arguments, Rule
from jaxvae.translation._program import Array, Frame, Program
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Tensor
from jaxvae.translation._weights import Weights

_MOST_FOLDED = 256
"""An operation on constants is carried out now if its result has no more entries than this, or if it has no rule."""
_MOST_WRITTEN = 2**14
"""The most entries of a constant that the source will hold."""

_ON_NUMBERS = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "truediv": "{0} / {1}", "neg": "-{0}"}
_ON_NUMBERS |= {"pow": "pow({0}, {1})", "sym_float": "float({0})", "sym_sqrt": "math.sqrt({0})"}

ChannelsFirst = Callable[[Any], bool]
"""Says whether a tensor among the inputs or the results has channels that Flax keeps last."""


@dataclasses.dataclass
class _Known:
    """A tensor whose value depends on no input and no weight."""

    value: Any


def interpret(exported: Export, weights: Weights, rules: Mapping[str, Rule], moves: ChannelsFirst) -> Program:
    """Returns the statements for an exported graph."""
    whole_layers = weights.whole_layers()
    while True:
        walk = _Walk(exported, weights, rules, Builder(whole_layers, []))
        program = walk.program(moves)
        b = walk.builder
        # A layer lays its weights out in its own way, so it cannot have any that other code reads.
        read = {x.path[:-1] for each in b.statements for x in each.operands if x.path}
        if not (conflicts := b.conflicts | (read & b.layers.keys())):
            return program
        whole_layers = {path: names for path, names in whole_layers.items() if path not in conflicts}


@dataclasses.dataclass
class _Walk:
    exported: Export
    weights: Weights
    rules: Mapping[str, Rule]
    builder: Builder

    def program(self, moves: ChannelsFirst) -> Program:
        import torch

        program, b, values = self.exported.program, self.builder, list[Tensor | _Known]()
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            fake, name = node.meta["val"], (spec.target or "").removeprefix(f"{HOLDER}.")
            if spec.kind.name == "USER_INPUT":
                shape = self._shape(fake)
                b.inputs.append(Array((shape[0], *shape[2:], shape[1]) if moves(fake) else shape))
                values.append(Tensor.of(b.inputs[-1], channels_last=moves(fake)))
            elif name in self.weights.paths:
                values.append(Tensor.of(Array(self._shape(fake), path=self.weights.paths[name])))
            else:
                values.append(_Known({**program.state_dict, **program.constants}[spec.target]))
        outputs = list(zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True))
        if changed := [
            spec.target for spec, _ in outputs if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
        ]:
            raise TranslationError(
                f"Each call of the module changes {changed[0].removeprefix(f'{HOLDER}.')}, even in evaluation, and a "
                "translation keeps no such state. Translate a module that leaves its weights and buffers alone."
            )
        nodes = [node for spec, node in outputs if spec.kind.name == "USER_OUTPUT"]
        results = self._run(program.graph_module, values, nodes)
        b.scope, b.operands = (), []
        arrays = [
            x and (channels_last if moves(node.meta["val"]) else plain)(b, x).array
            for node, x in zip(nodes, map(self._operand, results), strict=True)
        ]
        tree = torch.utils._pytree.tree_unflatten(arrays, program.call_spec.out_spec)
        return Program(b.inputs, b.statements, tree)

    def _run(self, module: TorchModule, arguments: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        import torch

        nodes = list(module.graph.nodes)
        values = dict(zip((node for node in nodes if node.op == "placeholder"), arguments, strict=True))
        needed = set(outputs)
        for node in reversed(nodes):
            if node in needed and not isinstance(node.meta.get("val"), torch.SymInt):
                needed.update(node.all_input_nodes)
        for node in nodes:
            if node in values or node not in needed:
                continue
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif isinstance(node.meta.get("val"), torch.SymInt):
                values[node] = self._size(node.meta["val"], node)
            else:
                try:
                    values[node] = self._call(node, *torch.fx.map_arg((node.args, node.kwargs), values.__getitem__))
                except Unsupported as reason:
                    raise self._error(node, f"this use of {_name(node)} has no translation: {reason}") from None
        return [values.get(node) for node in outputs]

    def _call(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import torch

        b, name, fake = self.builder, _name(node), node.meta.get("val")
        if node.target is operator.getitem:
            if isinstance(part := args[0][args[1]], Unsupported):
                raise part
            return part
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self._wrapped(node, args)
        b.scope = _scope(node)
        if isinstance(fake, torch.SymFloat | float) and name.lstrip("_") in _ON_NUMBERS:
            return Tensor.of(b.compute((), _ON_NUMBERS[name.lstrip("_")], *args))
        rule, fakes = self.rules.get(name), [x for x in torch.utils._pytree.tree_leaves(fake) if x is not None]
        if not hasattr(node.target, "_schema") or not all(map(torch.is_tensor, fakes)) or not fakes:
            raise self._error(node, f"{name} has no translation")
        if torch.Tag.nondeterministic_seeded in node.target.tags and "dropout" not in name and rule is None:
            raise self._error(
                node, f"{name} draws random numbers, which JAX cannot repeat", "Translate the parts round it."
            )
        b.shapes = [self._shape(x, node) for x in fakes]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        is_small = all(size.is_fixed for size in b.shape) and math.prod(map(int, b.shape)) <= _MOST_FOLDED
        if not any(isinstance(x, Tensor | Size) for x in leaves) and (is_small or rule is None) and "empty" not in name:
            args, kwargs = torch.utils._pytree.tree_map_only(_Known, lambda x: x.value.clone(), (args, kwargs))
            return torch.utils._pytree.tree_map(_Known, node.target(*args, **kwargs))
        if rule is None:
            raise self._error(node, f"{name} has no translation")
        bound = {}
        for index, argument in enumerate(node.target._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
            bound["input" if argument.name == "self" else argument.name] = self._operand(value)
        b.operands = [x.array for x in leaves if isinstance(x, Tensor)]
        given = [x.meta["val"] for x in torch.utils._pytree.tree_leaves((node.args, node.kwargs)) if hasattr(x, "meta")]
        b.dtype, *b.operand_dtypes = (
            str(x.dtype).removeprefix("torch.") for x in (fakes[0], *given) if torch.is_tensor(x)
        )
        if b.dtype.startswith("complex") and name.startswith("aten.") and name.split(".")[1] in ("to", "full"):
            raise Unsupported("it makes complex numbers")
        result = rule(b, arguments := Arguments(**bound))
        made = Operation(name, arguments, result if isinstance(result, list) else [result])
        operands = [x for x in torch.utils._pytree.tree_leaves(bound) if isinstance(x, Tensor)]
        b.makers |= {y: made for y in made.results if isinstance(y, Tensor) and y not in operands and y not in b.makers}
        return result

    def _wrapped(self, node: Any, args: tuple[Any, ...]) -> list[Any]:
        """Translates a block under `no_grad` or `autocast`. The second only lowers precision, and is left out."""
        at = next(index for index, x in enumerate(args) if hasattr(x, "graph"))
        results = self._run(args[at], args[at + 1 :], args[at].graph.output_node().args[0])
        if _name(node) == "wrap_with_autocast" or args[0]:
            return results
        return [self.builder.write(x, "jax.lax.stop_gradient({0})", x) if isinstance(x, Tensor) else x for x in results]

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._operand, value))
        if isinstance(value, Tensor) and value.array.path:
            _check_integers(self.weights.tensors[".".join(value.array.path)])
        if not isinstance(value, _Known):
            return value
        _check_integers(value.value)
        if value.value.numel() > _MOST_WRITTEN:
            raise Unsupported(
                f"it reads a constant of {value.value.numel():,} entries, too many to write out. Make that a "
                "persistent buffer, which is loaded with the weights"
            )
        tensor = value.value.detach()
        return constant((tensor.float() if tensor.is_floating_point() else tensor).numpy())

    def _shape(self, fake: Any, node: Any = None) -> tuple[Size, ...]:
        return tuple(Size.of(self._size(size, node)) for size in fake.shape)

    def _size(self, value: Any, node: Any) -> Size | int:
        if isinstance(value, int):
            return value
        guards, b = self.exported.guards, self.builder
        if not value.node.expr.free_symbols <= guards.ranges.keys():
            raise self._error(
                node, f"the size of what {_name(node)} gives depends on a tensor's values", "JAX needs it beforehand."
            )
        size = guards.size(value)
        if size.is_fixed:
            return int(size)
        if node is not None and size not in b.formulas:
            b.formulas[size] = python_code(value.node.expr, axis_names(guards, b.inputs))
        return size

    def _error(self, node: Any, problem: str, advice: str = "") -> TranslationError:
        path = _scope(node)[-1].path if _scope(node) else ()
        module = type(self.exported.module.get_submodule(".".join(path))).__name__
        lines = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
        own = [(file, line) for file, line in lines if not re.search(r"[/\\](torch|jaxvae[/\\]translation)[/\\]", file)]
        theirs = [(file, line) for file, line in lines if os.path.dirname(file) != os.path.dirname(__file__)]
        place = "".join(f", at line {line} of {file}" for file, line in (own or theirs)[-1:])
        advice = advice or f"Give it one with operations={{{_name(node)!r}: ...}}, or rewrite that line."
        return TranslationError(f"In {'.'.join(path) or 'the module'} ({module}){place}, {problem}. {advice}")


def _check_integers(tensor: TorchTensor) -> None:
    import torch

    if tensor.dtype == torch.int64 and not tensor.int().long().equal(tensor):
        raise Unsupported("it reads integers beyond JAX's 32 bits")


def axis_names(guards: Any, inputs: Sequence[Array]) -> dict[Any, str]:
    """Returns code for each symbol of the export, with `{0}` and so on for the inputs."""
    axes = [(size, f"{{{index}}}.shape[{axis}]") for index, x in enumerate(inputs) for axis, size in enumerate(x.shape)]
    return {symbol: next(code for size, code in axes if size == guards.evaluate(symbol)) for symbol in guards.ranges}


def _name(node: Any) -> str:
    """Returns the operation's name in the table."""
    if not hasattr(node.target, "_schema"):
        return str(getattr(node.target, "__name__", node.target))
    name = node.target._schema.name.replace("::", ".")
    return name if name.endswith("__") else name.removesuffix("_")


def _scope(node: Any) -> tuple[Frame, ...]:
    frames = (Frame(tuple(path.split(".")), key) for key, (path, _) in node.meta.get("nn_module_stack", {}).items())
    return tuple(Frame(frame.path[1:], frame.key) for frame in frames if frame.path[0] == HOLDER and frame.path[1:])
