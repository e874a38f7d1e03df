"""Rematerialisation round a module that may change its variables."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def rematerialised(fn: Callable[..., Any], module: nnx.Module, *args: Any) -> Any:
    """`fn(module, *args)`, recomputed in the backward pass.

    `nnx.remat` writes every variable back, which Flax forbids inside a loop over chunks that only reads them.
    """
    graph, variables = nnx.split(module)

    @jax.checkpoint
    def pure(variables: nnx.State, *args: Any) -> tuple[Any, nnx.State]:
        before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(variables)}
        inner = nnx.merge(graph, variables, copy=True)
        result = fn(inner, *args)
        after = nnx.to_flat_state(nnx.state(inner))
        changed = [(path, value) for path, value in after if not _same(jax.tree.leaves(value), before.get(path))]
        return result, nnx.from_flat_state(changed)

    result, changed = pure(variables, *args)
    nnx.update(module, changed)
    return result


def _same(leaves: list[Any], others: list[Any] | None) -> bool:
    return others is not None and list(map(id, leaves)) == list(map(id, others))
