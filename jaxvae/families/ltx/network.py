"""LTX-Video and LTX-2: convolutions, resampled by space-to-depth. The encoder is causal; the decoder looks ahead."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common.family import Buffer, Networks, usual_spec
from jaxvae.families.ltx.config import LTXStage, stages_of
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Model, Streaming

_EPSILON = 1e-8
_DECODE_CHUNK = 8
"""Ending a clip decodes some 22 latent frames at once anyway, so smaller chunks would save no memory."""


def ltx_video(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the autoencoder of LTX-Video or LTX-2, whose decoder may look ahead and may take a timestep."""
    down, up = stages_of(config)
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


def _encoder(config: Config, stages: Sequence[LTXStage], rngs: nnx.Rngs) -> nn.Chain:
    make = _LayerFactory(config, rngs, causal=True, padding_mode=config.get("encoder_spatial_padding_mode", "zeros"))
    deepest = stages[-1].out_width
    return nn.Chain(
        patchify=nn.Patchify(config.patch_size),
        conv_in=make.conv(config.in_channels * config.patch_size**2, stages[0].in_width),
        down_blocks=[make.down(stage) for stage in stages],
        mid_block=nn.Chain(resnets=make.residuals(deepest, config.layers_per_block[-1])),
        norm_out=make.norm(deepest),
        conv_out=make.conv(deepest, config.latent_channels + 1),  # The means, and one log-variance for them all.
    )


def _decoder(config: Config, stages: Sequence[LTXStage], rngs: nnx.Rngs) -> nn.Chain:
    padding_mode = config.get("decoder_spatial_padding_mode", "zeros")
    make = _LayerFactory(config, rngs, config.decoder_causal, padding_mode, config.timestep_conditioning)
    deepest, width = stages[0].in_width, stages[-1].out_width
    return nn.Chain(
        conv_in=make.conv(config.latent_channels, deepest),
        mid_block=make.stage(deepest, resnets=make.residuals(deepest, config.decoder_layers_per_block[-1])),
        up_blocks=[make.up(stage) for stage in stages],
        norm_out=make.last_norm(width),
        conv_out=make.conv(width, config.out_channels * config.patch_size**2),
        unpatchify=nn.Patchify(config.patch_size, inverse=True),
    )


def _first_frame_needs(decoder: Any, stages: Sequence[LTXStage]) -> int:
    """Returns how many latent frames the decoder must see before it can give one frame."""
    frames = 1 + decoder.conv_out._lag
    for stage, block in reversed(list(zip(stages, decoder.up_blocks, strict=True))):
        after_unfolding = sum(resnet._lag for resnet in block.resnets)
        frames = math.ceil((frames + after_unfolding - 1) / stage.factors[0]) + 1 + block._lag - after_unfolding
    return frames + decoder.mid_block._lag + decoder.conv_in._lag


