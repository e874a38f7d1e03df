"""Finds the weights inside partials, bound methods and closures, which Flax takes for constants."""

import dataclasses
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx


def is_node(x: Any) -> bool:
    """Whether Flax's transforms follow `x` by reference: a module, optimiser, random stream, metric or variable."""
    return isinstance(x, nnx.Pytree | nnx.Variable)


def name_of(fn: Any) -> str:
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


class Partial(nnx.Module):
    """A `functools.partial` as a module, so that the weights in it are seen."""

    def __init__(self, partial: functools.partial[Any]) -> None:
        self.func = holdable(partial.func)
        self.args, self.keywords = nnx.List(partial.args), nnx.Dict(partial.keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **{**self.keywords, **kwargs})


def holdable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` in a form that a module can hold with no weights hidden."""
    if is_node(fn) or not has_weights(fn):
        return fn
    if isinstance(fn, functools.partial) and all(is_node(x) or not has_weights(x) for x in _parts(fn).values()):
        return Partial(fn)
    raise ValueError(
        f"{name_of(fn)} uses weights that Flax cannot see in it, so they would be neither trained nor saved. Pass the "
        "module itself, a functools.partial that has it as an argument, or an nnx.Module that holds it."
    )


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
    parts = {name: part for name, part in _parts(x).items() if has_weights(part)}
    return Exposed(x, {name: expose(part, (*above, id(x))) for name, part in parts.items()}) if parts else x


def has_weights(x: Any) -> bool:
    """Whether `x` is or uses a variable."""
    return any(isinstance(value, nnx.Variable) for node in _reached(x, {}) for _, value in nnx.iter_graph(node))


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _parts(x: Any) -> dict[str, Any]:
    """What a partial has bound, or what a function takes from its globals, closure and defaults."""
    if isinstance(x, functools.partial):
        return {"0": x.func, **{str(i): arg for i, arg in enumerate(x.args, 1)}, **x.keywords}
    if not isinstance(x, types.FunctionType):
        return {}
    names = {load.name for load in _loads(x.__code__) if load.is_global}
    found = {name: x.__globals__[name] for name in names if name in x.__globals__}
    # What is imported from a library holds nobody's weights, and would take long to search.
    found = {name: value for name, value in found.items() if not _is_imported(value, x.__globals__)}
    cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
    found |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return found | {"(defaults)": x.__defaults__, "(keyword defaults)": x.__kwdefaults__}


def _is_imported(value: Any, namespace: dict[str, Any]) -> bool:
    return isinstance(value, types.FunctionType) and value.__globals__ is not namespace


def _with_parts(x: Any, new: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a partial or function, with some of its `_parts` replaced."""
    parts = _parts(x) | new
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


def _reached(x: Any, seen: dict[Any, Any]) -> Iterator[Any]:
    """The nodes that `x` uses."""
    if is_node(x):
        yield x
        return
    if (key := (id(x.__self__), id(x.__func__)) if isinstance(x, types.MethodType) else id(x)) in seen:
        return
    if isinstance(x, list | tuple | dict):
        parts = list(x.values() if isinstance(x, dict) else x)
    elif isinstance(x, types.MethodType) and isinstance(x.__func__, types.FunctionType):
        code = x.__func__.__code__
        parts = [x.__func__, *_used(x.__self__, code.co_varnames[0], code)]
    elif isinstance(x, types.FunctionType):
        parts = [used for name, part in _parts(x).items() for used in _used(part, name, x.__code__)]
    elif isinstance(x, functools.partial):
        parts = list(_parts(x).values())
    else:
        return
    seen[key] = x
    for part in parts:
        yield from _reached(part, seen)


def _used(owner: Any, name: str, code: types.CodeType) -> list[Any]:
    """What `code` uses of the `owner` that it knows as `name`: some attributes, or else the whole."""
    loads = _loads(code)
    attributes = {load.attribute for load in loads if load.name == name}
    if isinstance(owner, types.ModuleType) or not name.isidentifier():
        return [owner]
    found = [inspect.getattr_static(owner, attribute, None) for attribute in attributes if attribute]
    passed_on = None in attributes or any(load.name == "super" for load in loads)
    whole = passed_on or isinstance(owner, nnx.Variable | list | tuple | dict) or property in map(type, found)
    return [owner] * whole + [types.MethodType(x, owner) if inspect.isfunction(x) else x for x in found]


class _Load(NamedTuple):
    name: str
    is_global: bool
    attribute: str | None
    """The one that is read from it at once, if any."""


@functools.lru_cache(maxsize=1024)
def _loads(code: types.CodeType) -> frozenset[_Load]:
    """The variables that `code`, and the functions defined in it, read."""
    found = set()
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if any(kind in step.opname for kind in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            attribute = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            found |= {_Load(name, step.opname == "LOAD_GLOBAL", attribute), *(_Load(x, False, None) for x in others)}
    return frozenset(found).union(*(_loads(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
