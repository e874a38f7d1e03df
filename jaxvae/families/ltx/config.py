"""Reads the configs of diffusers' two LTX classes, whose lists run in different orders, into one list of stages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxvae.parallel.windows import PADDING_MODES
from jaxvae.runtime.config import Config

FACTORS = {"spatial": (1, 2, 2), "temporal": (2, 1, 1), "spatiotemporal": (2, 2, 2)}
STRIDED, SPACE_TO_DEPTH, LTX_2_BLOCK = "LTXVideoDownBlock3D", "LTXVideo095DownBlock3D", "LTX2VideoDownBlock3D"
PADDING_FIELDS = ("encoder_spatial_padding_mode", "decoder_spatial_padding_mode")

FIXED: Mapping[str, Any] = {"patch_size_t": 1, "encoder_causal": True}
TYPES: Mapping[str, object] = {
    **dict.fromkeys(("spatial_compression_ratio", "temporal_compression_ratio"), int | None),
    **dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), bool | list[bool]),
    **dict.fromkeys(("decoder_inject_noise", "upsample_residual"), bool | list[bool]),
}
_SHARED: Mapping[str, Any] = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 128,
    "timestep_conditioning": False,
    "patch_size": 4,
    "resnet_norm_eps": 1e-6,
    "scaling_factor": 1.0,
    "spatial_compression_ratio": None,
    "temporal_compression_ratio": None,
}
LTX_VIDEO_DEFAULTS: Mapping[str, Any] = {
    **_SHARED,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": (STRIDED,) * 4,
    "layers_per_block": (4, 3, 3, 3, 4),
    "spatio_temporal_scaling": (True, True, True, False),
    "downsample_type": ("conv",) * 4,
    "decoder_block_out_channels": (128, 256, 512, 512),
    "decoder_layers_per_block": (4, 3, 3, 3, 4),
    "decoder_spatio_temporal_scaling": (True, True, True, False),
    "decoder_inject_noise": (False,) * 5,
    "upsample_residual": (False,) * 4,
    "upsample_factor": (1,) * 4,
    "decoder_causal": False,
}
LTX_2_DEFAULTS: Mapping[str, Any] = {
    **_SHARED,
    "block_out_channels": (256, 512, 1024, 2048),
    "down_block_types": (LTX_2_BLOCK,) * 4,
    "layers_per_block": (4, 6, 6, 2, 2),
    "spatio_temporal_scaling": (True,) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "decoder_block_out_channels": (256, 512, 1024),
    "decoder_layers_per_block": (5, 5, 5, 5),
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "upsample_type": ("spatiotemporal",) * 3,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "decoder_causal": True,
    "encoder_spatial_padding_mode": "zeros",
    "decoder_spatial_padding_mode": "reflect",
}


class LTXStage(NamedTuple):
    """A stage of `depth` residual blocks and a resampler, whose `factors` are for time, height and width."""

    in_width: int
    out_width: int
    depth: int
    factors: tuple[int, int, int]
    shortcut: bool
    """Whether a weightless shortcut passes its resampler. In the encoder, a resampler without one is strided."""
    narrowing: int = 1
    """The factor by which a decoder stage's resampler divides the width."""

    @property
    def resamples(self) -> bool:
        return self.factors != (1, 1, 1)


def stages_of(config: Config) -> tuple[list[LTXStage], list[LTXStage]]:
    """Returns the encoder's stages and the decoder's, in the order in which they run."""
    noise = config.decoder_inject_noise
    config.require("decoder_inject_noise", not (any(noise) if isinstance(noise, tuple) else noise), "no noise")
    for name in PADDING_FIELDS:
        config.require(name, config.get(name, "zeros") in PADDING_MODES, f"one of {PADDING_MODES}")
    down, up = _down(config), _up(config)
    ratios = [[math.prod(stage.factors[d] for stage in half) for d in (0, 1)] for half in (down, up)]
    config.require("decoder_spatio_temporal_scaling", ratios[0] == ratios[1], "a decoder that undoes the encoder")
    return down, up


def _down(config: Config) -> list[LTXStage]:
    widths, is_ltx_2 = config.block_out_channels, "upsample_type" in config
    kinds = [LTX_2_BLOCK] if is_ltx_2 else [STRIDED, SPACE_TO_DEPTH]
    block, *others = set(config.down_block_types) or [""]
    config.require("down_block_types", block in kinds and not others, f"blocks of one kind among {kinds}")
    widths = (*widths, widths[-1]) if block == STRIDED else (config.latent_channels, *widths) if is_ltx_2 else widths
    count = len(widths) - 1
    depths, scales = (_entries(config, name, count) for name in ("layers_per_block", "spatio_temporal_scaling"))
    types = ("conv",) * count if block == STRIDED else _entries(config, "downsample_type", count)
    config.require("downsample_type", set(types) <= {"conv", *FACTORS}, f"{['conv', *FACTORS]}")
    result = [
        LTXStage(
            in_width, out_width, depth, FACTORS.get(kind, (2, 2, 2)) if scale else (1, 1, 1), scale and kind != "conv"
        )
        for in_width, out_width, depth, scale, kind in zip(widths, widths[1:], depths, scales, types, strict=False)
    ]
    widens = block == STRIDED or all(stage.shortcut or stage.in_width == stage.out_width for stage in result)
    config.require("block_out_channels", widens, "a change of width where a stage folds")
    return result


def _up(config: Config) -> list[LTXStage]:
    widths = config.decoder_block_out_channels[::-1]
    count = len(widths)
    depths = _entries(config, "decoder_layers_per_block", count + 1, backwards=True)[1:]
    scales, shortcuts, narrowings = (
        _entries(config, name, count, backwards=True)
        for name in ("decoder_spatio_temporal_scaling", "upsample_residual", "upsample_factor")
    )
    types = _entries(config, "upsample_type", count) if "upsample_type" in config else ("spatiotemporal",) * count
    config.require("upsample_type", set(types) <= set(FACTORS), f"{list(FACTORS)}")
    result, in_width = [], widths[0]
    for i, width in enumerate(widths):
        factors = FACTORS[types[i]] if scales[i] else (1, 1, 1)
        result.append(LTXStage(in_width, width // narrowings[i], depths[i], factors, shortcuts[i], narrowings[i]))
        holds = in_width == width or not (config.timestep_conditioning or narrowings[i] > 1)
        config.require("decoder_block_out_channels", holds, "widths that follow from upsample_factor")
        in_width = result[-1].out_width
    return result


def _entries(config: Config, name: str, count: int, *, backwards: bool = False) -> Sequence[Any]:
    """Returns the entries of a list that diffusers reads. It passes over any more, and takes one flag for all."""
    values = (config[name],) * count if isinstance(config[name], bool) else config[name]
    config.require(name, isinstance(values, tuple) and len(values) >= count, f"a list of {count} entries")
    return (values[::-1] if backwards else values)[:count]
