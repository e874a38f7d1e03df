"""Copies a PyTorch module in a plain form, and exports one of its computations with free sizes."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxvae.checkpoints import TorchModule, TorchTensor, computed_weights, is_weight_hook
from jaxvae.translation._errors import TranslationError
from jaxvae.translation._guards import Guards

Forward = Callable[..., Any]
"""Takes a module and then tensors, and runs the part of the module that is to be translated."""

HOLDER = "wrapped"
"""The attribute under which the exported module holds the user's, and so the first part of every name."""


def working_copy(module: TorchModule, dtype: str = "float32") -> TorchModule:
    """Returns a copy for evaluation on the CPU, which shares the parameters that are already there in `dtype`."""
    import torch

    memo = {}
    attributes = (value for layer in module.modules() for value in vars(layer).values() if torch.is_tensor(value))
    for tensor in itertools.chain(module.parameters(), module.buffers(), attributes):
        if tensor.is_meta:
            raise TranslationError("The module is on PyTorch's meta device. Load its weights, without offloading.")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        wanted = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
        value = tensor.detach().to("cpu", wanted, copy=not is_parameter or tensor.is_inference())
        memo[id(tensor)] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
    return copy.deepcopy(module, memo).eval()


def plain_copy(module: TorchModule) -> TorchModule:
    """Returns a working copy that is a tree, and in which weight norm and the like are folded into plain weights."""
    import torch

    module = working_copy(module)
    for layer in list(module.modules()):
        for name, parts, weight in [(name, parts, compute()) for name, parts, compute in computed_weights(layer)]:
            for store in (layer._parameters, layer._buffers, vars(layer)):
                for part in (name, *parts):
                    store.pop(part, None)
            layer._parameters[name] = torch.nn.Parameter(weight, requires_grad=False)
        if torch.nn.utils.parametrize.is_parametrized(layer):
            del layer._modules["parametrizations"]
            layer.__class__ = type(layer).__bases__[0]
        for key in [key for key, hook in layer._forward_pre_hooks.items() if is_weight_hook(hook)]:
            del layer._forward_pre_hooks[key]
    _unshare(module, set())
    return module


def _unshare(module: TorchModule, seen: set[int]) -> None:
    """Gives each place its own module with the same tensors, since an export names a shared one unreliably."""
    for name, child in module._modules.items():
        if child is not None:
            if id(child) in seen:
                child = module._modules[name] = copy.copy(child)
                for store in ("_modules", "_parameters", "_buffers"):
                    vars(child)[store] = dict(vars(child)[store])
            seen.add(id(child))
            _unshare(child, seen)


def as_tree(result: Any) -> Any:
    """Returns a module's result as tensors in tuples and dicts. An object gives its attributes that hold tensors."""
    import torch

    if result is None or torch.is_tensor(result):
        return result
    if isinstance(result, list | tuple):
        return tuple(map(as_tree, result))
    if isinstance(result, Mapping):
        return {key: as_tree(value) for key, value in result.items()}
    if hasattr(result, "__dict__"):
        holders = (torch.Tensor, list, tuple, Mapping)
        fields = {key: value for key, value in vars(result).items() if not key.startswith("_")}
        return {k: as_tree(v) for k, v in fields.items() if isinstance(v, holders) or hasattr(v, "mean")}
    raise TranslationError(
        f"The module returns a {type(result).__name__}. Wrap it in one that gives tensors, alone or in tuples or dicts."
    )


@dataclasses.dataclass(frozen=True)
class Export:
    """An `ExportedProgram`, with the module and the tensors that it was made from."""

    program: Any
    module: TorchModule
    guards: Guards


def export(
    module: TorchModule,
    forward: Forward,
    inputs: Sequence[TorchTensor],
    channels: Sequence[int | None],
    *,
    one_sample: bool = False,
) -> Export:
    """Exports `forward(module, *inputs)`, with every axis free but the one that `channels` gives for each input.

    With `one_sample`, a batch of 1 is not free either.
    """
    import torch

    run, exported = functools.partial(_export, module, forward, channels), None
    if inputs[0].shape[:1] == (1,) and not one_sample:  # An export takes every size of 1 for a constant.
        with contextlib.suppress(TranslationError):  # The module may take only one sample. Any other fault comes again.
            exported = run([torch.cat([x, x]) if x.shape[:1] == (1,) else x.clone() for x in inputs])
            guards = exported.guards
            if len(guards.allowed(0, 0)) == 1 or not guards.admits({**guards.samples[0], str(guards.shapes[0][0]): 1}):
                exported = None
    exported = exported or run([x.clone() for x in inputs])

    # Code often branches on a large size only to spare a kernel. Then the graph on the other side is the same.
    limits, sizes = exported.guards.limits()
    if limits:
        with contextlib.suppress(TranslationError, RuntimeError):  # There may be no room even for untouched memory.
            shapes = exported.guards.shapes_at(sizes)
            large = run([torch.empty(shape, dtype=x.dtype) for x, shape in zip(inputs, shapes, strict=True)])
            known = {*exported.guards.stated, *(~guard for guard in limits)}
            if _outline(large.program) == _outline(exported.program) and not large.guards.beyond(known):
                exported = dataclasses.replace(exported, guards=exported.guards.without(limits))
    return dataclasses.replace(exported, guards=exported.guards.within_samples(_sizes(exported.program)))


