"""Qwen-Image 2.1: Wan 2.2's network as it acts on a clip's first frame, with 2-D kernels."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common.blocks import Blocks, halving_conv, picture_conv
from jaxvae.families.common.family import Networks
from jaxvae.families.wan.network import decoder_of, encoder_of, spec_of
from jaxvae.families.wan.statistics import QWEN_IMAGE_21
from jaxvae.runtime.config import Config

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
    blocks = Blocks(conv=picture_conv(rngs), norm=lambda width: nn.RMSNorm(width, silu=True))
    return Networks(spec_of(config, 1), _encoder(config, blocks, rngs), _decoder(config, blocks, rngs))


def _encoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    stages: list[nn.Layer] = []
    for (in_width, width), in_time in itertools.zip_longest(itertools.pairwise(widths), config.temperal_downsample):
        resnets = blocks.residuals(in_width, width, config.num_res_blocks)
        if in_time is None:
            stages.append(nn.Residual(resnets=resnets, shortcut=nn.AverageChannels(width)))
            continue
        down = _Resampler(halving_conv(width, rngs), blocks.conv(width, width, 1) if in_time else None)
        shortcut = nn.Chain(
            nn.PixelUnshuffle(2), pair=_PairWithZeros() if in_time else None, mean=nn.AverageChannels(width)
        )
        stages.append(nn.Residual(resnets=resnets, downsampler=down, shortcut=shortcut))
    return encoder_of(stages, widths, config, blocks, rngs)


def _decoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    factors = (config.dim_mult[-1], *reversed(config.dim_mult))
    widths = [(config.decoder_base_dim or config.base_dim) * factor for factor in factors]
    stages: list[nn.Layer] = []
    for (in_width, width), in_time in itertools.zip_longest(
        itertools.pairwise(widths), config.temperal_downsample[::-1]
    ):
        resnets = blocks.residuals(in_width, width, config.num_res_blocks + 1)
        if in_time is None:
            stages.append(nn.Chain(resnets=resnets))
            continue
        conv = nn.Conv(width, width, (3, 3), upsample=True, rngs=rngs)
        up = _Resampler(conv, blocks.conv(width, 2 * width, 1) if in_time else None)
        repeat = nn.RepeatChannels(width * (1 + in_time) * _CELL)
        shortcut = nn.Chain(repeat, later=_LaterOfPair() if in_time else None, spread=nn.PixelShuffle(2))
        stages.append(nn.Residual(resnets=resnets, upsampler=up, shortcut=shortcut))
    return decoder_of(stages, widths, config, blocks, rngs)


class _Resampler(nn.Chain):
    """A first frame bypasses `time_conv`, which is kept only so that a saved model is whole."""

    def __init__(self, resample: nn.Conv, time_conv: nn.Layer | None) -> None:
        super().__init__(resample=resample)
        self.time_conv = time_conv


# Where Wan 2.2 halves or doubles time, a shortcut's channels are ordered (channel, frame of a pair, row, column).


class _PairWithZeros(nn.Layer):
    """Makes the picture the later frame of a pair."""

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        cells = x.reshape(*x.shape[:4], -1, _CELL)
        return jnp.concatenate([jnp.zeros_like(cells), cells], -1).reshape(*x.shape[:4], -1), None


class _LaterOfPair(nn.Layer):
    """Keeps the later frame of a pair."""

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        return x.reshape(*x.shape[:4], -1, 2, _CELL)[..., 1, :].reshape(*x.shape[:4], -1), None
