"""What DC-AE has and other networks do not: linear attention, and norms that come last in their blocks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxvae.nn import Chain, Conv, Layer, NewVideo, RMSNorm, State, Step, Video

_NORM_EPSILON = 1e-5
_ATTENTION_EPSILON = 1e-15


class LinearAttention(Layer):
    """Attention with `relu(q) . relu(k)` for a score, over the whole picture, at several scales side by side.

    Without a softmax, keys and values can be summed over all positions before they meet a query. On a mesh that sum is
    the only traffic. diffusers forms the scores of a small picture instead, which differs only in rounding.
    """

    def __init__(self, width: int, head_width: int, scales: Sequence[int], rngs: nnx.Rngs) -> None:
        heads = width // head_width
        inner = heads * head_width
        self.head_width, self.out_features = head_width, inner * (1 + len(scales))

        def conv(before: int, after: int, size: int, groups: int = 1) -> Conv:
            return Conv(before, after, (size, size), feature_group_count=groups, use_bias=False, rngs=rngs)

        def blur(size: int) -> Chain:
            all_three = 3 * inner
            return Chain(
                proj_in=conv(all_three, all_three, size, groups=all_three),
                proj_out=conv(all_three, all_three, 1, groups=3 * heads),
            )

        self.to_q, self.to_k, self.to_v = (conv(width, inner, 1) for _ in range(3))
        self.to_qkv_multiscale = nnx.List(map(blur, scales))

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        joined = jnp.concatenate([self.to_q(x), self.to_k(x), self.to_v(x)], -1)
        scales = [joined, *(blur(joined) for blur in self.to_qkv_multiscale)]
        return jnp.concatenate([self._attend(scale) for scale in scales], -1), None

    def _attend(self, joined: Video) -> NewVideo:
        """Whatever the projections are called, each head takes its query, key and value from adjacent channels."""
        positions, wide = joined.shape[:4], jnp.promote_types(joined.dtype, jnp.float32)
        q, k, v = jnp.split(joined.reshape(*positions, -1, 3 * self.head_width), 3, -1)
        q, k = jax.nn.relu(q).astype(wide), jax.nn.relu(k)
        memory = jnp.einsum("bthwnk,bthwnv->btnkv", k, v, preferred_element_type=wide)
        score_sums = (q * k.sum((2, 3), wide, keepdims=True)).sum(-1, keepdims=True)
        y = jnp.einsum("bthwnk,btnkv->bthwnv", q, memory) / (score_sums + _ATTENTION_EPSILON)
        return y.astype(joined.dtype).reshape(*positions, -1)


class ShiftedRMSNorm(RMSNorm):
    """With a bias, which a convolution cannot absorb: it would reach the border of zeros."""

    def __init__(self, width: int) -> None:
        super().__init__(width, epsilon=_NORM_EPSILON)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        y, _ = super().advance(x.astype(jnp.promote_types(x.dtype, jnp.float32)), state, step)
        return (y + lax.broadcast_to_rank(self.bias[...].astype(y.dtype), y.ndim)).astype(x.dtype), None


class FrozenBatchNorm(nnx.BatchNorm):
    """Uses its stored statistics in training too, so that no sample depends on another."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, use_running_average=True, epsilon=_NORM_EPSILON, rngs=rngs)

    def __call__(self, x: jax.Array, *_: Any, **__: Any) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return super().__call__(wide, use_running_average=True).astype(x.dtype)
