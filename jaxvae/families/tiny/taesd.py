"""TAESD and TAEF2: tiny autoencoders for pictures, whose latents are the diffusion model's own."""

import dataclasses
import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.families.common.family import Networks, usual_spec
from jaxvae.families.tiny import parts
from jaxvae.nn import Chain, Conv, GroupNorm, Layer, LayerLike, Residual, State, Step, Upsample
from jaxvae.runtime.config import Config
from jaxvae.runtime.options import Direction
from jaxvae.runtime.tiles import Tiles


def taesd(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the tiny image autoencoder."""
    return _build(config, rngs, has_norms=False)


def taef2(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds TAESD for FLUX.2's latents. Group norms next to the latents let it see the whole picture."""
    return _build(config, rngs, has_norms=True).with_spec(patch=(2, 2))


def _build(config: Config, rngs: nnx.Rngs, *, has_norms: bool) -> Networks:
    """Builds the halves that have stages."""
    down, up = len(config.num_encoder_blocks), len(config.num_decoder_blocks)
    for name, stages in (("encoder_block_out_channels", down), ("decoder_block_out_channels", up)):
        holds = len(config[name]) == stages and len(set(config[name])) <= 1
        config.require(name, holds, f"one width for all {stages} stages")
    holds = len({down, up} - {0}) == 1
    config.require("num_decoder_blocks", holds, "as many stages as num_encoder_blocks, or none in one of the two")
    shift = config.shift_factor or 0.0
    spec = usual_spec(config, 2 ** (max(down, up) - 1), None, shift=shift, adapt_tiles=_overlaid_tiles)
    encoder = _encoder(config, has_norms, rngs) if down else None
    return Networks(spec, encoder, _decoder(config, has_norms, rngs) if up else None)


def _encoder(config: Config, has_norms: bool, rngs: nnx.Rngs) -> Chain:
    width, depths = config.encoder_block_out_channels[0], config.num_encoder_blocks
    layers: list[LayerLike] = []
    for i, depth in enumerate(depths):
        layers.append(parts.downsampler(width, width, rngs) if i else parts.conv(config.in_channels, width, rngs))
        layers += _blocks(width, depth, rngs, with_norms=has_norms and i == len(depths) - 1)
    layers.append(parts.conv(width, config.latent_channels, rngs))
    return Chain(to_unit_range=parts.to_unit_range, **parts.numbered(layers))


def _decoder(config: Config, has_norms: bool, rngs: nnx.Rngs) -> Chain:
    width = config.decoder_block_out_channels[0]
    layers: list[LayerLike] = [parts.conv(config.latent_channels, width, rngs), jax.nn.relu]
    for i, depth in enumerate(config.num_decoder_blocks):
        if i:  # A kernel with the repeats folded in is rounded twice, which in bfloat16 puts us behind diffusers.
            layers += [Upsample(), Conv(width, width, (3, 3), use_bias=False, rngs=rngs)]
        layers += _blocks(width, depth, rngs, with_norms=has_norms and i == 0)
    layers.append(Residual(body=parts.conv(width, config.out_channels, rngs), shortcut=_MinusHalf(config.out_channels)))
    return Chain(clamp=parts.soft_clamp, **parts.numbered(layers), double=_double)


def _blocks(width: int, depth: int, rngs: nnx.Rngs, *, with_norms: bool) -> list[Chain]:
    pools = [_normed_pool(width, rngs) if with_norms else None for _ in range(depth)]
    return [parts.block(parts.conv(width, width, rngs), rngs, pool) for pool in pools]


def _overlaid_tiles(config: Config, direction: Direction, tiles: Tiles) -> Tiles:
    return _OverlaidTiles(tiles.size, tiles.stride)


def _normed_pool(width: int, rngs: nnx.Rngs) -> Residual:
    return Residual(
        parts.pointwise(width, 4 * width, rngs),
        GroupNorm(4 * width, 4, epsilon=1e-5),
        jax.nn.relu,
        parts.pointwise(4 * width, width, rngs),
    )


class _MinusHalf(Layer):
    """Gives -0.5. As a shortcut it joins the last convolution's sum, so that pixels are rounded once and not twice."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return jnp.full((*x.shape[:-1], self.channels), -0.5, x.dtype), None


def _double(y: jax.Array) -> jax.Array:
    return 2 * y


@dataclasses.dataclass(frozen=True)
class _OverlaidTiles(Tiles):
    """AutoencoderTiny's tiles. Row by row, each is laid over what is there, fading in from its top and its left."""

    spares_one_tile: ClassVar[bool] = False

    def maps(self, rows: Any, columns: Any, overlaps: tuple[int, int]) -> dict[tuple[int, int], np.ndarray]:
        uncovered = np.ones((rows[-1][1], columns[-1][1]), np.float32)
        weights = {}
        for i, j in reversed(list(itertools.product(range(len(rows)), range(len(columns))))):
            opacity = np.outer(_fade_in(rows[i], overlaps[0]), _fade_in(columns[j], overlaps[1]))
            place = slice(*rows[i]), slice(*columns[j])
            weights[i, j] = uncovered[place] * opacity
            uncovered[place] -= weights[i, j]
        return weights


def _fade_in(span: tuple[int, int], overlap: int) -> np.ndarray:
    """Returns a ramp from 0 to 1 across the overlap. A tile at the picture's edge has nothing under it."""
    start, stop = span
    if start == 0 or overlap < 2:
        return np.ones(stop - start, np.float32)
    return np.minimum(np.arange(stop - start, dtype=np.float32) / (overlap - 1), 1)