def _sizes(program: Any) -> list[Any]:
    """Returns the expression of every number and every tensor's size in a program that depends on the input's."""
    import torch

    values = [node.meta.get("val") for part in program.graph_module.modules() for node in part.graph.nodes]
    sizes = (size for x in torch.utils._pytree.tree_leaves(values) for size in getattr(x, "shape", [x]))
    return list(dict.fromkeys(size.node.expr for size in sizes if isinstance(size, torch.SymInt)))


def _export(
    module: TorchModule, forward: Forward, channels: Sequence[int | None], inputs: Sequence[TorchTensor]
) -> Export:
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return _with_true_guards(fn, args, kwargs or {})

    class Holder(torch.nn.Module):
        def forward(self, tensors: tuple[TorchTensor, ...]) -> Any:
            with Mode():
                return as_tree(forward(getattr(self, HOLDER), *tensors))

    holder = Holder()
    holder.add_module(HOLDER, working_copy(module))  # An export may leave fake tensors in a module's caches.
    free = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 1 and axis != fixed}
        for x, fixed in zip(inputs, channels, strict=True)
    )
    level = logging.root.manager.disable
    try:
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            program = torch.export.export(holder, (tuple(inputs),), dynamic_shapes=(free,))
            if any(_writes_through_a_view(part.graph) for part in program.graph_module.modules()):
                program = program.run_decompositions({})
    except TranslationError:
        raise
    except Exception as error:  # The module's own code runs here, and may fail in any way.
        raise TranslationError(
            f"torch.export cannot trace this {type(module).__name__}: {str(error).strip().partition(chr(10))[0]}\n"
            "Code that branches on a tensor's values, or leaves PyTorch, has no graph. Translate the parts round it."
        ) from error
    finally:
        logging.disable(level)
    return Export(program, module, _guards(program, inputs))


def _with_true_guards(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls one of PyTorch's functions, such that the export guards a size just where the result depends on it."""
    import torch

    if fn is torch.cdist and len(args) < 4:  # It would choose between two equal algorithms by the number of vectors.
        kwargs = {**kwargs, "compute_mode": "donot_use_mm_for_euclid_dist"}
    if fn is torch.nn.functional.interpolate and kwargs["mode"] == "nearest" and kwargs["scale_factor"] is not None:
        # Some kernels take a factor of 1.3 for 1, and 2.3 for 2, on an axis so short that the sizes are the same.
        factors, sizes = kwargs["scale_factor"], args[0].shape[2:]
        for factor, size in zip(factors if isinstance(factors, Sequence) else [factors] * 3, sizes, strict=False):
            if isinstance(factor, float) and 1 < factor < 3 and factor % 1:
                bool(size >= math.ceil(1 / (factor % 1) + 1e-9))  # Asking is what makes the guard.
    return fn(*args, **kwargs)


def _guards(program: Any, inputs: Sequence[TorchTensor]) -> Guards:
    """Reads the guards from the fake tensors that stood for the inputs."""
    import sympy

    names = program.graph_signature.user_inputs
    fakes = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    shapes = [[x.node.expr if hasattr(x, "node") else sympy.Integer(x) for x in fake.shape] for fake in fakes]
    pairs = (zip(shape, x.shape, strict=True) for shape, x in zip(shapes, inputs, strict=True))
    example = {size: value for pair in pairs for size, value in pair if size.is_Symbol}
    if not example:
        return Guards.of(shapes, [], {})
    env = next(x.node.shape_env for fake in fakes for x in fake.shape if hasattr(x, "node"))
    stated = [*env.guards, *(each for group in env.deferred_runtime_asserts.values() for each in group)]
    guards = dict.fromkeys(env.replace(guard.expr) for guard in stated)
    known = [guard for guard in guards if guard.free_symbols and guard.free_symbols <= example.keys()]
    # No array can reach the largest integer, which stands for "no limit".
    return Guards.of(
        shapes, [g for g in known if not (g.is_Relational and g.rhs == sys.maxsize and g.rel_op != "==")], example
    )


def _outline(program: Any) -> list[str]:
    """Returns a value that is equal for programs which differ only in how their tensors lie in memory."""
    import torch

    names: dict[Any, str] = {}
    lines: list[str] = []
    for node in (node for part in program.graph_module.modules() for node in part.graph.nodes):
        if isinstance(value := node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
            names[node] = str(value)
        elif node.target is torch.ops.aten.contiguous.default:
            names[node] = names[node.args[0]]
        elif "_assert" not in str(node.target):
            names[node] = f"%{len(lines)}"
            shapes = [getattr(x, "shape", None) for x in torch.utils._pytree.tree_leaves(value)]  # Rules read them.
            lines.append(f"{node.target}{torch.fx.map_arg((node.args, node.kwargs), names.__getitem__)}{shapes}")
    return lines + [str(x.tolist()) for x in program.constants.values() if torch.is_tensor(x)]


def _writes_through_a_view(graph: Any) -> bool:
    """Returns whether an operation in place changes a tensor that is also read in another way."""

    def returns_alias(node: Any) -> bool:
        schema = getattr(node.target, "_schema", None)
        is_passed_on = schema is not None and (
            (schema.returns[:1] and schema.returns[0].alias_info) or "dropout" in schema.name
        )
        return bool(is_passed_on) or node.name.startswith("getitem")

    for node in graph.nodes:
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            written = node.args[0]
            is_view = returns_alias(written) and not getattr(written.target, "_schema", node.target._schema).is_mutable
            others = [user for user in written.users if user is not node]
            if is_view or written.op == "placeholder" or written.name.startswith("getitem") or node.kwargs.get("out"):
                return True
            if any(returns_alias(user) or user > node for user in others):
                return True
    return False
