"""Wan 2.1, Wan 2.2 and Qwen-Image: one causal network, in which the first frame bypasses the resampling of time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common.blocks import Blocks, halving_conv
from jaxvae.families.common.family import Networks, scale_from_std
from jaxvae.families.wan.statistics import WAN_21
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.options import Direction
from jaxvae.runtime.spec import Spec
from jaxvae.runtime.tiles import Tiles

_SHARED_DEFAULTS: Mapping[str, Any] = {
    "base_dim": 96,
    "z_dim": WAN_21.latent_channels,
    "dim_mult": (1, 2, 4, 4),
    "num_res_blocks": 2,
    "attn_scales": (),
    "temperal_downsample": (False, True, True),
    "dropout": 0.0,
    **WAN_21.fields,
}
WAN_DEFAULTS: Mapping[str, Any] = {
    **_SHARED_DEFAULTS,
    "decoder_base_dim": None,
    "is_residual": False,
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": None,
    "scale_factor_temporal": 4,
    "scale_factor_spatial": 8,
}
QWEN_IMAGE_DEFAULTS: Mapping[str, Any] = {**_SHARED_DEFAULTS, "input_channels": 3}


def wan(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the autoencoder of Wan 2.1 or 2.2."""
    stages = len(config.dim_mult) - 1
    # diffusers takes the encoder's entries from the list's start and the decoder's from its end.
    down, up = config.temperal_downsample[:stages], config.temperal_downsample[::-1][:stages]
    holds = len(down) == stages and sum(down) == sum(up)
    config.require("temperal_downsample", holds, f"{stages} entries, one fewer than dim_mult has")
    spec = spec_of(config, 2 ** sum(down))
    blocks = Blocks(conv=functools.partial(nn.CausalConv, rngs=rngs), norm=functools.partial(nn.RMSNorm, silu=True))
    networks = Networks(spec, _encoder(config, blocks, rngs), _decoder(config, blocks, rngs))
    return networks.with_spec(adapt_tiles=_patched_tiles)


def spec_of(config: Config, time_ratio: int) -> Spec:
    patch = config.patch_size or 1
    config.require("out_channels", config.out_channels % patch**2 == 0, "whole patches")
    decoded = config.out_channels // patch**2
    return Spec(
        space_ratio=2 ** (len(config.dim_mult) - 1) * patch,
        frames=FrameRatio(time_ratio),
        latent_channels=config.z_dim,
        pixel_channels=config.in_channels // patch**2 or decoded,
        decoded_channels=decoded,
        clamps=True,
        shift=config.latents_mean,
        scale=scale_from_std(config.latents_std),
    )


def _patched_tiles(config: Config, direction: Direction, tiles: Tiles) -> Tiles:
    """Returns tiles as diffusers cuts them, in patches: it measures in those to encode, and fades by them."""
    patch = config.get("patch_size") or 1
    if direction == "decode":
        return _PatchedTiles(tiles.size, tiles.stride, tiles.frames, tiles.frame_stride, patch)
    size, stride = (pair and tuple(patch * np.array(pair)) for pair in (tiles.size, tiles.stride))
    return dataclasses.replace(tiles, size=size, stride=stride)


