"""Takes the work that depends only on the weights out of the steps of a call.

Kernels want their weights re-laid or transformed. That cannot be part of the model, since it must follow the parameters
when they are trained, and XLA does not move it out of a loop. JAX promises no way to cut a traced function in two, so
each half is checked as it is used: if JAX's representation changes, tracing fails instead of computing something else.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr


class Hoisted(NamedTuple):
    """`fn(weights, *args)` as `step(weights, prepare(weights), *args)`."""

    prepare: Callable[[Any], list[jax.Array]]
    step: Callable[..., Any]
    results: Any
    """The shapes of what `fn` returns."""


def hoist(fn: Callable[..., Any], weights: Any, *example: Any) -> Hoisted:
    """Traces `fn(weights, *example)` once, and cuts it into the part that needs only `weights` and the rest."""
    traced, results = jax.make_jaxpr(fn, return_shape=True)(weights, *example)
    whole, count = traced.jaxpr, len(jax.tree.leaves(weights))
    fixed, varying = [*whole.constvars, *whole.invars[:count]], list(whole.invars[count:])
    before, inside, made = _sort(whole.eqns, set(whole.invars[:count]), set(varying))

    rest = whole.replace(constvars=[], invars=[*made, *fixed, *varying], eqns=inside)
    rest, is_used = dce_jaxpr(rest, True, instantiate=[False] * len(made) + [True] * len(fixed + varying))
    handed = [variable for variable, used in zip(made, is_used, strict=False) if used]
    preparation = whole.replace(constvars=[], invars=fixed, outvars=handed, eqns=before, effects=set())

    def prepare(weights: Any) -> list[jax.Array]:
        return _evaluate(preparation, [*traced.consts, *jax.tree.leaves(weights)])

    def step(weights: Any, prepared: list[jax.Array], *args: Any) -> Any:
        values = _evaluate(rest, [*prepared, *traced.consts, *jax.tree.leaves((weights, args))])
        return jax.tree.unflatten(jax.tree.structure(results), values)

    return Hoisted(prepare, step, results)


def _sort(
    equations: Sequence[JaxprEqn], weighty: set[Var], varying: set[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn], list[Var]]:
    """The equations to run before the steps, those to run in each, and what the first make of the weights."""
    before, inside, made = [], [], []
    for equation in equations:
        inputs = [atom for atom in equation.invars if isinstance(atom, Var)]
        if equation.effects or not varying.isdisjoint(inputs):
            varying.update(equation.outvars)
            inside.append(equation)
        elif not weighty.isdisjoint(inputs):
            weighty.update(equation.outvars)
            before.append(equation)
            if _is_view(equation):
                inside.append(equation)
            else:
                made += equation.outvars
        else:  # A constant costs nothing to make again, and could be a large array of zeros to keep.
            before.append(equation)
            inside.append(equation)
    return before, inside, made


def _is_view(equation: JaxprEqn) -> bool:
    """It costs a step nothing, whereas handing its result over would copy a weight."""
    return equation.primitive.name in ("reshape", "squeeze", "broadcast_in_dim", "stop_gradient")


def _evaluate(half: Jaxpr, values: list[Any]) -> list[Any]:
    _check(half.invars, values)
    results = jax.core.eval_jaxpr(half, [], *values)
    _check(half.outvars, results)
    return results


def _check(variables: Sequence[Any], values: list[Any]) -> None:
    expected = [(variable.aval.shape, variable.aval.dtype) for variable in variables]
    found = [(jax.typeof(value).shape, jax.typeof(value).dtype) for value in values]
    if found != expected:
        raise RuntimeError(f"Under JAX {jax.__version__}, a step traced for {expected} met {found}. Please report it.")
