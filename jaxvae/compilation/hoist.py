"""Moves the work that depends only on the weights out of the steps of a call.

Kernels want their weights laid out or transformed. That cannot be part of the model, since it must follow the
parameters when they are trained, and XLA does not move it out of a loop. JAX promises no way to cut a traced function
in two, so if its representation changes, the function is left whole and repeats that work in every step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jaxtyping import PyTree


class Hoisted(NamedTuple):
    """Computes `fn(weights, *args)` as `step(weights, prepare(weights), *args)`, with `results` of these shapes."""

    prepare: Callable[[PyTree], list[jax.Array]]
    step: Callable[..., PyTree]
    results: PyTree[jax.ShapeDtypeStruct]


def hoist(fn: Callable[..., PyTree], weights: PyTree, *example: PyTree) -> Hoisted:
    """Traces `fn(weights, *example)` once, and cuts it into the part that needs only `weights` and the rest."""
    traced, results = jax.make_jaxpr(fn, return_shape=True)(weights, *example)
    try:
        preparation, rest = _cut(traced, len(jax.tree.leaves(weights)))
    except Exception:
        return Hoisted(lambda _: [], lambda weights, _, *args: fn(weights, *args), results)

    def prepare(weights: PyTree) -> list[jax.Array]:
        return preparation(*traced.consts, *jax.tree.leaves(weights))

    def step(weights: PyTree, prepared: list[jax.Array], *args: PyTree) -> PyTree:
        values = rest(*prepared, *traced.consts, *jax.tree.leaves((weights, args)))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    return Hoisted(prepare, step, results)


def _cut(traced: ClosedJaxpr, count: int) -> list[Callable[..., list[jax.Array]]]:
    """Returns the two halves of a program whose first `count` arguments are the weights."""
    from jax.interpreters.partial_eval import dce_jaxpr

    whole = traced.jaxpr
    fixed, varying = [*whole.constvars, *whole.invars[:count]], list(whole.invars[count:])
    before, inside, made = _sort(whole.eqns, set(whole.invars[:count]), set(varying))

    rest = whole.replace(constvars=[], invars=[*made, *fixed, *varying], eqns=inside)
    rest, is_used = dce_jaxpr(rest, True, instantiate=[False] * len(made) + [True] * len(fixed + varying))
    prepared = [variable for variable, used in zip(made, is_used, strict=False) if used]
    preparation = whole.replace(constvars=[], invars=fixed, outvars=prepared, eqns=before, effects=set())
    if _types(rest.invars) != _types([*prepared, *fixed, *varying]) or _types(rest.outvars) != _types(whole.outvars):
        raise TypeError("The two halves do not fit together.")
    return [functools.partial(jax.core.eval_jaxpr, half, []) for half in (preparation, rest)]


def _types(variables: Sequence[Var | Literal]) -> list[jax.core.AbstractValue]:
    return [variable.aval for variable in variables]


def _sort(
    equations: Sequence[JaxprEqn], from_weights: set[Var], varying: set[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn], list[Var]]:
    """Returns the equations to run before the steps, those to run in each, and the values that the first make."""
    before, inside, made = [], [], []
    for equation in equations:
        inputs = [atom for atom in equation.invars if isinstance(atom, Var)]
        if equation.effects or not varying.isdisjoint(inputs):
            varying.update(equation.outvars)
            inside.append(equation)
        elif not from_weights.isdisjoint(inputs):
            from_weights.update(equation.outvars)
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
    """Returns whether an equation costs a step nothing, so that preparing its result would only copy a weight."""
    return equation.primitive.name in ("reshape", "squeeze", "broadcast_in_dim", "stop_gradient")
