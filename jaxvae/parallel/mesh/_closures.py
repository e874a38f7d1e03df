"""Finds the weights inside partials, bound methods and closures, which Flax takes for constants."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

Node = nnx.Pytree | nnx.Variable
"""What Flax's transforms follow by reference: a module, optimiser, random stream, metric or variable."""


def is_node(x: object) -> bool:
    return isinstance(x, Node)


def name_of(fn: Any) -> str:
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


class Partial(nnx.Module):
    """A `functools.partial` as a module, so that the weights in it are seen."""

    def __init__(self, partial: functools.partial[Any]) -> None:
        self.func = partial_as_module(partial.func)
        self.args, self.keywords = nnx.List(partial.args), nnx.Dict(partial.keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **{**self.keywords, **kwargs})


def partial_as_module(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, as a module if it is a partial that has weights, so that a module which holds it has them too."""
    return Partial(fn) if isinstance(fn, functools.partial) and has_weights(fn) else fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exposed:
    """A wrapper as a pytree, whose children are its parts that lead to weights."""

    wrapper: Any = dataclasses.field(metadata={"static": True})
    parts: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _with_parts(self.wrapper, self.parts)(*args, **kwargs)


def expose(x: Any, above: tuple[int, ...] = ()) -> Any:
    """A callable like `x`, in which a transform of pytrees finds the modules that `x` has captured."""
    if isinstance(x, types.MethodType) and is_node(x.__self__):
        return jax.tree_util.Partial(_call, expose(x.__func__, above), x.__self__)
    if type(x) in (list, tuple):
        return type(x)(expose(item, above) for item in x)
    if id(x) in above:
        return x
    parts = {name: part for name, part in captured_by(x).items() if has_weights(part)}
    return Exposed(x, {name: expose(part, (*above, id(x))) for name, part in parts.items()}) if parts else x


def has_weights(x: object) -> bool:
    """Returns whether `x` has a variable, or is a function, method, partial or container that leads to one."""
    return any(isinstance(value, nnx.Variable) for node in _nodes(x, {}) for _, value in nnx.iter_graph(node))


def captured_by(x: object, *, with_globals: bool = True) -> dict[str, Any]:
    """Returns what a partial has bound, or a function's closure, its defaults and the globals whose names it has."""
    if isinstance(x, functools.partial):
        return {"0": x.func, **{str(i): arg for i, arg in enumerate(x.args, 1)}, **x.keywords}
    if not isinstance(x, types.FunctionType):
        return {}
    found = {name: x.__globals__[name] for name in _names(x.__code__) if with_globals and name in x.__globals__}
    # A function from another module is not followed into that module's globals, which could take long to search.
    found = {name: value for name, value in found.items() if not _is_imported(value, x.__globals__)}
    cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
    found |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return found | {"(defaults)": x.__defaults__, "(keyword defaults)": x.__kwdefaults__}


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_imported(value: object, namespace: dict[str, Any]) -> bool:
    return isinstance(value, types.FunctionType) and value.__globals__ is not namespace


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _with_parts(x: Any, new: dict[str, Any]) -> Callable[..., Any]:
    """Returns a copy of a partial or function, with some of what it has captured replaced."""
    parts = captured_by(x) | new
    if isinstance(x, functools.partial):
        func, *args = (parts.pop(str(i)) for i in range(1 + len(x.args)))
        return functools.partial(func, *args, **parts)
    free = x.__code__.co_freevars
    cells = zip(free, x.__closure__ or (), strict=True)
    closure = tuple(types.CellType(new[name]) if name in new else cell for name, cell in cells)
    replaced = {name: value for name, value in new.items() if name in x.__globals__ and name not in free}
    namespace = x.__globals__ | replaced if replaced else x.__globals__
    copy = types.FunctionType(x.__code__, namespace, x.__name__, parts["(defaults)"], closure)
    copy.__kwdefaults__ = parts["(keyword defaults)"]
    return copy


def _nodes(x: object, seen: dict[int, object]) -> Iterator[object]:
    if is_node(x):
        yield x
    elif id(x) not in seen:
        seen[id(x)] = x
        parts = {0: x.__func__, 1: x.__self__} if isinstance(x, types.MethodType) else captured_by(x)
        for part in x if isinstance(x, list | tuple) else (x if isinstance(x, dict) else parts).values():
            yield from _nodes(part, seen)
