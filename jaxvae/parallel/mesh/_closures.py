"""Finds the weights inside partials, bound methods and closures, which Flax would compile in as constants.

Those that can be followed are exposed to JAX's transforms, and a call that uses any others is refused.
"""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
from flax import errors, nnx
from jax.extend import core
from jaxtyping import PyTree

Node = nnx.Pytree | nnx.Variable
"""What Flax's transforms follow by reference: a module, optimiser, random stream, metric or variable."""


def is_node(x: object) -> bool:
    return isinstance(x, Node)


def name_of(fn: object) -> str:
    """Returns the name by which an error message refers to a function, a partial or a module."""
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


class Partial(nnx.Module):
    """A `functools.partial` as a module, so that Flax sees the weights in it."""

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
class ExposedClosure:
    """A function or partial as a pytree, whose children are the captured values that lead to weights."""

    wrapper: Any = dataclasses.field(metadata={"static": True})
    parts: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _with_parts(self.wrapper, self.parts)(*args, **kwargs)


def expose(x: Any, above: tuple[int, ...] = ()) -> Any:
    """Returns a callable like `x`, in which a transform of pytrees finds the modules that `x` has captured."""
    if isinstance(x, types.MethodType) and is_node(x.__self__):
        return jax.tree_util.Partial(_call, expose(x.__func__, above), x.__self__)
    if type(x) in (list, tuple):
        return type(x)(expose(item, above) for item in x)
    if id(x) in above:
        return x
    parts = {name: part for name, part in captured_by(x).items() if has_weights(part)}
    return ExposedClosure(x, {name: expose(part, (*above, id(x))) for name, part in parts.items()}) if parts else x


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


_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"flax", "jax", "jaxlib", "jaxvae", "numpy", "optax"}
"""The classes and global variables of these packages hold nobody's weights, and would take long to search."""


def mutable_attributes(modules: Iterable[nnx.Module]) -> list[object]:
    """Returns the modules' settings that can change in place, such as a dictionary, which JAX's caches would miss."""
    values = [value for module in modules for value in vars(module).values() if _is_mutable(value)]
    return [value for value in values if not any(map(_is_data, jax.tree.leaves(list(_items(value)), is_leaf=is_node)))]


def contents(value: object, depth: int = 4) -> Hashable:
    """Returns a key that changes when `value`, or anything mutable in it, is changed or replaced."""
    if depth and (_is_mutable(value) or isinstance(value, tuple)):
        return id(value) * _is_mutable(value), *((name, contents(item, depth - 1)) for name, item in _items(value))
    return value if isinstance(value, str | int | float | None) else id(value)


def _is_mutable(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_users = package not in _LIBRARIES or package in ("argparse", "types")
    has_fields = is_users and hasattr(value, "__dict__") and not (callable(value) or is_node(value))
    return has_fields or isinstance(value, dict | list | set)


def _items(value: Any) -> Iterable[tuple[Hashable, object]]:
    return (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple | set)
        else vars(value).items()
    )


def _is_data(x: object) -> bool:
    return is_node(x) or hasattr(x, "shape")


def refuse_frozen_weights(fn: Callable[..., object], *args: PyTree, **kwargs: PyTree) -> None:
    """Raises a `ValueError` if `fn(*args, **kwargs)` reads a variable that is not reachable as a Flax attribute.

    Being able to reach such a variable is not enough: a lambda may capture `self` only for a setting. So if there are
    any, the call is traced on copies of its modules, and the trace is searched for their arrays.
    """
    leaves, structure = jax.tree.flatten((fn, args, kwargs), is_leaf=is_node)
    hidden = {id(variable.get_raw_value()): name for name, variable in _hidden_variables(leaves)}
    if not hidden:
        return
    graph, state = nnx.split([leaf for leaf in leaves if is_node(leaf)], graph=True)

    def on_copies(state: nnx.State) -> None:
        copies = iter(nnx.merge(graph, state, copy=True))
        fn, args, kwargs = jax.tree.unflatten(structure, [next(copies) if is_node(x) else x for x in leaves])
        fn(*args, **kwargs)

    try:
        names = sorted({hidden[id(x)] for x in _constants(jax.make_jaxpr(on_copies)(state)) if id(x) in hidden})
    except (ValueError, errors.TraceContextError) as error:
        if "trace level" not in str(error):  # That is Flax refusing to transform or to change a hidden variable.
            raise
        names = sorted(set(hidden.values()))
    if names:
        raise ValueError(
            f"{', '.join(names)} uses weights that Flax cannot see in it, so they would be neither trained nor saved. "
            "Pass the module itself, as an argument or in a functools.partial, or hold it as an attribute of a module."
        )


def _hidden_variables(leaves: list[object]) -> Iterator[tuple[str, nnx.Variable[jax.Array]]]:
    """Yields the variables behind functions and plain objects, each with the name of what leads to it."""
    suspects = [(name_of(leaf), leaf) for leaf in leaves if not is_node(leaf)]
    for _, node in nnx.iter_graph([leaf for leaf in leaves if is_node(leaf)], graph=True):
        if isinstance(node, nnx.Module):
            kind = type(node)
            suspects.append((kind.__name__, kind))
            suspects += [(f"{kind.__name__}.{name}", x) for name, x in vars(node).items() if not _is_visible(x)]
    seen: dict[int, object] = {}
    for name, suspect in suspects:
        unvisited = [suspect]
        while unvisited:
            x = unvisited.pop()
            if isinstance(x, nnx.Variable):
                yield name, x
            elif id(x) not in seen:
                seen[id(x)] = x
                unvisited += _referents(x)


def _is_visible(x: object) -> bool:
    return any(map(is_node, jax.tree.leaves(x, is_leaf=is_node)))


def _referents(x: object) -> list[object]:
    """Returns what code can get from `x` by indexing it, calling it or reading its attributes."""
    is_users = str(getattr(x if callable(x) else type(x), "__module__", "")).partition(".")[0] not in _LIBRARIES
    if isinstance(x, list | tuple | dict):
        return list(x.values() if isinstance(x, dict) else x)
    if isinstance(x, types.FunctionType | functools.partial):
        return list(captured_by(x, with_globals=is_users).values())
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, type):
        return [*vars(x).values(), *x.__bases__] if is_users else []
    can_hold = is_users or callable(x) or isinstance(x, nnx.Pytree | types.SimpleNamespace)
    return [type(x), *getattr(x, "__dict__", {}).values()] if can_hold else []


def _constants(program: core.ClosedJaxpr | core.Jaxpr) -> Iterator[object]:
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, core.Literal))
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr | core.Jaxpr):
                yield from _constants(inner)
