"""Qwen-Image 2.1: Wan 2.2's network as it acts on a clip's first frame, with 2-D kernels."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.families.common.blocks import Blocks
from jaxvae.families.common.networks import Networks, scale_from_std
from jaxvae.families.wan._statistics import QWEN_IMAGE_21
from jaxvae.nn import (
    Attention,
    AverageChannels,
    Chain,
    Conv,
    Layer,
    PixelShuffle,
    PixelUnshuffle,
    RepeatChannels,
    Residual,
    RMSNorm,
    State,
    Step,
)
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Spec

DEFAULTS: Mapping[str, Any] = {
    "base_dim": 96,
    "decoder_base_dim": 144,
    "z_dim": QWEN_IMAGE_21.latent_channels,
    "dim_mult": (1, 2, 4, 8, 8),
    "num_res_blocks": 2,
    "temperal_downsample": (False, True, True, True),
    "in_channels": 4,
    "out_channels": 4,
    **QWEN_IMAGE_21.fields,
    # These play no part in diffusers' untiled model.
    "attn_scales": (),
    "dropout": 0.0,
    "scale_factor_temporal": 8,
    "scale_factor_spatial": 16,
}
_CELL = 4
"""The positions that halving height and width joins."""


def qwen_image_21(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds Qwen-Image 2.1's autoencoder. It takes images as videos, whose further frames are further images."""
    stages = len(config.dim_mult) - 1
    holds = len(config.temperal_downsample) == stages
    config.require("temperal_downsample", holds, f"{stages} entries, one fewer than dim_mult has")
    blocks = Blocks(
        conv=lambda before, width, size: Conv(before, width, (size, size), rngs=rngs),
        norm=lambda width: RMSNorm(width, silu=True),
    )
    spec = Spec(
        space_ratio=2**stages,
        frames=FrameRatio(1),
        latent_channels=config.z_dim,
        pixel_channels=config.in_channels,
        decoded_channels=config.out_channels,
        clamps=True,
        shift=config.latents_mean,
        scale=scale_from_std(config.latents_std),
    )
    return Networks(spec, _encoder(config, blocks, rngs), _decoder(config, blocks, rngs))


def _encoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> Chain:
    widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    stages = []
    for (before, width), in_time in itertools.zip_longest(itertools.pairwise(widths), config.temperal_downsample):
        resnets = blocks.residuals(before, width, config.num_res_blocks)
        if in_time is None:
            stages.append(Residual(resnets=resnets, shortcut=AverageChannels(width)))
            continue
        conv = Conv(width, width, (3, 3), 2, padding=((0, 1), (0, 1)), rngs=rngs)
        down = _Resampler(conv, blocks.conv(width, width, 1) if in_time else None)
        shortcut = Chain(PixelUnshuffle(2), pair=_PairWithZeros() if in_time else None, mean=AverageChannels(width))
        stages.append(Residual(resnets=resnets, downsampler=down, shortcut=shortcut))
    return Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=stages,
        mid_block=_middle(widths[-1], blocks, rngs),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], 2 * config.z_dim, 3),
        quant_conv=blocks.conv(2 * config.z_dim, 2 * config.z_dim, 1),
    )


def _decoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> Chain:
    factors = (config.dim_mult[-1], *reversed(config.dim_mult))
    widths = [(config.decoder_base_dim or config.base_dim) * factor for factor in factors]
    stages = []
    for (before, width), in_time in itertools.zip_longest(itertools.pairwise(widths), config.temperal_downsample[::-1]):
        resnets = blocks.residuals(before, width, config.num_res_blocks + 1)
        if in_time is None:
            stages.append(Chain(resnets=resnets))
            continue
        conv = Conv(width, width, (3, 3), upsample=True, rngs=rngs)
        up = _Resampler(conv, blocks.conv(width, 2 * width, 1) if in_time else None)
        repeat = RepeatChannels(width * (1 + in_time) * _CELL)
        shortcut = Chain(repeat, later=_LaterOfPair() if in_time else None, spread=PixelShuffle(2))
        stages.append(Residual(resnets=resnets, upsampler=up, shortcut=shortcut))
    return Chain(
        post_quant_conv=blocks.conv(config.z_dim, config.z_dim, 1),
        conv_in=blocks.conv(config.z_dim, widths[0], 3),
        mid_block=_middle(widths[0], blocks, rngs),
        up_blocks=stages,
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )


def _middle(width: int, blocks: Blocks, rngs: nnx.Rngs) -> Chain:
    return blocks.middle(width, Attention(width, RMSNorm(width), rngs=rngs))


class _Resampler(Chain):
    """A first frame bypasses `time_conv`, which is kept only so that a saved model is whole."""

    def __init__(self, resample: Conv, time_conv: Layer | None) -> None:
        super().__init__(resample=resample)
        self.time_conv = time_conv


# Where Wan 2.2 halves or doubles time, a shortcut's channels are ordered (channel, frame of a pair, row, column).


class _PairWithZeros(Layer):
    """Makes the picture the later frame of a pair."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        cells = x.reshape(*x.shape[:4], -1, _CELL)
        return jnp.concatenate([jnp.zeros_like(cells), cells], -1).reshape(*x.shape[:4], -1), None


class _LaterOfPair(Layer):
    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return x.reshape(*x.shape[:4], -1, 2, _CELL)[..., 1, :].reshape(*x.shape[:4], -1), None
