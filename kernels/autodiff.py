"""Lets a hand-written kernel be differentiated, also inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def with_gradient_of(reference: Callable[..., Any], kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(*args)`, with the gradient of `reference(*args)`, which must compute the same thing.

    Either may give None for results that it does not compute, and those carry no gradient.
    """
    # Under `shard_map` a custom gradient must vary over the same mesh axes as its input, and a kernel's
    # output comes back with no such type. Making everything vary alike settles both.
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(args)))

    def vary(tree: Any) -> Any:
        def cast(x: jax.Array) -> jax.Array:
            missing = tuple(axes - varying_axes(x))
            return lax.pcast(x, missing, to="varying") if missing else x

        return jax.tree.map(cast, tree)

    @jax.custom_vjp
    def op(*args: Any) -> Any:
        return vary(kernel(*args))

    def backward(args: tuple[Any, ...], cotangent: Any) -> Any:
        def in_common(*args: Any) -> Any:
            return vary(
                jax.tree.map(lambda y, c: None if c is None else y, reference(*args), cotangent, is_leaf=_is_none)
            )

        results, pull_back = jax.vjp(in_common, *args)
        return pull_back(jax.tree.map(lambda y, c: None if y is None else c, results, cotangent, is_leaf=_is_none))

    op.defvjp(lambda *args: (op(*args), args), backward)
    return op(*vary(args))


def _is_none(x: Any) -> bool:
    return x is None


def varying_axes(x: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
