"""DC-AE's network. Each change of size or width has a weightless shortcut, and learns only a correction to it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxvae.families.common.blocks import ACTIVATIONS, swiglu
from jaxvae.families.common.networks import Networks, usual_spec
from jaxvae.families.dc_ae._layers import FrozenBatchNorm, LinearAttention, ShiftedRMSNorm
from jaxvae.nn import AverageChannels, Chain, Conv, Layer, PixelShuffle, PixelUnshuffle, RepeatChannels, Residual
from jaxvae.runtime.config import Config

CONVOLUTIONAL, ATTENTIVE = "ResBlock", "EfficientViTBlock"
_EXPANSION = 4


def dc_ae(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the deep compression autoencoder."""
    down, up = _stages(config, "encoder"), _stages(config, "decoder")
    config.require("decoder_block_out_channels", len(up) == len(down), "as many stages as the encoder has")
    config.require("decoder_conv_act_fn", config.decoder_conv_act_fn in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    return Networks(
        usual_spec(config, 2 ** (len(down) - 1), None), _encoder(config, down, rngs), _decoder(config, up, rngs)
    )


class _Stage(NamedTuple):
    """The blocks at one size. Only the stage of the pixels' own size may have none."""

    width: int
    depth: int
    kind: str
    scales: tuple[int, ...]
    norm: str
    activation: str


def _encoder(config: Config, stages: list[_Stage], rngs: nnx.Rngs) -> Chain:
    def halving(before: int, width: int) -> dict[str, Layer]:
        if config.downsample_block_type == "pixel_unshuffle":
            return {"conv": Conv(before, width // 4, (3, 3), rngs=rngs), "fold": PixelUnshuffle(2)}
        return {"conv": Conv(before, width, (3, 3), 2, padding=1, rngs=rngs)}

    def stage(this: _Stage, following: _Stage | None) -> Chain:
        blocks = _blocks(config, this, rngs)
        if blocks and following:
            shortcut = Chain(PixelUnshuffle(2), AverageChannels(following.width))
            blocks.append(Residual(**halving(this.width, following.width), shortcut=shortcut))
        return Chain(*blocks)

    colours, latents = config.in_channels, config.latent_channels
    if stages[0].depth:
        conv_in: Layer = Conv(colours, stages[0].width, (3, 3), rngs=rngs)
    else:
        conv_in = Chain(**halving(colours, stages[1].width))
    conv_out = Conv(stages[-1].width, latents, (3, 3), rngs=rngs)
    return Chain(
        conv_in=conv_in,
        down_blocks=[stage(*pair) for pair in zip(stages, [*stages[1:], None], strict=True)],
        conv_out=Residual(conv_out, shortcut=AverageChannels(latents)) if config.encoder_out_shortcut else conv_out,
    )


def _decoder(config: Config, stages: list[_Stage], rngs: nnx.Rngs) -> Chain:
    def doubling(before: int, width: int) -> dict[str, Layer]:
        if config.upsample_block_type == "interpolate":
            return {"conv": Conv(before, width, (3, 3), upsample=True, rngs=rngs)}
        return {"conv": Conv(before, 4 * width, (3, 3), rngs=rngs), "unfold": PixelShuffle(2)}

    def stage(i: int) -> Chain:
        this, blocks = stages[i], _blocks(config, stages[i], rngs)
        if blocks and i + 1 < len(stages):
            shortcut = Chain(RepeatChannels(4 * this.width), PixelShuffle(2))
            blocks.insert(0, Residual(**doubling(stages[i + 1].width, this.width), shortcut=shortcut))
        return Chain(*blocks)

    colours, deepest, last = config.in_channels, stages[-1].width, stages[0 if stages[0].depth else 1].width
    conv_in = Conv(config.latent_channels, deepest, (3, 3), rngs=rngs)
    return Chain(
        conv_in=Residual(conv_in, shortcut=RepeatChannels(deepest)) if config.decoder_in_shortcut else conv_in,
        **{f"up_blocks_{i}": stage(i) for i in reversed(range(len(stages)))},
        norm_out=ShiftedRMSNorm(last),
        activation=ACTIVATIONS[config.decoder_conv_act_fn],
        conv_out=Conv(last, colours, (3, 3), rngs=rngs) if stages[0].depth else Chain(**doubling(last, colours)),
    )


def _blocks(config: Config, stage: _Stage, rngs: nnx.Rngs) -> list[Layer]:
    width, hidden = stage.width, 2 * _EXPANSION * stage.width

    def norm() -> ShiftedRMSNorm | FrozenBatchNorm:
        return ShiftedRMSNorm(width) if stage.norm == "rms_norm" else FrozenBatchNorm(width, rngs)

    def convolutional() -> Layer:
        return Residual(
            conv1=Conv(width, width, (3, 3), rngs=rngs),
            activation=ACTIVATIONS[stage.activation],
            conv2=Conv(width, width, (3, 3), use_bias=False, rngs=rngs),
            norm=norm(),
        )

    def attentive() -> Layer:
        heads = LinearAttention(width, config.attention_head_dim, stage.scales, rngs)
        to_out = Conv(heads.out_features, width, (1, 1), use_bias=False, rngs=rngs)
        return Chain(
            attn=Residual(heads=heads, to_out=to_out, norm_out=norm()),
            conv_out=Residual(
                conv_inverted=Conv(width, hidden, (1, 1), rngs=rngs),
                activation=jax.nn.silu,
                conv_depth=Conv(hidden, hidden, (3, 3), feature_group_count=hidden, rngs=rngs),
                gate=swiglu,
                conv_point=Conv(hidden // 2, width, (1, 1), use_bias=False, rngs=rngs),
                norm=ShiftedRMSNorm(width),
            ),
        )

    return [convolutional() if stage.kind == CONVOLUTIONAL else attentive() for _ in range(stage.depth)]


def _stages(config: Config, half: str) -> list[_Stage]:
    widths = config[f"{half}_block_out_channels"]

    def each(field: str, choices: tuple[str, ...] = ()) -> tuple[Any, ...]:
        values = (config[field],) * len(widths) if isinstance(config[field], str) else config[field][: len(widths)]
        config.require(field, len(values) == len(widths), f"one value for each of {half}_block_out_channels")
        config.require(field, not choices or set(values) <= set(choices), f"values among {choices}")
        return values

    depths, scales = each(f"{half}_layers_per_block"), each(f"{half}_qkv_multiscales")
    config.require(f"{half}_layers_per_block", all(depths[1:] or depths), "blocks in every stage after the first")
    config.require(f"{half}_qkv_multiscales", all(size % 2 for sizes in scales for size in sizes), "odd sizes")
    kinds = each(f"{half}_block_types", (CONVOLUTIONAL, ATTENTIVE))
    norms, activations = ("rms_norm",) * len(widths), ("silu",) * len(widths)
    if half == "decoder":
        norms = each("decoder_norm_types", ("rms_norm", "batch_norm"))
        activations = each("decoder_act_fns", tuple(ACTIVATIONS))
    return [_Stage(*fields) for fields in zip(widths, depths, kinds, scales, norms, activations, strict=True)]
