"""LTX-Video and LTX-2."""

import dataclasses
import functools
import json
from typing import Any

from jaxvae.families.common.blocks import BLOCK_PATHS, wrapped_convs
from jaxvae.families.common.checkpoint import RenameTable, Rules
from jaxvae.families.common.family import Family
from jaxvae.families.common.interop import Interop, SingleFile
from jaxvae.families.ltx import checkpoints
from jaxvae.families.ltx.config import FIXED, LTX_2_DEFAULTS, LTX_VIDEO_DEFAULTS, PADDING_FIELDS, TYPES, stages_of
from jaxvae.families.ltx.network import ltx_video
from jaxvae.runtime.config import Config
from jaxvae.runtime.tiles import Tiles

_AUTHORS_TIMESTEP = 0.05
_RESAMPLERS = {(1, 2, 2): "compress_space", (2, 1, 1): "compress_time", (2, 2, 2): "compress_all"}


def _single_file(config: Config) -> SingleFile:
    """Describes ComfyUI's file. It has the authors' names, and a config in its metadata to build the network from."""
    innermost = 2 * len(stages_of(config)[0])
    blocks: Rules = {
        "encoder.down_blocks.{i}.downsamplers.0": lambda i: f"encoder.down_blocks.{2 * i + 1}",
        "encoder.down_blocks.{i}": lambda i: f"encoder.down_blocks.{2 * i}",
        "encoder.mid_block": f"encoder.down_blocks.{innermost}",
        "decoder.mid_block": "decoder.up_blocks.0",
        "decoder.up_blocks.{i}.upsamplers.0": lambda i: f"decoder.up_blocks.{2 * i + 1}",
        "decoder.up_blocks.{i}": lambda i: f"decoder.up_blocks.{2 * i + 2}",
    }
    metadata = {"config": json.dumps({"vae": _authors_config(config)})}
    names = checkpoints.OUTER_NAMES.inverted() | RenameTable(blocks, {"resnets": "res_blocks"})
    # It reads the blocks from the metadata, but scales latents by the stored statistics alone.
    return SingleFile({"latent_channels": 128}, {"scaling_factor": 1.0}, names=names, metadata=metadata)


def _authors_config(config: Config) -> dict[str, Any]:
    down, up = stages_of(config)
    config.require("down_block_types", all(stage.shortcut for stage in down), "folding stages, for a single file")
    config.require("decoder_spatio_temporal_scaling", all(s.resamples for s in up), "all true, for a single file")
    encoder: list[Any] = []
    for stage in down:
        widening = {"multiplier": stage.out_width // stage.in_width}
        encoder += [_group(stage.depth), [f"{_RESAMPLERS[stage.factors]}_res", widening]]
    decoder: list[Any] = []
    for stage in reversed(up):  # Its blocks are listed from the pixels inwards.
        options = {"residual": stage.shortcut, "multiplier": stage.narrowing}
        decoder += [_group(stage.depth), [_RESAMPLERS[stage.factors], options]]
    return {
        **checkpoints.FIXED_FIELDS,
        **{name: config[name] for name in ("in_channels", "out_channels", "latent_channels", "patch_size")},
        "encoder_blocks": [*encoder, _group(config.layers_per_block[-1])],
        "decoder_blocks": [*decoder, _group(config.decoder_layers_per_block[-1])],
        "scaling_factor": config.scaling_factor,
        "causal_decoder": config.decoder_causal,
        "timestep_conditioning": config.timestep_conditioning,
        **_padding(config),
    }


def _group(depth: int) -> list[Any]:
    return ["res_x", {"num_layers": depth}]


def _padding(config: Config) -> dict[str, str]:
    """Returns the fields for padding. ComfyUI has one for both halves; without it, only the decoder reflects."""
    encoder, decoder = (config.get(name, "zeros") for name in PADDING_FIELDS)
    if encoder == decoder:
        return {"spatial_padding_mode": encoder}
    config.require(PADDING_FIELDS[1], (encoder, decoder) == ("zeros", "reflect"), "the encoder's, for a single file")
    return dict(zip(PADDING_FIELDS, (encoder, decoder), strict=True))


LTX_VIDEO = Family(
    name="ltx-video",
    networks=ltx_video,
    class_name="AutoencoderKLLTXVideo",
    defaults=LTX_VIDEO_DEFAULTS,
    types=TYPES,
    fixed=FIXED,
    match=functools.partial(checkpoints.match, ltx_2=False),
    unsupported_variants={
        r"per_channel_scale": "the VAE of LTX-Video 0.9.1, whose decoder adds noise",
        r"^encoder\.down_blocks\.\d+\.conv1\.conv\.": (
            "the VAE of LTX-Video 0.9.0 with the authors' names (its diffusers folder does load)"
        ),
    },
    unused=frozenset(
        f"per_channel_statistics.{name}" for name in ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")
    ),
    rename=checkpoints.authors_names,
    infer=checkpoints.infer_ltx_video,
    paths=(
        *BLOCK_PATHS,
        wrapped_convs(r"upsamplers\.0(?:\.widened)?\.conv", r"downsamplers\.0(?:\.conv)?"),
        (r"\.widened(?=\.)", ""),
        (r"\.conv_shortcut\.norm3\.", ".norm3."),
        (r"^(timestep_scale_multiplier)$", r"decoder.\1"),
        (r"\.norm_out(\.block)?(?=\.)", ""),
        (r"\.(linear_\d)\.", r".time_embedder.timestep_embedder.\1."),
    ),
    interop=Interop(comfyui="normalized", single_file=_single_file),
    parity_options=lambda config: {"timestep": _AUTHORS_TIMESTEP} if config.timestep_conditioning else {},
    tiles=lambda config: Tiles(512, 448),
)
LTX_2 = dataclasses.replace(
    LTX_VIDEO,
    name="ltx-2",
    class_name="AutoencoderKLLTX2Video",
    defaults=LTX_2_DEFAULTS,
    match=functools.partial(checkpoints.match, ltx_2=True),
    infer=checkpoints.infer_ltx_2,
    paths=(*LTX_VIDEO.paths, (r"\.conv_shortcut\.conv\.", ".conv_shortcut.")),
)
FAMILIES = (LTX_VIDEO, LTX_2)
