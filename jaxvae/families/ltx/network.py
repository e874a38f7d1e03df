"""LTX-Video and LTX-2: convolutions alone, resampled by folding. The encoder is causal; the decoder looks ahead."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.families.common.networks import Buffer, Networks, usual_spec
from jaxvae.families.ltx import _config
from jaxvae.families.ltx._config import Stage
from jaxvae.families.ltx._timestep import TimedBlock, TimedResidual, TimedStage
from jaxvae.nn import (
    AverageChannels,
    Chain,
    Conv,
    Fold,
    Layer,
    ModulatedRMSNorm,
    Pad,
    Patchify,
    Residual,
    RMSNorm,
    TileChannels,
    Unfold,
)
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Model, Streaming

_EPSILON = 1e-8
_DECODE_CHUNK = 8
"""Ending a clip decodes some 22 latent frames at once anyway, so smaller chunks would save no memory."""


def ltx_video(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the autoencoder of LTX-Video or LTX-2, whose decoder may look ahead and may take a timestep."""
    down, up = _config.stages(config)
    time, space = (math.prod(stage.factors[d] for stage in down) for d in (0, 1))
    encoder, decoder = _encoder(config, down, rngs), _decoder(config, up, rngs)
    attributes: dict[str, nnx.Variable[jax.Array]] = {
        "latents_mean": Buffer(jnp.zeros(config.latent_channels, jnp.float32)),
        "latents_std": Buffer(jnp.ones(config.latent_channels, jnp.float32)),
    }
    spec = usual_spec(config, space * config.patch_size, FrameRatio(time), stored_scaling=_stored_scaling)
    if config.timestep_conditioning:
        attributes["timestep_scale_multiplier"] = nnx.Param(jnp.float32(1000))
        spec = dataclasses.replace(spec, takes_timestep=True, condition=_scaled_timestep)
    if not config.decoder_causal:
        decoding = Streaming(first=_first_frame_needs(decoder, up), chunk=_DECODE_CHUNK, looks_ahead=True)
        spec = dataclasses.replace(spec, decoding=decoding)
    return Networks(spec, encoder, decoder, attributes)


def _stored_scaling(model: Model) -> tuple[jax.Array, jax.Array | None]:
    factor = model.config.scaling_factor
    return model.latents_mean[...], factor and factor / model.latents_std[...]


def _scaled_timestep(model: Model, x: jax.Array, timestep: jax.Array | None) -> jax.Array | None:
    return None if timestep is None else timestep * model.timestep_scale_multiplier[...].astype(jnp.float32)


def _encoder(config: Config, stages: Sequence[Stage], rngs: nnx.Rngs) -> Chain:
    make = _Parts(config, rngs, causal=True, border=config.get("encoder_spatial_padding_mode", "zeros"))
    deepest = stages[-1].after
    return Chain(
        patchify=Patchify(config.patch_size),
        conv_in=make.conv(config.in_channels * config.patch_size**2, stages[0].before),
        down_blocks=[make.down(stage) for stage in stages],
        mid_block=Chain(resnets=make.residuals(deepest, config.layers_per_block[-1])),
        norm_out=make.norm(deepest),
        conv_out=make.conv(deepest, config.latent_channels + 1),  # The means, and one log-variance for them all.
    )


def _decoder(config: Config, stages: Sequence[Stage], rngs: nnx.Rngs) -> Chain:
    border = config.get("decoder_spatial_padding_mode", "zeros")
    make = _Parts(config, rngs, config.decoder_causal, border, config.timestep_conditioning)
    deepest, width = stages[0].before, stages[-1].after
    return Chain(
        conv_in=make.conv(config.latent_channels, deepest),
        mid_block=make.stage(deepest, resnets=make.residuals(deepest, config.decoder_layers_per_block[-1])),
        up_blocks=[make.up(stage) for stage in stages],
        norm_out=make.last_norm(width),
        conv_out=make.conv(width, config.out_channels * config.patch_size**2),
        unpatchify=Patchify(config.patch_size, inverse=True),
    )


