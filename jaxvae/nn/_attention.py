"""The attention block in the middle of an autoencoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import Layer, State, Step
from jaxvae.parallel._attention import frame_attention


class Attention(Layer):
    """`x + proj(attend(norm(x)))` with one head, each position seeing the whole of its own frame.

    Scores are computed in blocks, so memory stays small for large frames.

    Args:
        features: Channels.
        norm: The layer to apply first.
        causal: Let a position see all earlier frames too.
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
        if self.causal and not (step.first and step.last):
            raise ValueError("Frame-causal attention needs the whole clip in one call.")
        y, _ = self.norm.advance(x, None, step)
        q, k, v = jnp.split(self.to_qkv(y), 3, -1) if self.fused_qkv else (self.to_q(y), self.to_k(y), self.to_v(y))
        return x + self.proj(frame_attention(q, k, v, causal=self.causal)), None
