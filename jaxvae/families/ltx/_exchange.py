"""LTX in ComfyUI, which takes the authors' names, and builds the network from a config in the file's metadata."""

import json
from typing import Any

from jaxvae.families.common.exchange import ComfyUINetwork, Exchange, SingleFile
from jaxvae.families.common.names import Rules, Table
from jaxvae.families.ltx._config import FACTORS, PADDING_FIELDS, stages
from jaxvae.families.ltx._files import FIXED_FIELDS
from jaxvae.runtime.config import Config

_RESAMPLERS = {
    FACTORS["spatial"]: "compress_space",
    FACTORS["temporal"]: "compress_time",
    FACTORS["spatiotemporal"]: "compress_all",
}


def _single_file(config: Config) -> SingleFile:
    innermost = 2 * len(stages(config)[0])
    blocks: Rules = {
        "latents_mean": "per_channel_statistics.mean-of-means",
        "latents_std": "per_channel_statistics.std-of-means",
        "encoder.down_blocks.{i}.downsamplers.0": lambda i: f"encoder.down_blocks.{2 * i + 1}",
        "encoder.down_blocks.{i}": lambda i: f"encoder.down_blocks.{2 * i}",
        "encoder.mid_block": f"encoder.down_blocks.{innermost}",
        "decoder.mid_block": "decoder.up_blocks.0",
        "decoder.up_blocks.{i}.upsamplers.0": lambda i: f"decoder.up_blocks.{2 * i + 1}",
        "decoder.up_blocks.{i}": lambda i: f"decoder.up_blocks.{2 * i + 2}",
        "decoder.time_embedder": "decoder.last_time_embedder",
        "decoder.scale_shift_table": "decoder.last_scale_shift_table",
    }
    metadata = {"config": json.dumps({"vae": _authors_config(config)})}
    # It reads the blocks from the metadata, but scales latents by the stored statistics alone.
    network = ComfyUINetwork({"latent_channels": 128}, {"scaling_factor": 1.0})
    return SingleFile(Table(blocks, {"resnets": "res_blocks"}), network, metadata=metadata)


def _authors_config(config: Config) -> dict[str, Any]:
    down, up = stages(config)
    config.require("down_block_types", all(stage.shortcut for stage in down), "folding stages, for a single file")
    config.require("decoder_spatio_temporal_scaling", all(s.resamples for s in up), "all true, for a single file")
    encoder: list[Any] = []
    for stage in down:
        widening = {"multiplier": stage.after // stage.before}
        encoder += [_group(stage.depth), [f"{_RESAMPLERS[stage.factors]}_res", widening]]
    decoder: list[Any] = []
    for stage in reversed(up):  # Its blocks are listed from the pixels inwards.
        options = {"residual": stage.shortcut, "multiplier": stage.narrowing}
        decoder += [_group(stage.depth), [_RESAMPLERS[stage.factors], options]]
    return {
        **FIXED_FIELDS,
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
    """ComfyUI has one field for both halves. Without it, the encoder pads with zeros and the decoder reflects."""
    encoder, decoder = (config.get(name, "zeros") for name in PADDING_FIELDS)
    if encoder == decoder:
        return {"spatial_padding_mode": encoder}
    config.require(PADDING_FIELDS[1], (encoder, decoder) == ("zeros", "reflect"), "the encoder's, for a single file")
    return dict(zip(PADDING_FIELDS, (encoder, decoder), strict=True))


LTX = Exchange(comfyui="normalized", single_file=_single_file)
