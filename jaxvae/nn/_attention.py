"""The attention block in the middle of an autoencoder."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxvae.nn._conv import Conv
from jaxvae.nn.layer import Layer, State, Step
from jaxvae.parallel.collectives import frame_attention
from jaxvae.parallel.mesh import constrain


class Attention(Layer):
    """`x + proj(attend(norm(x)))` with one head, each position seeing the whole of its own frame.

    Scores are computed in blocks, so memory stays small for large frames.

    Args:
        features: Channels.
        norm: The layer to apply first.
        causal: Let a position see all earlier frames too. Taking a clip in chunks then needs `Step.max_frames`.
        fused_qkv: One projection, `to_qkv`, in place of `to_q`, `to_k` and `to_v`.
    """

    def __init__(
        self,
        features: int,
        norm: Layer,
        *,
        causal: bool = False,
        fused_qkv: bool = True,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        def projection(width: int) -> Conv:
            return Conv(features, width, (1, 1), param_dtype=param_dtype, rngs=rngs)

        self.norm, self.causal, self.fused_qkv = norm, causal, fused_qkv
        if fused_qkv:
            self.to_qkv = projection(3 * features)
        else:
            self.to_q, self.to_k, self.to_v = projection(features), projection(features), projection(features)
        self.proj = projection(features)

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y, _ = self.norm.advance(x, None, step)
        q, k, v = jnp.split(self.to_qkv(y), 3, -1) if self.fused_qkv else (self.to_q(y), self.to_k(y), self.to_v(y))
        if not self.causal or (step.first and step.last):
            return x + self.proj(frame_attention(q, k, v, causal=self.causal)), None
        past = state or _Past.empty(k, step.max_frames)
        now = past.extended(k, v)
        y = frame_attention(q, now.keys, now.values, causal=True, start=past.frames)
        # Under a caller's `jit` nothing can raise on too many frames, so the result is spoilt instead of wrong.
        return x + self.proj(jnp.where(now.frames <= now.keys.shape[1], y, jnp.nan)), now


class _Past(NamedTuple):
    """The keys and values of a clip so far. The slots not yet filled lie in every query's future."""

    keys: jax.Array
    values: jax.Array
    frames: jax.Array

    @classmethod
    def empty(cls, k: jax.Array, max_frames: int | None) -> "_Past":
        if max_frames is None:
            raise ValueError("Frame-causal attention needs the whole clip in one call, or a Step with max_frames.")
        zeros = jnp.zeros((len(k), max_frames, *k.shape[2:]), k.dtype)
        return cls(zeros, zeros, jnp.int32(0))

    def extended(self, k: jax.Array, v: jax.Array) -> "_Past":
        keys = constrain(lax.dynamic_update_slice_in_dim(self.keys, k, self.frames, 1))
        values = constrain(lax.dynamic_update_slice_in_dim(self.values, v, self.frames, 1))
        return _Past(keys, values, self.frames + k.shape[1])