@dataclasses.dataclass(frozen=True)
class _LayerFactory:
    """Makes the layers of the encoder, or of the decoder."""

    config: Config
    rngs: nnx.Rngs
    causal: bool
    padding_mode: str
    conditioned: bool = False

    def conv(self, in_width: int, width: int, strides: Sequence[int] = (1, 1, 1)) -> nn.Conv:
        padding, modes = ((2, 0) if self.causal else 1, 1, 1), ("replicate", self.padding_mode, self.padding_mode)
        return nn.Conv(in_width, width, (3, 3, 3), strides, padding=padding, padding_mode=modes, rngs=self.rngs)

    def norm(self, width: int, index: int = 0) -> nn.Layer:
        if self.conditioned:
            return nn.ModulatedRMSNorm(index, epsilon=_EPSILON)
        return nn.RMSNorm(width, epsilon=_EPSILON, use_scale=False, silu=True)

    def last_norm(self, width: int) -> nn.Layer:
        if self.conditioned:
            return _TimestepStage(2, width, self.rngs, block=_TimestepBlock(2, width, self.rngs, norm=self.norm(width)))
        return self.norm(width)

    def residual(self, in_width: int, width: int) -> nn.Residual:
        layers: dict[str, Any] = {
            "norm1": self.norm(in_width, 0),
            "conv1": self.conv(in_width, width),
            "norm2": self.norm(width, 1),
            "conv2": self.conv(width, width),
        }
        if in_width != width:
            norm = nnx.LayerNorm(in_width, epsilon=self.config.resnet_norm_eps, use_fast_variance=False, rngs=self.rngs)
            layers["shortcut"] = nn.Chain(norm3=norm, conv=nn.Conv(in_width, width, (1, 1, 1), rngs=self.rngs))
        return _TimestepResidual(4, width, self.rngs, **layers) if self.conditioned else nn.Residual(**layers)

    def residuals(self, width: int, count: int) -> list[nn.Residual]:
        return [self.residual(width, width) for _ in range(count)]

    def stage(self, width: int, **layers: Any) -> nn.Chain:
        return _TimestepStage(4, width, self.rngs, **layers) if self.conditioned else nn.Chain(**layers)

    def down(self, stage: LTXStage) -> nn.Chain:
        in_width, out_width, factors = stage.in_width, stage.out_width, stage.factors
        resnets = self.residuals(in_width, stage.depth)
        if not stage.shortcut:
            return nn.Chain(
                resnets=resnets,
                downsamplers=[self.conv(in_width, in_width, factors)] if stage.resamples else None,
                conv_out=self.residual(in_width, out_width) if in_width != out_width else None,
            )
        downsampler = nn.Residual(
            conv=self.conv(in_width, out_width // math.prod(factors)),
            fold=nn.Fold(factors, "cthw"),
            shortcut=nn.Chain(nn.Fold(factors, "cthw"), nn.AverageChannels(out_width)),
        )
        first_frame_twice = nn.Pad(((1, 0), (0, 0), (0, 0)), "replicate") if factors[0] > 1 else None
        return nn.Chain(resnets=resnets, first_frame_twice=first_frame_twice, downsamplers=[downsampler])

    def up(self, stage: LTXStage) -> nn.Chain:
        in_width, width, cells = stage.in_width // stage.narrowing, stage.out_width, math.prod(stage.factors)
        upsampler = None
        if stage.resamples:
            conv = self.conv(width * stage.narrowing, width * cells)
            # Tiling the channels commutes with unfolding them, so the shortcut is added in the convolution.
            widened = (
                nn.Residual(conv=conv, shortcut=nn.TileChannels(width * cells))
                if stage.shortcut
                else nn.Chain(conv=conv)
            )
            upsampler = nn.Chain(widened=widened, unfold=nn.Unfold(stage.factors, "cthw"))
        return self.stage(
            width,
            conv_in=self.residual(in_width, width) if in_width != width else None,
            upsamplers=[upsampler] if upsampler else None,
            resnets=self.residuals(width, stage.depth),
        )


_FREQUENCIES = 128


class _TimestepStage(nn.Chain):
    """A chain whose layers are conditioned on an embedding of the timestep, (batch, rows, width)."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, /, **layers: Any) -> None:
        super().__init__(**layers)
        self.rows = rows
        self.linear_1 = nnx.Linear(2 * _FREQUENCIES, rows * width, rngs=rngs)
        self.linear_2 = nnx.Linear(rows * width, rows * width, rngs=rngs)

    def _fused(
        self, activations: nn.Activations, state: nn.State, step: nn.Step, *ending: Any
    ) -> tuple[nn.Activations, nn.State]:
        frequencies = jnp.exp(-math.log(10_000) * jnp.arange(_FREQUENCIES, dtype=jnp.float32) / _FREQUENCIES)
        angles = jnp.outer(step.condition, frequencies)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], 1)
        embedding = self.linear_2(jax.nn.silu(self.linear_1(waves))).reshape(len(waves), self.rows, -1)
        return super()._fused(activations, state, dataclasses.replace(step, condition=embedding), *ending)


class _TimestepBlock(nn.Chain):
    """A chain whose layers are conditioned on its stage's embedding plus a table of its own."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, /, **layers: Any) -> None:
        super().__init__(**layers)
        self.scale_shift_table = nnx.Param(jax.random.normal(rngs.params(), (rows, width)) / math.sqrt(width))

    def _fused(
        self, activations: nn.Activations, state: nn.State, step: nn.Step, *ending: Any
    ) -> tuple[nn.Activations, nn.State]:
        condition = step.condition + self.scale_shift_table[...][None].astype(step.condition.dtype)
        return super()._fused(activations, state, dataclasses.replace(step, condition=condition), *ending)


class _TimestepResidual(_TimestepBlock, nn.Residual):
    """A residual block that is conditioned likewise."""
