"""TAEHV: tiny autoencoders for videos, in which each block sees a frame and the one before it."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.families.common.base import ConfiguredVAE
from jaxvae.families.tiny import parts
from jaxvae.models.config import Config
from jaxvae.models.schedule import Pace
from jaxvae.nn import CausalConv, Chain, Conv, Layer, Pad, PixelShuffle, PixelUnshuffle, Residual, Step
from jaxvae.nn.adapter import LayerLike
from jaxvae.nn.layer import State
from jaxvae.nn.resample import drop_frames, unfold
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import delay, held_frames

COLOURS = 3
ACTIVATIONS: Mapping[str, LayerLike] = {"relu": jax.nn.relu, "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.2)}


class TAEHV(ConfiguredVAE):
    """A half that has no stages is absent."""

    _clamps = True

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        down, up = config.encoder_time_factors, config.decoder_time_factors
        ratios = {(math.prod(factors), 2 ** len(factors) * config.patch_size) for factors in (down, up) if factors}
        config.require("decoder_time_factors", len(ratios) == 1, "as many as the encoder's, with the same product")
        holds = not up or len(config.decoder_widths) == len(up) + 1
        config.require("decoder_widths", holds, "one more than decoder_time_factors")
        ((self.time_ratio, self.space_ratio),) = ratios
        self.latent_channels = config.latent_channels
        self.encoder = _encoder(config, self._grouping(), rngs) if down else None
        self.decoder = _decoder(config, self._trimming(), rngs) if up else None

    def _grouping(self) -> Layer:
        """What makes the frames a multiple of `time_ratio`, for the encoder."""
        return _WholeGroups(self.time_ratio)

    def _trimming(self) -> Layer:
        """What drops the decoder's frames that only gave the others a past."""
        return _DropStart(self.time_ratio, unless_even=self._even_clips_keep_start)

    def _statistics(self) -> tuple[Any, Any]:
        return 0, 1

    def _pace(self, direction: str) -> Pace:
        if direction == "encode":  # A latent frame waits for all of its frames, and the clip's end fills up the last.
            return Pace(first=self.time_ratio + 1, looks_ahead=True)
        return Pace(first=2, chunk=2, fixed=True) if self._even_clips_keep_start else Pace()

    @property
    def _even_clips_keep_start(self) -> bool:
        return bool(self.config.get("even_clips_keep_start"))

    @property
    def _frame_multiple(self) -> int:
        return super()._frame_multiple * (2 if self._even_clips_keep_start else 1)

    def _round_trips(self, frames: int) -> bool:
        return super()._round_trips(frames) or (self._even_clips_keep_start and frames % self._frame_multiple == 0)

    def _decoded_frames(self, latent_frames: int) -> int:
        keeps_start = self._even_clips_keep_start and latent_frames % 2 == 0
        return self.time_ratio * latent_frames if keeps_start else super()._decoded_frames(latent_frames)


def _encoder(config: Config, grouping: Layer, rngs: nnx.Rngs) -> Chain:
    width, patch = config.encoder_width, config.patch_size
    layers: list[LayerLike] = [parts.conv(COLOURS * patch**2, width, rngs), _activation(config)]
    for factor in config.encoder_time_factors:
        pool = Conv(width, width, (factor, 1, 1), (factor, 1, 1), padding="VALID", use_bias=False, rngs=rngs)
        layers += [Chain(pool=pool), parts.downsampler(width, width, rngs)]
        layers += [_memory_block(config, width, rngs) for _ in range(config.blocks_per_stage)]
    layers.append(parts.conv(width, config.latent_channels, rngs))
    return Chain(
        to_unit_range=parts.to_unit_range if config.get("unit_range_pixels", True) else None,
        grouping=grouping,
        patchify=PixelUnshuffle(patch) if patch > 1 else None,
        **parts.numbered(layers),
    )


def _decoder(config: Config, trimming: Layer, rngs: nnx.Rngs) -> Chain:
    patch = config.patch_size
    layers = _super_layers(config, rngs) if config.super_decoder else _plain_layers(config, rngs)
    return Chain(
        **parts.numbered([*layers, parts.conv(config.decoder_widths[-1], COLOURS * patch**2, rngs)]),
        trimming=trimming,
        unpatchify=PixelShuffle(patch) if patch > 1 else None,
        from_unit_range=_from_unit_range if config.get("unit_range_pixels", True) else None,
    )


