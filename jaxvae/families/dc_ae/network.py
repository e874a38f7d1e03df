"""DC-AE's network. Each change of size or width has a weightless shortcut, and learns only a correction to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common.blocks import ACTIVATIONS
from jaxvae.families.common.family import Networks, usual_spec
from jaxvae.families.dc_ae.attention import MultiscaleAttention
from jaxvae.kernels.conv.pointwise import shifted_norm, swiglu
from jaxvae.runtime.config import Config

CONVOLUTIONAL, ATTENTIVE = "ResBlock", "EfficientViTBlock"
_EXPANSION = 4


def dc_ae(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the deep compression autoencoder."""
    down, up = _stages(config, "encoder"), _stages(config, "decoder")
    config.require("decoder_block_out_channels", len(up) == len(down), "as many stages as the encoder has")
    config.require("decoder_conv_act_fn", config.decoder_conv_act_fn in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    spec = usual_spec(config, 2 ** (len(down) - 1), None)
    return Networks(spec, _encoder(config, down, rngs), _decoder(config, up, rngs))


class _DCStage(NamedTuple):
    """The blocks at one size. Only the stage of the pixels' own size may have none."""

    width: int
    depth: int
    kind: str
    scales: tuple[int, ...]
    norm: str
    activation: str


def _encoder(config: Config, stages: list[_DCStage], rngs: nnx.Rngs) -> nn.Chain:
    def halving(in_width: int, width: int) -> dict[str, nn.Layer]:
        if config.downsample_block_type == "pixel_unshuffle":
            return {"conv": nn.Conv(in_width, width // 4, (3, 3), rngs=rngs), "fold": nn.PixelUnshuffle(2)}
        return {"conv": nn.Conv(in_width, width, (3, 3), 2, padding=1, rngs=rngs)}

    def stage(this: _DCStage, following: _DCStage | None) -> nn.Chain:
        blocks = _blocks(config, this, rngs)
        if blocks and following:
            shortcut = nn.Chain(nn.PixelUnshuffle(2), nn.AverageChannels(following.width))
            blocks.append(nn.Residual(**halving(this.width, following.width), shortcut=shortcut))
        return nn.Chain(*blocks)

    colours, latents = config.in_channels, config.latent_channels
    if stages[0].depth:
        conv_in: nn.Layer = nn.Conv(colours, stages[0].width, (3, 3), rngs=rngs)
    else:
        conv_in = nn.Chain(**halving(colours, stages[1].width))
    conv_out = nn.Conv(stages[-1].width, latents, (3, 3), rngs=rngs)
    return nn.Chain(
        conv_in=conv_in,
        down_blocks=[stage(*pair) for pair in zip(stages, [*stages[1:], None], strict=True)],
        conv_out=nn.Residual(conv_out, shortcut=nn.AverageChannels(latents))
        if config.encoder_out_shortcut
        else conv_out,
    )


def _decoder(config: Config, stages: list[_DCStage], rngs: nnx.Rngs) -> nn.Chain:
    def doubling(in_width: int, width: int) -> dict[str, nn.Layer]:
        if config.upsample_block_type == "interpolate":
            return {"conv": nn.Conv(in_width, width, (3, 3), upsample=True, rngs=rngs)}
        return {"conv": nn.Conv(in_width, 4 * width, (3, 3), rngs=rngs), "unfold": nn.PixelShuffle(2)}

    def stage(i: int) -> nn.Chain:
        this, blocks = stages[i], _blocks(config, stages[i], rngs)
        if blocks and i + 1 < len(stages):
            shortcut = nn.Chain(nn.RepeatChannels(4 * this.width), nn.PixelShuffle(2))
            blocks.insert(0, nn.Residual(**doubling(stages[i + 1].width, this.width), shortcut=shortcut))
        return nn.Chain(*blocks)

    colours, deepest, last = config.in_channels, stages[-1].width, stages[0 if stages[0].depth else 1].width
    conv_in = nn.Conv(config.latent_channels, deepest, (3, 3), rngs=rngs)
    return nn.Chain(
        conv_in=nn.Residual(conv_in, shortcut=nn.RepeatChannels(deepest)) if config.decoder_in_shortcut else conv_in,
        **{f"up_blocks_{i}": stage(i) for i in reversed(range(len(stages)))},
        norm_out=_ShiftedRMSNorm(last),
        activation=ACTIVATIONS[config.decoder_conv_act_fn],
        conv_out=nn.Conv(last, colours, (3, 3), rngs=rngs) if stages[0].depth else nn.Chain(**doubling(last, colours)),
    )


def _blocks(config: Config, stage: _DCStage, rngs: nnx.Rngs) -> list[nn.Layer]:
    width, hidden = stage.width, 2 * _EXPANSION * stage.width

    def norm() -> nn.LayerLike:
        return _ShiftedRMSNorm(width) if stage.norm == "rms_norm" else _FrozenBatchNorm(width, rngs)

    def convolutional() -> nn.Layer:
        return nn.Residual(
            conv1=nn.Conv(width, width, (3, 3), rngs=rngs),
            activation=ACTIVATIONS[stage.activation],
            conv2=nn.Conv(width, width, (3, 3), use_bias=False, rngs=rngs),
            norm=norm(),
        )

    def attentive() -> nn.Layer:
        heads = MultiscaleAttention(width, config.attention_head_dim, stage.scales, rngs)
        to_out = nn.Conv(heads.out_features, width, (1, 1), use_bias=False, rngs=rngs)
        return nn.Chain(
            attn=nn.Residual(heads=heads, to_out=to_out, norm_out=norm()),
            conv_out=nn.Residual(
                conv_inverted=nn.Conv(width, hidden, (1, 1), rngs=rngs),
                activation=jax.nn.silu,
                conv_depth=nn.Conv(hidden, hidden, (3, 3), feature_group_count=hidden, rngs=rngs),
                gate=swiglu,
                conv_point=nn.Conv(hidden // 2, width, (1, 1), use_bias=False, rngs=rngs),
                norm=_ShiftedRMSNorm(width),
            ),
        )

    return [convolutional() if stage.kind == CONVOLUTIONAL else attentive() for _ in range(stage.depth)]


def _stages(config: Config, half: str) -> list[_DCStage]:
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
    return [_DCStage(*fields) for fields in zip(widths, depths, kinds, scales, norms, activations, strict=True)]


_NORM_EPSILON = 1e-5


class _ShiftedRMSNorm(nn.RMSNorm):
    """An RMS norm with a bias. The convolution after it cannot absorb it, since the bias would reach the padding."""

    def __init__(self, width: int) -> None:
        super().__init__(width, epsilon=_NORM_EPSILON)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def advance(self, x: nn.Video, state: nn.State, step: nn.Step) -> tuple[nn.Video, nn.State]:
        return shifted_norm(self._norm, x, self._gain, self.bias[...]), None

    def _as_epilogue(self) -> nn.Epilogue | None:
        if type(self) is not _ShiftedRMSNorm or self.scale is None:  # A subclass may do more.
            return None
        return nn.Epilogue(self._norm, (self.scale, self.bias))


class _FrozenBatchNorm(nnx.BatchNorm):
    """Uses its stored statistics in training too, so that no sample depends on another."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, use_running_average=True, epsilon=_NORM_EPSILON, rngs=rngs)

    def __call__(self, x: jax.Array, *_: object, **__: object) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return super().__call__(wide, use_running_average=True).astype(x.dtype)
