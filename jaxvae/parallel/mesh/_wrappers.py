"""Finds the weights inside partials, bound methods and closures, which Flax takes for constants."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx


def is_node(x: Any) -> bool:
    """Whether Flax's transforms follow `x` by reference: a module, optimiser, random stream, metric or variable."""
    return isinstance(x, nnx.Variable) or nnx.graph.is_graph_node(x)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


class Partial(nnx.Module):
    """A `functools.partial` as a module, so that the weights in it are seen."""

    def __init__(self, partial: functools.partial[Any]) -> None:
        self.func = holdable(partial.func)
        self.args, self.keywords = nnx.List(partial.args), nnx.Dict(partial.keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **{**self.keywords, **kwargs})


def holdable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` in a form that a module can hold with no weights hidden."""
    if is_node(fn) or not hides_weights(fn):
        return fn
    if isinstance(fn, functools.partial) and not any(map(hides_weights, (fn.args, fn.keywords), (True, True))):
        return Partial(fn)
    raise ValueError(
        f"{name_of(fn)} uses weights that Flax cannot see in it, so they would be neither trained nor saved. Pass the "
        "module itself, a functools.partial that has it as an argument, or an nnx.Module that holds it."
    )


def name_of(fn: Any) -> str:
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


def hides_weights(x: Any, only_in_functions: bool = False) -> bool:
    """Whether `x`, a callable or a pytree, leads to a variable."""
    leaves = jax.tree.leaves(x, is_leaf=is_node)
    nodes = _reached([leaf for leaf in leaves if not (only_in_functions and is_node(leaf))], set())
    return any(isinstance(value, nnx.Variable) for node in nodes for _, value in nnx.iter_graph(node))


def _reached(tree: Any, seen: set[int]) -> Iterator[Any]:
    """The nodes that `tree` uses. Of a module whose attributes a function names, only those attributes count."""
    for leaf in jax.tree.leaves(tree, is_leaf=is_node):
        if is_node(leaf):
            yield leaf
        elif isinstance(leaf, functools.partial):
            yield from _reached((leaf.func, leaf.args, leaf.keywords), seen)
        elif isinstance(leaf, types.MethodType):
            yield from _reached((leaf.__func__, _attributes(leaf.__self__, leaf.__func__)), seen)
        elif isinstance(leaf, types.FunctionType) and id(leaf) not in seen:
            seen.add(id(leaf))
            for value in captured(leaf).values():
                named = _attributes(value, leaf) if isinstance(value, nnx.Module) else []
                yield from _reached(named or value, seen)


def _attributes(owner: Any, fn: Any) -> list[Any]:
    names = _names(fn.__code__) if isinstance(fn, types.FunctionType) else set()
    found = (inspect.getattr_static(owner, name, None) for name in names)
    values = [value for value in found if value is not None]
    return [types.MethodType(x, owner) if inspect.isfunction(x) and x is not fn else x for x in values]


def _names(code: types.CodeType) -> set[str]:
    """The globals and attributes that `code` and the functions defined in it mention."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def captured(fn: types.FunctionType) -> dict[str, Any]:
    """What `fn` takes from its closure and its globals, by name."""
    values = {name: fn.__globals__[name] for name in _names(fn.__code__) if name in fn.__globals__}
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return values | {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
