"""Cuts pictures into strips that lie along the batch, and gives each strip the edges of its neighbours.

With the rows `a` to `f` in three strips, and `^` and `$` for whatever lies beyond the picture::

    a b c d e f    cut    a b    with_edges    ^ a b c
                          c d                  b c d e
                          e f                  d e f $

The first strips of all samples come first, so a strip's neighbours are always one batch away.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Strips:
    axis: int
    """Of (batch, time, height, width, channels)."""
    count: int

    def cut(self, x: jax.Array) -> jax.Array:
        thickness = x.shape[self.axis] // self.count
        x = x.reshape(*x.shape[: self.axis], self.count, thickness, *x.shape[self.axis + 1 :])
        return lax.collapse(jnp.moveaxis(x, self.axis, 0), 0, 2)

    def join(self, strips: jax.Array) -> jax.Array:
        """`cut` backwards, step for step, so that XLA drops both where one layer's `join` meets the next `cut`."""
        strips = strips.reshape(self.count, len(strips) // self.count, *strips.shape[1:])
        return lax.collapse(jnp.moveaxis(strips, 0, self.axis), self.axis, self.axis + 2)

    def with_edges(self, strips: jax.Array, before: jax.Array | None, after: jax.Array | None) -> jax.Array:
        """Widens each strip by one on both sides. `before` and `after` border the whole picture; None is zeros."""
        batch, thickness = len(strips) // self.count, strips.shape[self.axis]
        firsts = lax.slice_in_dim(strips[batch:], 0, 1, axis=self.axis)
        lasts = lax.slice_in_dim(strips[:-batch], thickness - 1, thickness, axis=self.axis)
        zeros = jnp.zeros_like(firsts[:batch])
        leading = jnp.concatenate([zeros if before is None else before, lasts])
        trailing = jnp.concatenate([firsts, zeros if after is None else after])
        return jnp.concatenate([leading, strips, trailing], self.axis)
