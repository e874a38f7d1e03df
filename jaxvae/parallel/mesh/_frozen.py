"""Refuses weights that a function uses but Flax cannot see, since they would be compiled in as constants."""

import functools
import sys
import types
from collections.abc import Callable, Iterator

import jax
from flax import nnx
from jax.extend import core
from jaxtyping import PyTree

from jaxvae.parallel.mesh._closures import captured_by, is_node, name_of

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"flax", "jax", "jaxlib", "jaxvae", "numpy", "optax"}
"""The classes and global variables of these packages hold nobody's weights, and would take long to search."""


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

    if names := sorted({hidden[id(x)] for x in _constants(jax.make_jaxpr(on_copies)(state)) if id(x) in hidden}):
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