def _plain_layers(config: Config, rngs: nnx.Rngs) -> parts.Members:
    """The author repeats rows and columns before growing time. After it, they fold into the next convolution."""
    widths = config.decoder_widths
    layers: list[LayerLike | None] = [parts.soft_clamp, parts.conv(config.latent_channels, widths[0], rngs)]
    layers.append(_activation(config))
    for (width, following), factor in zip(itertools.pairwise(widths), config.decoder_time_factors, strict=True):
        layers += [_memory_block(config, width, rngs) for _ in range(config.blocks_per_stage)]
        upsampler = Conv(width, following, (3, 3), upsample=True, use_bias=False, rngs=rngs)
        layers += [None, _grow_time(width, factor, rngs), upsampler]
    return [*layers, _activation(config)]


def _super_layers(config: Config, rngs: nnx.Rngs) -> parts.Members:
    widths = config.decoder_widths
    layers: list[LayerLike] = [parts.pointwise(config.latent_channels, widths[0], rngs)]
    for (width, following), factor in zip(itertools.pairwise(widths), config.decoder_time_factors, strict=True):
        layers += [_super_block(width, rngs) for _ in range(config.blocks_per_stage)]
        layers += [parts.conv(width, 4 * following, rngs), jax.nn.relu, PixelShuffle(2)]
        layers.append(_grow_time(following, factor, rngs))
    return layers


def _activation(config: Config) -> LayerLike:
    return ACTIVATIONS[config.get("act_fn", "relu")]


def _memory_block(config: Config, width: int, rngs: nnx.Rngs) -> Chain:
    return parts.block(CausalConv(width, width, (2, 3, 3), rngs=rngs), rngs, activation=_activation(config))


def _super_block(width: int, rngs: nnx.Rngs) -> Residual:
    return Residual(
        with_past=_WithPast(),
        depthwise=Conv(2 * width, 2 * width, (7, 7), feature_group_count=2 * width, use_bias=False, rngs=rngs),
        widen=Conv(2 * width, 4 * width, (1, 1), rngs=rngs),
        relu=jax.nn.relu,
        narrow=parts.pointwise(4 * width, width, rngs),
    )


def _grow_time(width: int, factor: int, rngs: nnx.Rngs) -> Chain:
    return Chain(conv=parts.pointwise(width, factor * width, rngs), spread=_SpreadFrames(factor))


def _from_unit_range(y: jax.Array) -> jax.Array:
    return 2 * y - 1


class _WholeGroups(Layer):
    """Passes frames on in groups of `size`. The clip's last frame is repeated to fill the last group."""

    def __init__(self, size: int) -> None:
        self.size = size

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        spare = (held_frames(state) + x.shape[TIME]) % self.size
        x, state = delay(x, state, 0 if step.last else spare)
        if step.last and spare:
            x, _ = Pad(((0, self.size - spare), (0, 0), (0, 0)), "replicate").advance(x, None, Step())
        return x, state


class _WithPast(Layer):
    """Each frame's channels, and then those of the frame before it, which at a clip's start are zeros."""

    def __init__(self) -> None:
        self.past = Pad(((1, -1), (0, 0), (0, 0)))

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        past, state = self.past.advance(x, state, step)
        return jnp.concatenate([x, past], -1), state


class _SpreadFrames(Layer):
    """Makes `factor` frames of each one's channels, which are ordered (frame, channel)."""

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return unfold(x, (self.factor, 1, 1), "thwc"), None


class _DropStart(Layer):
    """Keeps the last of the first latent's `ratio` frames. `unless_even` needs a first step as odd as its clip."""

    def __init__(self, ratio: int, *, unless_even: bool) -> None:
        self.ratio, self.unless_even = ratio, unless_even

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        is_even = x.shape[TIME] // self.ratio % 2 == 0
        drops = step.first and not (self.unless_even and is_even)
        return drop_frames(x, self.ratio - 1 if drops else 0), None
