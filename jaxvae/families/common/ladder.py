"""Stable Diffusion's network, which AutoencoderKL, HunyuanVideo and CogVideoX fill with their own layers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxvae.families.common.blocks import ACTIVATIONS, Blocks
from jaxvae.nn import Chain, GroupNorm, Layer
from jaxvae.runtime.config import Config

Resampler = Callable[[int, int], Layer | None]
"""Makes the layer that ends a stage from the stage's number and width."""

StageAttention = Callable[[int, int], Layer | None]
"""Makes the layer that follows each of a stage's residual blocks, likewise."""


def check(config: Config, down_block: str, up_block: str, *, fewest_stages: int = 1, attention: bool = False) -> None:
    """With `attention`, a stage may also be of the kind that diffusers names with "Attn" in front."""
    stages = len(config.block_out_channels)
    config.require("block_out_channels", stages >= fewest_stages, f"at least {fewest_stages} stages")
    for name, block in (("down_block_types", down_block), ("up_block_types", up_block)):
        kinds = (block, f"Attn{block}") if attention else (block,)
        holds = len(config[name]) == stages and set(config[name]) <= set(kinds)
        config.require(name, holds, f"one {' or '.join(kinds)} for each of block_out_channels")


def group_normed(config: Config, conv: Callable[[int, int, int], Layer], epsilon: float = 1e-6) -> Blocks:
    """`act_fn` and `epsilon` hold inside the residual blocks only."""
    config.require("act_fn", config.act_fn in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    groups, activation = config.norm_num_groups, ACTIVATIONS[config.act_fn]
    ends_norm = activation is jax.nn.silu  # It then needs no layer.
    return Blocks(
        conv,
        norm=lambda width: GroupNorm(width, groups, silu=True),
        inner_norm=lambda width: GroupNorm(width, groups, epsilon=epsilon, silu=ends_norm),
        activation=None if ends_norm else activation,
    )


def encoder(
    config: Config,
    blocks: Blocks,
    downsampler: Resampler,
    attention: Layer | None,
    *,
    quant: bool,
    stage_attention: StageAttention = lambda stage, width: None,
    last_resamples: bool = False,
) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels

    def stage(i: int, width: int) -> Chain:
        resnets = blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block)
        layers = _stage(resnets, i, width, stage_attention)
        down = downsampler(i, width) if last_resamples or i < len(widths) - 1 else None
        return Chain(**layers, downsamplers=None if down is None else [down])

    return Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=[stage(i, width) for i, width in enumerate(widths)],
        mid_block=blocks.middle(widths[-1], attention),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], moments, 3),
        quant_conv=blocks.conv(moments, moments, 1) if quant else None,
    )


def decoder(
    config: Config,
    blocks: Blocks,
    upsampler: Resampler,
    attention: Layer | None,
    *,
    quant: bool,
    stage_attention: StageAttention = lambda stage, width: None,
    last_resamples: bool = False,
) -> Chain:
    widths, latents = config.block_out_channels[::-1], config.latent_channels

    def stage(i: int, width: int) -> Chain:
        resnets = blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block + 1)
        layers = _stage(resnets, i, width, stage_attention)
        up = upsampler(i, width) if last_resamples or i < len(widths) - 1 else None
        return Chain(**layers, upsamplers=None if up is None else [up])

    return Chain(
        post_quant_conv=blocks.conv(latents, latents, 1) if quant else None,
        conv_in=blocks.conv(latents, widths[0], 3),
        mid_block=blocks.middle(widths[0], attention),
        up_blocks=[stage(i, width) for i, width in enumerate(widths)],
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )


def _stage(resnets: Sequence[Layer], stage: int, width: int, attention: StageAttention) -> dict[str, Any]:
    attentions = [attention(stage, width) for _ in resnets]
    if None in attentions:
        return {"resnets": resnets}
    pairs = enumerate(zip(resnets, attentions, strict=True))
    return {
        f"{kind}_{i}": layer for i, pair in pairs for kind, layer in zip(("resnets", "attentions"), pair, strict=True)
    }
