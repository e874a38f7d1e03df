"""Takes the work that depends only on the weights out of a loop over chunks."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import DebugInfo, Jaxpr, Var


def hoist(fn: Callable[..., Any], *example: Any) -> tuple[Callable[..., Any], Any]:
    """Runs now the part of `fn` that depends only on what it closes over; returns the rest, and the result's shapes.

    Kernels want their weights re-laid or transformed. That cannot be stored, since it must follow the parameters
    when they are trained, and XLA does not move it out of a loop.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
    jaxpr = closed.jaxpr
    varying, weighty = set(jaxpr.invars), set(jaxpr.constvars)
    before, inside = [], []
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if isinstance(v, Var)]
        if equation.effects or not varying.isdisjoint(inputs):
            varying.update(equation.outvars)
            inside.append(equation)
        elif not weighty.isdisjoint(inputs):
            weighty.update(equation.outvars)
            before.append(equation)
        else:  # A constant costs nothing to make again, and could be a large array of zeros to keep.
            before.append(equation)
            inside.append(equation)
    used = [v for equation in inside for v in equation.invars] + list(jaxpr.outvars)
    handed = list(dict.fromkeys(v for v in used if isinstance(v, Var) and v in weighty))
    values = _evaluate(before, dict(zip(jaxpr.constvars, closed.consts, strict=True)), handed)

    def rest(*args: Any) -> Any:
        known = dict(zip([*handed, *jaxpr.invars], [*values, *jax.tree.leaves(args)], strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(inside, known, list(jaxpr.outvars)))

    return rest, shapes


def _evaluate(equations: list[Any], known: dict[Var, Any], outputs: list[Any]) -> list[Any]:
    names = DebugInfo("chunk", "chunk", None, None)
    return jax.core.eval_jaxpr(Jaxpr([], list(known), outputs, equations, debug_info=names), [], *known.values())
