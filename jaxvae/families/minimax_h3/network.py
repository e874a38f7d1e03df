"""MiniMax-H3's encoder and decoder, each of which sees one tile of one clip at a time.

The decoder is a transformer in which each latent is a token, and becomes a patch of pixels.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxvae import nn
from jaxvae.families.common.blocks import Blocks, DropLeadIns
from jaxvae.families.common.family import Networks, scale_from_std
from jaxvae.kernels.transformer.rotary import Rotary
from jaxvae.parallel.collectives import splitting_tokens, token_attention
from jaxvae.parallel.mesh import constrain
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FixedClips
from jaxvae.runtime.options import Direction
from jaxvae.runtime.pixels import PixelScale
from jaxvae.runtime.spec import Spec, Streaming
from jaxvae.runtime.tiles import Tiles

IMAGENET = PixelScale(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

_PADDING_MODES = {"reflect": "reflect", "replicate": "replicate", "circular": "circular", "constant": "zeros"}
_DECODED_AT_ONCE = 4
"""One tile's 1,797 tokens are too few rows for a large GPU's matrix units."""


def minimax_h3(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds MiniMax-H3's autoencoder: a convolutional encoder, and a transformer that decodes tiles."""
    for name in ("spatial_downsample_factors", "temporal_downsample_factors"):
        holds = len(config[name]) == len(config.block_out_channels) and set(config[name]) <= {1, 2}
        config.require(name, holds, "a 1 or a 2 for each of block_out_channels")
    factors = zip(config.temporal_downsample_factors, config.spatial_downsample_factors, strict=True)
    config.require("temporal_downsample_factors", (2, 1) not in factors, "halving time where space is halved too")
    config.require("spatial_padding_mode", config.spatial_padding_mode in _PADDING_MODES, f"{list(_PADDING_MODES)}")
    time, space = math.prod(config.temporal_downsample_factors), math.prod(config.spatial_downsample_factors)
    clips, patch, latents = _clips(config, time), (time, space, space), config.latent_channels
    spec = Spec(
        space_ratio=space,
        frames=clips,
        latent_channels=latents,
        decoding=Streaming(chunk=_DECODED_AT_ONCE),
        always_tiled=True,
        adapt_tiles=_spread_tiles,
        shift=config.latents_mean,
        scale=scale_from_std(config.latents_std),
    )
    encoder = _encoder(config, rngs)
    decoder = nn.Chain(
        post_quant_conv=nn.Conv(latents, latents, (1, 1, 1), rngs=rngs),
        transformer=_Transformer(config, spec.pixel_channels * math.prod(patch), dtype, rngs),
        unfold=nn.PixelShuffle(patch),
        real_frames=DropLeadIns(clips),
        pixels=IMAGENET.undo,
    )
    return Networks(spec, encoder, decoder)


def _spread_tiles(config: Config, direction: Direction, tiles: Tiles) -> Tiles:
    return _SpreadTiles(tiles.size, tiles.stride)


def _clips(config: Config, ratio: int) -> FixedClips:
    """Returns the clips. A video's last `token_drop` latents are dropped, with the frames that only they need."""
    config.require("clip_length", (config.clip_length - 1) % ratio == 0, f"{ratio}k+1 frames")
    latents = math.ceil(config.clip_length / ratio)
    config.require("token_drop", 0 < config.token_drop < latents, f"at least 1, and under a clip's {latents} latents")
    return FixedClips(ratio, latents, overlap=latents - config.token_drop)


def _encoder(config: Config, rngs: nnx.Rngs) -> nn.Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    mode = _PADDING_MODES[config.spatial_padding_mode]
    blocks = Blocks(
        conv=functools.partial(nn.CausalConv, padding_mode=mode, rngs=rngs),
        norm=lambda width: nn.GroupNorm(
            width, config.norm_num_groups, epsilon=config.norm_eps, silu=True, per_frame=True
        ),
    )

    def stage(i: int, width: int) -> nn.Chain:
        resnets = blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block)
        if config.spatial_downsample_factors[i] == 1:
            return nn.Chain(resnets=resnets)
        strides = (config.temporal_downsample_factors[i], 2, 2)
        conv = nn.CausalConv(width, width, 3, strides, padding=((0, 1), (0, 1)), padding_mode=mode, rngs=rngs)
        return nn.Chain(resnets=resnets, downsamplers=[nn.Chain(conv=conv)])

    return nn.Chain(
        pixels=IMAGENET.apply,
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=[stage(i, width) for i, width in enumerate(widths)],
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], moments, 3),
        quant_conv=blocks.conv(moments, moments, 1),
    )