@dataclasses.dataclass(frozen=True)
class _PatchedTiles(Tiles):
    patch: int = 1

    def maps(self, rows: Any, columns: Any, overlaps: tuple[int, int]) -> dict[tuple[int, int], np.ndarray]:
        maps = super().maps(np.array(rows) // self.patch, np.array(columns) // self.patch, overlaps)
        return {at: weights.repeat(self.patch, 0).repeat(self.patch, 1) for at, weights in maps.items()}


def qwen_image(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds Wan 2.1's networks for Qwen-Image. Like diffusers, it takes images as videos of one frame."""
    colours = config.input_channels
    config = Config({**WAN_DEFAULTS, **config, "in_channels": colours, "out_channels": colours})
    return wan(config, dtype, rngs).with_spec(clamps_tiles=False)  # diffusers does not clamp its tiles either.


def _encoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    stages: list[nn.Layer] = []
    for i, (in_width, width) in enumerate(itertools.pairwise(widths)):
        shrinks = i < len(config.dim_mult) - 1
        in_time = shrinks and config.temperal_downsample[i]
        resnets = blocks.residuals(in_width, width, config.num_res_blocks)
        down = _downsampler(width, in_time, rngs) if shrinks else None
        if config.is_residual:
            shortcut = _average_down(width, (1 + in_time, 1 + shrinks, 1 + shrinks))
            stages.append(nn.Residual(resnets=resnets, downsampler=down, shortcut=shortcut))
            continue
        for block in resnets:
            stages += [block, _attention(width, rngs)] if 0.5**i in config.attn_scales else [block]
        stages += [] if down is None else [down]
    return encoder_of(stages, widths, config, blocks, rngs)


def encoder_of(stages: list[nn.Layer], widths: list[int], config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    """Puts the encoder's first and last layers round its stages."""
    return nn.Chain(
        patchify=nn.Patchify(config.patch_size) if config.patch_size else None,
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=stages,
        mid_block=blocks.middle(widths[-1], _attention(widths[-1], rngs)),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], 2 * config.z_dim, 3),
        quant_conv=blocks.conv(2 * config.z_dim, 2 * config.z_dim, 1),
    )


def _decoder(config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    widths = [(config.decoder_base_dim or config.base_dim) * factor for factor in reversed(config.dim_mult)]
    stages: list[nn.Layer] = []
    in_width = widths[0]
    for width, in_time in itertools.zip_longest(widths, config.temperal_downsample[::-1][: len(widths) - 1]):
        resnets = blocks.residuals(in_width, width, config.num_res_blocks + 1)
        in_width = width if config.is_residual else width // 2
        if in_time is None:
            stages.append(nn.Chain(resnets=resnets))
            continue
        up = _upsampler(width, in_width, in_time, rngs)
        if config.is_residual:
            stages.append(nn.Residual(resnets=resnets, upsampler=up, shortcut=_repeat_up(width, (1 + in_time, 2, 2))))
        else:
            stages.append(nn.Chain(resnets=resnets, upsamplers=[up]))
    return decoder_of(stages, widths, config, blocks, rngs)


def decoder_of(stages: list[nn.Layer], widths: list[int], config: Config, blocks: Blocks, rngs: nnx.Rngs) -> nn.Chain:
    """Puts the decoder's first and last layers round its stages."""
    return nn.Chain(
        post_quant_conv=blocks.conv(config.z_dim, config.z_dim, 1),
        conv_in=blocks.conv(config.z_dim, widths[0], 3),
        mid_block=blocks.middle(widths[0], _attention(widths[0], rngs)),
        up_blocks=stages,
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
        unpatchify=nn.Patchify(config.patch_size, inverse=True) if config.patch_size else None,
    )


def _attention(width: int, rngs: nnx.Rngs) -> nn.Attention:
    return nn.Attention(width, nn.RMSNorm(width), rngs=rngs)


def _downsampler(width: int, in_time: bool, rngs: nnx.Rngs) -> nn.Chain:
    return nn.Chain(resample=halving_conv(width, rngs), time=_HalveTime(width, rngs) if in_time else None)


def _upsampler(width: int, out_features: int, in_time: bool, rngs: nnx.Rngs) -> nn.Chain:
    return nn.Chain(
        time=_DoubleTime(width, rngs) if in_time else None,
        resample=nn.Conv(width, out_features, (3, 3), upsample=True, rngs=rngs),
    )


class _HalveTime(nn.Layer):
    """Frame 0 passes; the others come from the windows (0, 1, 2), (2, 3, 4), ..."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nn.Conv(width, width, (3, 1, 1), (2, 1, 1), padding="VALID", rngs=rngs)

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        y, state = self.conv.advance(x, state, nn.Step(step.first, last=False))
        return nn.first_frame_only(x) if step.first else y, state


class _DoubleTime(nn.Layer):
    """Frame 0 passes and is left out of the history; each later frame becomes two."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nn.CausalConv(width, 2 * width, (3, 1, 1), rngs=rngs)

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        y, state = self.conv.advance(jnp.zeros_like(x) if step.first else x, state, step)
        return nn.first_frame_only(x) if step.first else nn.unfold(y, (2, 1, 1), "thwc"), state


def _average_down(width: int, factors: tuple[int, int, int]) -> nn.Chain:
    """Returns Wan 2.2's weightless shortcut around an encoder stage. Frame 0 is paired with a frame of zeros."""
    return nn.Chain(nn.Pad(((factors[0] - 1, 0), (0, 0), (0, 0))), nn.Fold(factors, "cthw"), nn.AverageChannels(width))


def _repeat_up(width: int, factors: tuple[int, int, int]) -> nn.Chain:
    """Returns Wan 2.2's weightless shortcut around a decoder stage."""
    return nn.Chain(nn.RepeatChannels(width * math.prod(factors)), nn.Unfold(factors, "cthw"))
