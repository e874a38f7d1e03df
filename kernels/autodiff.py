"""Lets a hand-written kernel be differentiated, also inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def with_gradient_of(reference: Callable[..., Any], kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(*args)`, with the gradient of `reference(*args)`, which must compute the same thing.

    The kernel may give None for results that it does not compute.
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
        def like_kernel(*args: Any) -> Any:
            kept = jax.tree.map(lambda c, y: None if c is None else y, cotangent, reference(*args), is_leaf=_is_none)
            return vary(kept)

        return jax.vjp(like_kernel, *args)[1](cotangent)

    op.defvjp(lambda *args: (op(*args), args), backward)
    return op(*vary(args))


def _is_none(x: Any) -> bool:
    return x is None


def varying_axes(x: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
