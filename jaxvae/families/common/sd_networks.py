"""Builds Stable Diffusion's encoder and decoder, which AutoencoderKL, HunyuanVideo and CogVideoX fill with layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxvae.families.common.blocks import ACTIVATIONS, Blocks
from jaxvae.nn import Chain, GroupNorm, Layer
from jaxvae.runtime.config import Config


class Stages(NamedTuple):
    """Says what each stage has beside its residual blocks. The functions take the stage's number and its width."""

    resampler: Callable[[int, int], Layer | None]
    """Makes the layer that ends a stage."""
    attention: Callable[[int, int], Layer | None] = lambda stage, width: None
    """Makes the layer that follows each of a stage's residual blocks."""
    last_resamples: bool = False

    def build(self, blocks: Blocks, widths: Sequence[int], depth: int, resamplers_name: str) -> Iterator[Chain]:
        for i, width in enumerate(widths):
            resnets = blocks.residuals(widths[max(i - 1, 0)], width, depth)
            attentions = [self.attention(i, width) for _ in resnets]
            layers: dict[str, Any] = {"resnets": resnets} if None in attentions else {}
            for j in () if layers else range(depth):
                layers |= {f"resnets_{j}": resnets[j], f"attentions_{j}": attentions[j]}
            resampler = self.resampler(i, width) if self.last_resamples or i < len(widths) - 1 else None
            yield Chain(**layers, **{resamplers_name: None if resampler is None else [resampler]})


def check(config: Config, down_block: str, up_block: str, *, fewest_stages: int = 1, attention: bool = False) -> None:
    """Refuses stages of other kinds. With `attention`, it allows those that diffusers names with "Attn" in front."""
    stages = len(config.block_out_channels)
    config.require("block_out_channels", stages >= fewest_stages, f"at least {fewest_stages} stages")
    for name, block in (("down_block_types", down_block), ("up_block_types", up_block)):
        kinds = (block, f"Attn{block}") if attention else (block,)
        holds = len(config[name]) == stages and set(config[name]) <= set(kinds)
        config.require(name, holds, f"one {' or '.join(kinds)} for each of block_out_channels")


def group_normed(config: Config, conv: Callable[[int, int, int], Layer], epsilon: float = 1e-6) -> Blocks:
    """Returns blocks with group norms. `act_fn` and `epsilon` hold inside the residual blocks only."""
    config.require("act_fn", config.act_fn in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    groups, activation = config.norm_num_groups, ACTIVATIONS[config.act_fn]
    ends_norm = activation is jax.nn.silu  # It then needs no layer.
    return Blocks(
        conv,
        norm=lambda width: GroupNorm(width, groups, silu=True),
        inner_norm=lambda width: GroupNorm(width, groups, epsilon=epsilon, silu=ends_norm),
        activation=None if ends_norm else activation,
    )


def encoder(config: Config, blocks: Blocks, stages: Stages, attention: Layer | None, *, quant: bool) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    return Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=list(stages.build(blocks, widths, config.layers_per_block, "downsamplers")),
        mid_block=blocks.middle(widths[-1], attention),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], moments, 3),
        quant_conv=blocks.conv(moments, moments, 1) if quant else None,
    )


def decoder(config: Config, blocks: Blocks, stages: Stages, attention: Layer | None, *, quant: bool) -> Chain:
    widths, latents = config.block_out_channels[::-1], config.latent_channels
    return Chain(
        post_quant_conv=blocks.conv(latents, latents, 1) if quant else None,
        conv_in=blocks.conv(latents, widths[0], 3),
        mid_block=blocks.middle(widths[0], attention),
        up_blocks=list(stages.build(blocks, widths, config.layers_per_block + 1, "upsamplers")),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )
