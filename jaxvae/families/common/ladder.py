"""Stable Diffusion's network, which AutoencoderKL, HunyuanVideo and CogVideoX fill with their own layers."""

from collections.abc import Callable

from jaxvae.families.common.blocks import Blocks
from jaxvae.models.config import Config
from jaxvae.nn import Chain, Layer

Resampler = Callable[[int, int], Layer]
"""Makes the layer that ends a stage from the stage's number and width."""


def check(config: Config, down_block: str, up_block: str, *, fewest_stages: int = 1) -> None:
    stages = len(config.block_out_channels)
    config.require("block_out_channels", stages >= fewest_stages, f"at least {fewest_stages} stages")
    for name, block in (("down_block_types", down_block), ("up_block_types", up_block)):
        config.require(name, config[name] == (block,) * stages, f"one {block} for each of block_out_channels")
    config.require("out_channels", config.out_channels == config.in_channels, "as many as in_channels")


def encoder(config: Config, blocks: Blocks, downsampler: Resampler, attention: Layer | None, *, quant: bool) -> Chain:
    widths, moments = config.block_out_channels, 2 * config.latent_channels
    return Chain(
        conv_in=blocks.conv(config.in_channels, widths[0], 3),
        down_blocks=[
            Chain(
                resnets=blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block),
                downsamplers=[downsampler(i, width)] if i < len(widths) - 1 else None,
            )
            for i, width in enumerate(widths)
        ],
        mid_block=blocks.middle(widths[-1], attention),
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], moments, 3),
        quant_conv=blocks.conv(moments, moments, 1) if quant else None,
    )


def decoder(config: Config, blocks: Blocks, upsampler: Resampler, attention: Layer | None, *, quant: bool) -> Chain:
    widths, latents = config.block_out_channels[::-1], config.latent_channels
    return Chain(
        post_quant_conv=blocks.conv(latents, latents, 1) if quant else None,
        conv_in=blocks.conv(latents, widths[0], 3),
        mid_block=blocks.middle(widths[0], attention),
        up_blocks=[
            Chain(
                resnets=blocks.residuals(widths[max(i - 1, 0)], width, config.layers_per_block + 1),
                upsamplers=[upsampler(i, width)] if i < len(widths) - 1 else None,
            )
            for i, width in enumerate(widths)
        ],
        norm_out=blocks.norm(widths[-1]),
        conv_out=blocks.conv(widths[-1], config.out_channels, 3),
    )
