"""Lets a hand-written kernel be differentiated, also inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def with_gradient_of(reference: Callable[..., Any], kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(*args)`, with the gradient of `reference(*args)`, which must compute the same thing."""
    # Under `shard_map` a custom gradient must vary over the same mesh axes as its input, and a kernel's
    # output comes back with no such type. Making everything vary alike settles both.
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(args)))

    def vary(tree: Any) -> Any:
        def cast(x: jax.Array) -> jax.Array:
            missing = tuple(axes - _varying_axes(x))
            return lax.pcast(x, missing, to="varying") if missing else x

        return jax.tree.map(cast, tree)

    @jax.custom_vjp
    def op(*args: Any) -> Any:
        return vary(kernel(*args))

    op.defvjp(lambda *args: (op(*args), args), lambda args, cotangent: jax.vjp(reference, *args)[1](cotangent))
    return op(*vary(args))


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
