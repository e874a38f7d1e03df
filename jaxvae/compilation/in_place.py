"""Lets a kernel write its result into one of its operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxvae.compilation.jax_internals import varying_axes


def can_update_in_place(x: jax.Array) -> bool:
    """Returns False inside a `shard_map` that checks which axes values vary over, where Pallas cannot alias."""
    return not varying_axes(x)


def fenced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps XLA from fusing `kernel(settings, *arrays)` with slices around it, as under `scan` or `vmap`.

    That fusion forgets that a result shares an operand's buffer: the kernel would overwrite the array that the operand
    was sliced from, and leave the result unwritten.
    """

    @functools.wraps(kernel)
    def call(settings: Any, *arrays: Any) -> Any:
        return lax.optimization_barrier(kernel(settings, *lax.optimization_barrier(arrays)))

    return call
