"""The attention block in the middle of an autoencoder."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxvae.nn._adapter import LayerLike, as_layer
from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import Layer, NotStreamable, State, Step, Video, check_channels, feed, is_whole
from jaxvae.parallel.collectives import frame_attention
from jaxvae.parallel.mesh import TIME, constrain, partial_as_module


class Attention(Layer):
    """A residual block of attention, `x + proj(attend(norm(x)))`, in which a position sees all of its own frame.

    Scores are computed in blocks, so memory stays small for large frames.

    Args:
        features: The number of channels.
        norm: The layer, module or function to apply first, or None.
        num_heads: Each head takes a run of `features / num_heads` channels, as in `torch.nn.MultiheadAttention`.
        causal: Whether a position sees all earlier frames too. Taking a clip in chunks then needs `Step.max_frames`.
        fused_qkv: Whether to have one projection, `to_qkv`, in place of `to_q`, `to_k` and `to_v`.
        param_dtype: The dtype of the stored weights.
        rngs: The random streams that initialise them.

    Examples:
        >>> block = nn.Attention(8, nn.GroupNorm(8, 2, per_frame=True), num_heads=4, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((1, 3, 5, 4, 8))).shape
        (1, 3, 5, 4, 8)
    """

    def __init__(
        self,
        features: int,
        norm: LayerLike | None,
        *,
        num_heads: int = 1,
        causal: bool = False,
        fused_qkv: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        def projection(width: int) -> Conv:
            return Conv(features, width, (1, 1), param_dtype=param_dtype, rngs=rngs)

        if num_heads < 1 or features % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide features={features}.")
        self.features, self.num_heads, self.causal, self.fused_qkv = features, num_heads, causal, fused_qkv
        self.norm = None if norm is None else partial_as_module(norm)
        if fused_qkv:
            self.to_qkv = projection(3 * features)
        else:
            self.to_q, self.to_k, self.to_v = projection(features), projection(features), projection(features)
        self.proj = projection(features)

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        check_channels(self, x, self.features)
        norm_state, past = state or (None, None)
        if not x.shape[TIME]:
            return x, state
        y, norm_state = (x, None) if self.norm is None else feed(as_layer(self.norm), x, norm_state, step)
        if y.shape != x.shape:
            raise ValueError(f"Attention's norm must keep the shape {x.shape}, but gave {y.shape}.")
        q, k, v = jnp.split(self.to_qkv(y), 3, -1) if self.fused_qkv else (self.to_q(y), self.to_k(y), self.to_v(y))
        if not self.causal or is_whole(step):
            return x + self.proj(frame_attention(q, k, v, self.num_heads, causal=self.causal)), (norm_state, None)
        past = _KeyValueCache(*past) if past else _KeyValueCache.empty(k, step.max_frames)
        now = past.extended(k, v)
        y = frame_attention(q, now.keys, now.values, self.num_heads, causal=True, start=past.frames)
        # Under a caller's `jit` nothing can raise on too many frames, so the result is NaN instead of wrong.
        return x + self.proj(jnp.where(now.frames <= now.keys.shape[1], y, jnp.nan)), (norm_state, tuple(now))


class _KeyValueCache(NamedTuple):
    """The keys and values of a clip so far. The slots not yet filled lie in every query's future."""

    keys: jax.Array
    values: jax.Array
    frames: jax.Array

    @classmethod
    def empty(cls, k: jax.Array, max_frames: int | None) -> "_KeyValueCache":
        if max_frames is None:
            raise NotStreamable("Frame-causal Attention needs the whole clip in one call, or a Step with max_frames.")
        zeros = jnp.zeros((len(k), max_frames, *k.shape[2:]), k.dtype)
        return cls(zeros, zeros, jnp.int32(0))

    def extended(self, k: jax.Array, v: jax.Array) -> "_KeyValueCache":
        keys = constrain(lax.dynamic_update_slice_in_dim(self.keys, k, self.frames, 1))
        values = constrain(lax.dynamic_update_slice_in_dim(self.values, v, self.frames, 1))
        return _KeyValueCache(keys, values, self.frames + k.shape[1])