@dataclasses.dataclass(frozen=True)
class _SpreadTiles(Tiles):
    """The fewest whole tiles that cover the picture at no more than `stride` apart. The first ones lie closest."""

    blends_blended = False

    def spans(self, length: int, size: int, stride: int) -> list[tuple[int, int]]:
        if length <= size:
            return [(0, length)]
        gaps = math.ceil((length - size) / stride)
        steps = [(length - size + i) // gaps for i in range(gaps)]
        return [(start, start + size) for start in itertools.accumulate(steps, initial=0)]


_AXES = 3
_ROW_MULTIPLE = 8
"""On a GPU, XLA pads a product's rows to a multiple of this, which would copy the tokens around every product."""


class _Transformer(nn.Layer):
    """Turns latents into their patches' channels. Blocks work in `dtype`, their sum and both ends in float32."""

    def __init__(self, config: Config, patch_channels: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        heads, head_width = config.decoder_num_attention_heads, config.decoder_attention_head_dim
        width, epsilon = heads * head_width, config.decoder_norm_eps
        hidden, rotated = int(config.decoder_ffn_mult * width), int(head_width * config.decoder_rope_dim_ratio)
        holds = 0 < rotated <= head_width and rotated % (2 * _AXES) == 0
        config.require("decoder_rope_dim_ratio", holds, "one that rotates a multiple of 6 of a head's channels")
        self._rotary = _Rotary(rotated, config.decoder_rope_theta)

        def linear(in_width: int, after: int) -> nn.Conv:
            return nn.Conv(in_width, after, (1, 1), dtype=dtype, rngs=rngs)

        def block() -> nn.Chain:
            return nn.Chain(
                first=nn.Residual(
                    norm1=nn.RMSNorm(width, epsilon=epsilon),
                    attn=_RotaryAttention(*(linear(width, width) for _ in range(4)), heads=heads, epsilon=epsilon),
                    scale1=_LayerScale(width),
                ),
                second=nn.Residual(
                    norm2=nn.RMSNorm(width, epsilon=epsilon),
                    ff=nn.SwiGLU(width, hidden, dtype=dtype, rngs=rngs),
                    scale2=_LayerScale(width),
                ),
            )

        self.proj_in = nn.Conv(config.latent_channels, width, (1, 1), rngs=rngs)
        self.register_tokens = nnx.Param(jnp.zeros((1, config.decoder_num_register_tokens, width), jnp.float32))
        self.transformer_blocks = nnx.List(block() for _ in range(config.decoder_num_layers))
        self.norm_out = nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
        self.proj_out = nn.Conv(width, patch_channels, (1, 1), rngs=rngs)

    def advance(self, x: nn.Video, state: nn.State, step: nn.Step) -> tuple[nn.NewVideo, nn.State]:
        batch, *cells, _ = x.shape
        patches, wide = math.prod(cells), jnp.promote_types(x.dtype, jnp.float32)
        # The registers and one token of zeros follow the patches and are attended to. The padding after them is not.
        length = patches + self.register_tokens.shape[1] + 1
        padding = -length % _ROW_MULTIPLE
        others = jnp.pad(self.register_tokens[...].astype(wide), ((0, 0), (0, 1 + padding), (0, 0)))[:, None, :, None]
        positions = _Positions(self._rotary.tables(cells, others.shape[2]), length)
        step = dataclasses.replace(step, condition=positions)
        with splitting_tokens():
            tokens = self.proj_in(x.reshape(batch, 1, patches, 1, -1).astype(wide))
            tokens = constrain(jnp.concatenate([tokens, others.repeat(batch, 0)], 2))
            for block in self.transformer_blocks:
                tokens = _run_block(block, tokens, step)
            y = self.proj_out(self.norm_out(tokens[:, :, :patches]))
        return constrain(y.reshape(batch, *cells, -1)), None


@jax.jit  # The blocks are alike, so one trace serves them all.
def _run_block(block: nn.Chain, tokens: nn.Video, step: nn.Step) -> nn.Video:
    return block.advance(tokens, None, step)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Positions:
    """The tokens' rotations, and the number of tokens before the padding."""

    rotary: Rotary
    length: int = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Rotary:
    """Positions run from -1 to 1 across whatever the transformer is given. That is why tiles are part of the model."""

    rotated: int
    theta: float

    def tables(self, cells: list[int], others: int) -> Rotary:
        centres = np.meshgrid(*((2 * np.arange(size) + 1) / size - 1 for size in cells), indexing="ij")
        positions = np.pad(np.stack(centres, -1).reshape(-1, _AXES), ((0, others), (0, 0)))
        frequencies = self.theta ** -np.linspace(0, 1, self.rotated // (2 * _AXES), endpoint=False)
        angles = (2 * np.pi * positions[:, :, None] * frequencies).reshape(len(positions), -1)
        return Rotary(np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32))


class _RotaryAttention(nn.Layer):
    def __init__(self, *projections: nn.Conv, heads: int, epsilon: float) -> None:
        self.to_q, self.to_k, self.to_v, self.to_out = projections
        self.heads, self.epsilon, self.dtype = heads, epsilon, self.to_q.dtype

    def advance(self, x: nn.Video, state: nn.State, step: nn.Step) -> tuple[nn.Video, nn.State]:
        projections = self.to_q, self.to_k, self.to_v
        # If it saw one input, XLA would join the weights, and then copy the parts of the product out again.
        inputs = lax.optimization_barrier([x.astype(self.dtype) for _ in projections])
        q, k, v = (to(y).reshape(*x.shape[:3], self.heads, -1) for to, y in zip(projections, inputs, strict=True))
        y = token_attention(q, k, v, step.condition.rotary, step.condition.length, self.epsilon)
        return self.to_out(y.reshape(x.shape)), None


class _LayerScale(nn.Layer):
    def __init__(self, width: int) -> None:
        self.gain = nnx.Param(jnp.zeros(width, jnp.float32))

    def advance(self, x: nn.Video, state: nn.State, step: nn.Step) -> tuple[nn.Video, nn.State]:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return x.astype(wide) * lax.broadcast_to_rank(self.gain[...].astype(wide), x.ndim), None
