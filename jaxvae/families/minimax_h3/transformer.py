"""MiniMax-H3's decoder: a transformer in which each latent is a token, and becomes a patch of pixels."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxvae.families.common.blocks import swiglu
from jaxvae.nn import Chain, Conv, Layer, NewVideo, Residual, RMSNorm, State, Step, Video
from jaxvae.parallel.collectives import splitting_tokens, token_attention
from jaxvae.parallel.mesh import constrain
from jaxvae.runtime.config import Config

_AXES = 3


class Transformer(Layer):
    """Turns latents into their patches' channels. Blocks work in `dtype`, their sum and both ends in float32."""

    def __init__(self, config: Config, patch_channels: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        heads, head_width = config.decoder_num_attention_heads, config.decoder_attention_head_dim
        width, epsilon = heads * head_width, config.decoder_norm_eps
        hidden, rotated = int(config.decoder_ffn_mult * width), int(head_width * config.decoder_rope_dim_ratio)
        holds = 0 < rotated <= head_width and rotated % (2 * _AXES) == 0
        config.require("decoder_rope_dim_ratio", holds, "one that rotates a multiple of 6 of a head's channels")
        self._rotary = _Rotary(head_width, rotated, config.decoder_rope_theta)

        def linear(in_width: int, after: int) -> Conv:
            return Conv(in_width, after, (1, 1), dtype=dtype, rngs=rngs)

        def block() -> Chain:
            return Chain(
                first=Residual(
                    norm1=RMSNorm(width, epsilon=epsilon),
                    attn=_RotaryAttention(*(linear(width, width) for _ in range(4)), heads=heads, epsilon=epsilon),
                    scale1=_LayerScale(width),
                ),
                second=Residual(
                    norm2=RMSNorm(width, epsilon=epsilon),
                    ff=Chain(linear(width, 2 * hidden), swiglu, linear(hidden, width)),
                    scale2=_LayerScale(width),
                ),
            )

        self.proj_in = Conv(config.latent_channels, width, (1, 1), rngs=rngs)
        self.register_tokens = nnx.Param(jnp.zeros((1, config.decoder_num_register_tokens, width), jnp.float32))
        self.transformer_blocks = nnx.List(block() for _ in range(config.decoder_num_layers))
        self.norm_out = nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
        self.proj_out = Conv(width, patch_channels, (1, 1), rngs=rngs)

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        batch, *cells, _ = x.shape
        patches, wide = math.prod(cells), jnp.promote_types(x.dtype, jnp.float32)
        # The registers and one token of zeros follow the patches. They take part in attention, and are dropped.
        others = jnp.pad(self.register_tokens[...].astype(wide), ((0, 0), (0, 1), (0, 0)))[:, None, :, None]
        step = dataclasses.replace(step, condition=self._rotary.tables(cells, others.shape[2]))
        with splitting_tokens():
            tokens = self.proj_in(x.reshape(batch, 1, patches, 1, -1).astype(wide))
            tokens = constrain(jnp.concatenate([tokens, others.repeat(batch, 0)], 2))
            for block in self.transformer_blocks:
                tokens = _run_block(block, tokens, step)
            y = self.proj_out(self.norm_out(tokens[:, :, :patches]))
        return constrain(y.reshape(batch, *cells, -1)), None


@jax.jit  # The blocks are alike, so one trace serves them all.
def _run_block(block: Chain, tokens: Video, step: Step) -> Video:
    return block.advance(tokens, None, step)[0]


class _RotaryTables(NamedTuple):
    """The factors for each token and channel of a head, with which `x * cos + x[partner] * sin` rotates `x`."""

    cos: np.ndarray
    sin: np.ndarray

    def apply(self, x: jax.Array) -> jax.Array:
        half = self.sin.shape[-1] // 2
        first, second, rest = jnp.split(x, [half, 2 * half], -1)
        partners = jnp.concatenate([second, first, rest], -1)
        return x * self.cos + partners * jnp.pad(self.sin, [(0, 0)] * 4 + [(0, rest.shape[-1])])


@dataclasses.dataclass(frozen=True)
class _Rotary:
    """Positions run from -1 to 1 across whatever the transformer is given. That is why tiles are part of the model."""

    head_width: int
    rotated: int
    theta: float

    def tables(self, cells: list[int], others: int) -> _RotaryTables:
        centres = np.meshgrid(*((2 * np.arange(size) + 1) / size - 1 for size in cells), indexing="ij")
        positions = np.pad(np.stack(centres, -1).reshape(-1, _AXES), ((0, others), (0, 0)))
        frequencies = self.theta ** -np.linspace(0, 1, self.rotated // (2 * _AXES), endpoint=False)
        angles = (2 * np.pi * positions[:, :, None] * frequencies).reshape(len(positions), -1)
        unrotated = np.ones((len(positions), self.head_width - self.rotated))
        cos_sin = np.hstack([np.cos(angles), np.cos(angles), unrotated]), np.hstack([-np.sin(angles), np.sin(angles)])
        return _RotaryTables(*(table.astype(np.float32)[None, None, :, None] for table in cos_sin))


class _RotaryAttention(Layer):
    def __init__(self, *projections: Conv, heads: int, epsilon: float) -> None:
        self.to_q, self.to_k, self.to_v, self.to_out = projections
        self.heads, self.epsilon = heads, epsilon

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        def rotated(y: jax.Array) -> jax.Array:
            wide = y.astype(x.dtype)
            # A rotation keeps lengths, so the norm may as well come after it.
            inverse_rms = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
            return (step.condition.apply(wide) * inverse_rms).astype(y.dtype)

        q, k, v = (to(x).reshape(*x.shape[:3], self.heads, -1) for to in (self.to_q, self.to_k, self.to_v))
        return self.to_out(token_attention(rotated(q), rotated(k), v).reshape(x.shape)), None


class _LayerScale(Layer):
    def __init__(self, width: int) -> None:
        self.gain = nnx.Param(jnp.zeros(width, jnp.float32))

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return x.astype(wide) * lax.broadcast_to_rank(self.gain[...].astype(wide), x.ndim), None
