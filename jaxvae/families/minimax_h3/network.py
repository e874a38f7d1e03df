"""MiniMax-H3's two halves, each of which sees one tile of one clip at a time."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
from flax import nnx
from jax import lax

from jaxvae.families.common.base import ConfiguredVAE, check_statistics
from jaxvae.families.common.blocks import Blocks
from jaxvae.families.minimax_h3._transformer import Transformer
from jaxvae.models import Tiles
from jaxvae.models.clips import Clips
from jaxvae.models.config import Config
from jaxvae.models.pixels import PixelScale
from jaxvae.models.schedule import Pace
from jaxvae.nn import CausalConv, Chain, Conv, GroupNorm, Layer, PixelShuffle, Step
from jaxvae.nn.layer import NewVideo, State, Video
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import take

IMAGENET = PixelScale(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

_PADDING_MODES = {"reflect": "reflect", "replicate": "replicate", "circular": "circular", "constant": "zeros"}
_DECODED_AT_ONCE = 4
"""One tile's 1,797 tokens are too few rows for a large GPU's matrix units."""


class MiniMaxH3(ConfiguredVAE):
    _always_tiled = True
    _clips: Clips

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        for name in ("spatial_downsample_factors", "temporal_downsample_factors"):
            holds = len(config[name]) == len(config.block_out_channels) and set(config[name]) <= {1, 2}
            config.require(name, holds, "a 1 or a 2 for each of block_out_channels")
        factors = zip(config.temporal_downsample_factors, config.spatial_downsample_factors, strict=True)
        config.require("temporal_downsample_factors", (2, 1) not in factors, "halving time where space is halved too")
        config.require("spatial_padding_mode", config.spatial_padding_mode in _PADDING_MODES, f"{list(_PADDING_MODES)}")
        self.time_ratio = math.prod(config.temporal_downsample_factors)
        self.space_ratio = math.prod(config.spatial_downsample_factors)
        self.latent_channels, self._clips = config.latent_channels, _clips(config, self.time_ratio)

        patch = (self.time_ratio, self.space_ratio, self.space_ratio)
        self.encoder = _encoder(config, rngs)
        self.decoder = Chain(
            post_quant_conv=Conv(self.latent_channels, self.latent_channels, (1, 1, 1), rngs=rngs),
            transformer=Transformer(config, self.pixel_channels * math.prod(patch), self.dtype, rngs),
            unfold=PixelShuffle(patch),
            real_frames=_RealFrames(self._clips.latents * self.time_ratio, self.time_ratio - 1),
            pixels=IMAGENET.undo,
            rounding=functools.partial(lax.convert_element_type, new_dtype=self.dtype),
        )

    def _statistics(self) -> tuple[Any, Any]:
        mean, std = self.config.latents_mean, self.config.latents_std
        check_statistics(self.config, self.latent_channels)
        return mean, None if std is None else 1 / np.asarray(std)

    def _pace(self, direction: str) -> Pace:
        return Pace.in_clips(self._clips, direction, _DECODED_AT_ONCE if direction == "decode" else 1)

    def _tiles_for(self, direction: str, tiles: Tiles) -> Tiles:
        return _SpreadTiles(tiles.size, tiles.stride)


def _clips(config: Config, ratio: int) -> Clips:
    """The last `token_drop` latents of a video are not kept, and the frames that only they would need are not taken."""
    config.require("clip_length", (config.clip_length - 1) % ratio == 0, f"{ratio}k+1 frames")
    latents = math.ceil(config.clip_length / ratio)
    config.require("token_drop", 0 < config.token_drop < latents, f"at least 1, and under a clip's {latents} latents")
    return Clips(ratio, latents, overlap=latents - config.token_drop)


def _encoder(config: Config, rngs: nnx.Rngs) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    mode = _PADDING_MODES[config.spatial_padding_mode]
    blocks = Blocks(
        conv=lambda before, width, size: CausalConv(before, width, size, padding_mode=mode, rngs=rngs),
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


class _RealFrames(Layer):
    """Every latent becomes as many frames, but a clip's first stands for one: the `spare` before it are dropped."""

    def __init__(self, period: int, spare: int) -> None:
        self.period, self.spare = period, spare

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return take(x, TIME, [frame for frame in range(x.shape[TIME]) if frame % self.period >= self.spare]), None


@dataclasses.dataclass(frozen=True)
class _SpreadTiles(Tiles):
    """The fewest whole tiles that cover the picture at no more than `stride` apart. The first ones lie closest."""

    _blends_blended = False

    def _spans(self, length: int, size: int, stride: int) -> list[tuple[int, int]]:
        if length <= size:
            return [(0, length)]
        gaps = math.ceil((length - size) / stride)
        steps = [(length - size + i) // gaps for i in range(gaps)]
        return [(start, start + size) for start in itertools.accumulate(steps, initial=0)]
