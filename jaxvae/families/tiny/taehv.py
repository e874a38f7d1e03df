"""TAEHV: tiny autoencoders for videos, in which each block sees a frame and the one before it."""

import itertools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.families.common.blocks import DropLeadIns
from jaxvae.families.common.family import Networks, scale_from_std
from jaxvae.families.tiny import parts
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import delay, held_frames
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FixedClips, FrameRatio, PairedFrames
from jaxvae.runtime.spec import Spec, Streaming

COLOURS = 3
_ACTIVATIONS: Mapping[str, nn.LayerLike] = {"relu": jax.nn.relu, "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.2)}


def taehv(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the tiny video autoencoder."""
    time, keeps_start = _ratios(config)[0], bool(config.get("even_clips_keep_start"))
    networks = _build(config, _WholeGroups(time), _DropStart(time, unless_even=keeps_start), rngs)
    if keeps_start:
        networks = networks.with_spec(frames=PairedFrames(time), decoding=Streaming(first=2, chunk=2, fixed=True))
    # A latent frame waits for all of its frames, and the clip's end fills up the last.
    return networks.with_spec(encoding=Streaming(first=time + 1, looks_ahead=True))


def lighttae(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds LightTAE, LightX2V's retraining of TAEHV. It has the same tensors, but takes raw latents."""
    config.require("act_fn", config.act_fn in _ACTIVATIONS, f"one of {list(_ACTIVATIONS)}")
    scale = scale_from_std(config.latents_std, config.scaling_factor)
    return taehv(config, dtype, rngs).with_spec(shift=config.latents_mean, scale=scale)


def taeh3(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds TAEH3, for MiniMax-H3. It encodes each clip alone, after black frames; its decoder's memory runs on."""
    clips = FixedClips(ratio=4, latents=5, overlap=2)  # Five latents stand for 17 frames, and two for the last five.
    networks = _build(config, nn.Pad(((clips.ratio - 1, 0), (0, 0), (0, 0))), DropLeadIns(clips), rngs)
    config.require("decoder_time_factors", networks.spec.time_ratio == clips.ratio, f"a product of {clips.ratio}")
    return networks.with_spec(frames=clips, decoding=Streaming("its latent frames give unequal numbers of frames"))


def _build(config: Config, grouping: nn.Layer, trimming: nn.Layer, rngs: nnx.Rngs) -> Networks:
    """Builds the halves that have stages.

    Args:
        grouping: The encoder's layer that makes the frames a multiple of the ratio in time.
        trimming: The decoder's layer that drops the frames which only gave the others a past.
    """
    (time, space), up = _ratios(config), config.decoder_time_factors
    holds = not up or len(config.decoder_widths) == len(up) + 1
    config.require("decoder_widths", holds, "one more than decoder_time_factors")
    spec = Spec(space_ratio=space, frames=FrameRatio(time), latent_channels=config.latent_channels, clamps=True)
    encoder = _encoder(config, grouping, rngs) if config.encoder_time_factors else None
    return Networks(spec, encoder, _decoder(config, trimming, rngs) if up else None)


def _ratios(config: Config) -> tuple[int, int]:
    halves = config.encoder_time_factors, config.decoder_time_factors
    ratios = {(math.prod(factors), 2 ** len(factors) * config.patch_size) for factors in halves if factors}
    config.require("decoder_time_factors", len(ratios) == 1, "as many as the encoder's, with the same product")
    return ratios.pop()


def _encoder(config: Config, grouping: nn.Layer, rngs: nnx.Rngs) -> nn.Chain:
    width, patch = config.encoder_width, config.patch_size
    layers: list[nn.LayerLike] = [parts.conv(COLOURS * patch**2, width, rngs), _activation(config)]
    for factor in config.encoder_time_factors:
        pool = nn.Conv(width, width, (factor, 1, 1), (factor, 1, 1), padding="VALID", use_bias=False, rngs=rngs)
        layers += [nn.Chain(pool=pool), parts.downsampler(width, width, rngs)]
        layers += [_memory_block(config, width, rngs) for _ in range(config.blocks_per_stage)]
    layers.append(parts.conv(width, config.latent_channels, rngs))
    return nn.Chain(
        to_unit_range=parts.to_unit_range if config.get("unit_range_pixels", True) else None,
        grouping=grouping,
        patchify=nn.PixelUnshuffle(patch) if patch > 1 else None,
        **parts.numbered(layers),
    )


def _decoder(config: Config, trimming: nn.Layer, rngs: nnx.Rngs) -> nn.Chain:
    patch = config.patch_size
    layers = _super_layers(config, rngs) if config.super_decoder else _plain_layers(config, rngs)
    return nn.Chain(
        **parts.numbered([*layers, parts.conv(config.decoder_widths[-1], COLOURS * patch**2, rngs)]),
        trimming=trimming,
        unpatchify=nn.PixelShuffle(patch) if patch > 1 else None,
        from_unit_range=_from_unit_range if config.get("unit_range_pixels", True) else None,
    )


def _plain_layers(config: Config, rngs: nnx.Rngs) -> parts.Members:
    """Returns the usual decoder. The author upsamples before growing time; here the next convolution does it after."""
    widths = config.decoder_widths
    layers: list[nn.LayerLike | None] = [parts.soft_clamp, parts.conv(config.latent_channels, widths[0], rngs)]
    layers.append(_activation(config))
    for (width, following), factor in zip(itertools.pairwise(widths), config.decoder_time_factors, strict=True):
        layers += [_memory_block(config, width, rngs) for _ in range(config.blocks_per_stage)]
        upsampler = nn.Conv(width, following, (3, 3), upsample=True, use_bias=False, rngs=rngs)
        layers += [None, _grow_time(width, factor, rngs), upsampler]
    return [*layers, _activation(config)]


def _super_layers(config: Config, rngs: nnx.Rngs) -> parts.Members:
    widths = config.decoder_widths
    layers: list[nn.LayerLike] = [parts.pointwise(config.latent_channels, widths[0], rngs)]
    for (width, following), factor in zip(itertools.pairwise(widths), config.decoder_time_factors, strict=True):
        layers += [_super_block(width, rngs) for _ in range(config.blocks_per_stage)]
        layers += [parts.conv(width, 4 * following, rngs), jax.nn.relu, nn.PixelShuffle(2)]
        layers.append(_grow_time(following, factor, rngs))
    return layers


def _activation(config: Config) -> nn.LayerLike:
    return _ACTIVATIONS[config.get("act_fn", "relu")]


def _memory_block(config: Config, width: int, rngs: nnx.Rngs) -> nn.Chain:
    return parts.block(nn.CausalConv(width, width, (2, 3, 3), rngs=rngs), rngs, activation=_activation(config))


def _super_block(width: int, rngs: nnx.Rngs) -> nn.Residual:
    return nn.Residual(
        with_past=_WithPast(),
        depthwise=nn.Conv(2 * width, 2 * width, (7, 7), feature_group_count=2 * width, use_bias=False, rngs=rngs),
        widen=nn.Conv(2 * width, 4 * width, (1, 1), rngs=rngs),
        relu=jax.nn.relu,
        narrow=parts.pointwise(4 * width, width, rngs),
    )


def _grow_time(width: int, factor: int, rngs: nnx.Rngs) -> nn.Chain:
    return nn.Chain(conv=parts.pointwise(width, factor * width, rngs), spread=_SpreadFrames(factor))


def _from_unit_range(y: jax.Array) -> jax.Array:
    return 2 * y - 1


class _WholeGroups(nn.Layer):
    """Passes frames on in groups of `size`. The clip's last frame is repeated to fill the last group."""

    def __init__(self, size: int) -> None:
        self.size = size

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        spare = (held_frames(state) + x.shape[TIME]) % self.size
        x, state = delay(x, state, 0 if step.last else spare)
        if step.last and spare:
            x, _ = nn.Pad(((0, self.size - spare), (0, 0), (0, 0)), "replicate").advance(x, None, nn.Step())
        return x, state


class _WithPast(nn.Layer):
    """Joins each frame's channels with those of the frame before it, which at a clip's start are zeros."""

    def __init__(self) -> None:
        self.past = nn.Pad(((1, -1), (0, 0), (0, 0)))

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        past, state = self.past.advance(x, state, step)
        return jnp.concatenate([x, past], -1), state


class _SpreadFrames(nn.Layer):
    """Makes `factor` frames of each one's channels, which are ordered (frame, channel)."""

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        return nn.unfold(x, (self.factor, 1, 1), "thwc"), None


class _DropStart(nn.Layer):
    """Keeps the last of the first latent's `ratio` frames. `unless_even` needs a first step as odd as its clip."""

    def __init__(self, ratio: int, *, unless_even: bool) -> None:
        self.ratio, self.unless_even = ratio, unless_even

    def advance(self, x: jax.Array, state: nn.State, step: nn.Step) -> tuple[jax.Array, nn.State]:
        is_even = x.shape[TIME] // self.ratio % 2 == 0
        drops = step.first and not (self.unless_even and is_even)
        return nn.drop_frames(x, self.ratio - 1 if drops else 0), None
