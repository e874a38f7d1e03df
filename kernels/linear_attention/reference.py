"""Linear attention in plain JAX, which defines the right answer and runs on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

EPSILON = 1e-15
"""What is added to the sum of a query's scores."""

Summary = Float[Array, "batch time 1 1 heads*(head_width+1)*head_width"]
"""For each head, the sum over a frame of each key times its value, and in one more row the sum of the keys."""


class Scale(NamedTuple):
    """The input at one scale. Each head takes its query, key and value from adjacent runs of the channels."""

    x: Float[Array, "batch time height width channels"]
    mixing: Float[Array, "head_width channels"] | None = None
    """The kernel of a grouped 1x1 convolution, with a matrix for each run, that `x` has still to go through."""


def summarize(head_width: int, scale: Scale) -> Summary:
    k, v = jax.nn.relu(_part(head_width, scale, 1)), _part(head_width, scale, 2)
    wide = jnp.promote_types(k.dtype, jnp.float32)
    memory = jnp.einsum("bthwnk,bthwnv->btnkv", k, v, preferred_element_type=wide)
    return jnp.concatenate([memory, k.sum((2, 3), wide)[..., None, :]], 3).reshape(*k.shape[:2], 1, 1, -1)


def attend(head_width: int, scales: Sequence[Scale], summaries: Sequence[Summary]) -> jax.Array:
    """Returns the results of all scales' heads, side by side in the channels."""

    def at_one_scale(scale: Scale, summary: Summary) -> jax.Array:
        q = jax.nn.relu(_part(head_width, scale, 0)).astype(summary.dtype)
        summary = summary.reshape(*summary.shape[:4], -1, head_width + 1, head_width)
        score_sums = (q * summary[..., -1, :]).sum(-1, keepdims=True)
        y = jnp.einsum("bthwnk,btnkv->bthwnv", q, summary[:, :, 0, 0, :, :-1]) / (score_sums + EPSILON)
        return y.astype(scale.x.dtype).reshape(*q.shape[:4], -1)

    return jnp.concatenate(list(map(at_one_scale, scales, summaries)), -1)


def _part(head_width: int, scale: Scale, index: int) -> Float[Array, "batch time height width heads head_width"]:
    """Returns the queries, the keys or the values."""
    x, mixing = jax.tree.map(lambda y: y.reshape(*y.shape[:-1], -1, 3, head_width)[..., index, :], scale)
    return x if mixing is None else jnp.einsum("bthwni,ino->bthwno", x, mixing)