def _first_frame_needs(decoder: Any, stages: Sequence[Stage]) -> int:
    """How many latent frames the decoder must see before it can give one frame."""
    frames = 1 + decoder.conv_out._lag
    for stage, block in reversed(list(zip(stages, decoder.up_blocks, strict=True))):
        after_unfolding = sum(resnet._lag for resnet in block.resnets)
        frames = math.ceil((frames + after_unfolding - 1) / stage.factors[0]) + 1 + block._lag - after_unfolding
    return frames + decoder.mid_block._lag + decoder.conv_in._lag


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Makes the layers of the encoder, or of the decoder."""

    config: Config
    rngs: nnx.Rngs
    causal: bool
    border: str
    timed: bool = False

    def conv(self, before: int, width: int, strides: Sequence[int] = (1, 1, 1)) -> Conv:
        padding, modes = ((2, 0) if self.causal else 1, 1, 1), ("replicate", self.border, self.border)
        return Conv(before, width, (3, 3, 3), strides, padding=padding, padding_mode=modes, rngs=self.rngs)

    def norm(self, width: int, index: int = 0) -> Layer:
        if self.timed:
            return ModulatedRMSNorm(index, epsilon=_EPSILON)
        return RMSNorm(width, epsilon=_EPSILON, use_scale=False, silu=True)

    def last_norm(self, width: int) -> Layer:
        if self.timed:
            return TimedStage(2, width, self.rngs, block=TimedBlock(2, width, self.rngs, norm=self.norm(width)))
        return self.norm(width)

    def residual(self, before: int, width: int) -> Residual:
        layers: dict[str, Any] = {
            "norm1": self.norm(before, 0),
            "conv1": self.conv(before, width),
            "norm2": self.norm(width, 1),
            "conv2": self.conv(width, width),
        }
        if before != width:
            norm = nnx.LayerNorm(before, epsilon=self.config.resnet_norm_eps, use_fast_variance=False, rngs=self.rngs)
            layers["shortcut"] = Chain(norm3=norm, conv=Conv(before, width, (1, 1, 1), rngs=self.rngs))
        return TimedResidual(4, width, self.rngs, **layers) if self.timed else Residual(**layers)

    def residuals(self, width: int, count: int) -> list[Residual]:
        return [self.residual(width, width) for _ in range(count)]

    def stage(self, width: int, **layers: Any) -> Chain:
        return TimedStage(4, width, self.rngs, **layers) if self.timed else Chain(**layers)

    def down(self, stage: Stage) -> Chain:
        before, after, factors = stage.before, stage.after, stage.factors
        resnets = self.residuals(before, stage.depth)
        if not stage.shortcut:
            return Chain(
                resnets=resnets,
                downsamplers=[self.conv(before, before, factors)] if stage.resamples else None,
                conv_out=self.residual(before, after) if before != after else None,
            )
        downsampler = Residual(
            conv=self.conv(before, after // math.prod(factors)),
            fold=Fold(factors, "cthw"),
            shortcut=Chain(Fold(factors, "cthw"), AverageChannels(after)),
        )
        first_frame_twice = Pad(((1, 0), (0, 0), (0, 0)), "replicate") if factors[0] > 1 else None
        return Chain(resnets=resnets, first_frame_twice=first_frame_twice, downsamplers=[downsampler])

    def up(self, stage: Stage) -> Chain:
        before, width, cells = stage.before // stage.narrowing, stage.after, math.prod(stage.factors)
        upsampler = None
        if stage.resamples:
            conv = self.conv(width * stage.narrowing, width * cells)
            # Tiling the channels commutes with unfolding them, so the shortcut is added in the convolution.
            widened = Residual(conv=conv, shortcut=TileChannels(width * cells)) if stage.shortcut else Chain(conv=conv)
            upsampler = Chain(widened=widened, unfold=Unfold(stage.factors, "cthw"))
        return self.stage(
            width,
            conv_in=self.residual(before, width) if before != width else None,
            upsamplers=[upsampler] if upsampler else None,
            resnets=self.residuals(width, stage.depth),
        )
