"""MiniMax-H3's two halves, each of which sees one tile of one clip at a time."""

import dataclasses
import functools
import itertools
import math

import numpy as np
from flax import nnx

from jaxvae.families.common.blocks import Blocks, DropLeadIns
from jaxvae.families.common.family import Networks, scale_from_std
from jaxvae.families.minimax_h3.transformer import Transformer
from jaxvae.nn import CausalConv, Chain, Conv, GroupNorm, PixelShuffle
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
    decoder = Chain(
        post_quant_conv=Conv(latents, latents, (1, 1, 1), rngs=rngs),
        transformer=Transformer(config, spec.pixel_channels * math.prod(patch), dtype, rngs),
        unfold=PixelShuffle(patch),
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


def _encoder(config: Config, rngs: nnx.Rngs) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    mode = _PADDING_MODES[config.spatial_padding_mode]
    blocks = Blocks(
        conv=functools.partial(CausalConv, padding_mode=mode, rngs=rngs),
        norm=lambda width: GroupNorm(width, config.norm_num_groups, epsilon=config.norm_eps, silu=True, per_frame=True),
    )

    def stage(i: int, width: int) -> Chain:
        resnets = blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block)
        if config.spatial_downsample_factors[i] == 1:
            return Chain(resnets=resnets)
        strides = (config.temporal_downsample_factors[i], 2, 2)
        conv = CausalConv(width, width, 3, strides, padding=((0, 1), (0, 1)), padding_mode=mode, rngs=rngs)
        return Chain(resnets=resnets, downsamplers=[Chain(conv=conv)])

    return Chain(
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
