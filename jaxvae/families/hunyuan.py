"""HunyuanVideo: causal convolutions and attention, between norms that span the whole clip."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.families.common import sd_checkpoints, sd_networks
from jaxvae.families.common.blocks import wrapped_convs
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields
from jaxvae.families.common.family import Family, Match, Networks, Scaling, usual_spec
from jaxvae.families.common.interop import Interop, Musubi, SingleFile
from jaxvae.families.common.sd_networks import Stages
from jaxvae.nn import Attention, CausalConv, Chain, GroupNorm, RepeatFrames
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Streaming
from jaxvae.runtime.tiles import Tiles

_DOWN, _UP = "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D"
_AUTHORS_BLOCKS = {"DownEncoderBlockCausal3D": _DOWN, "UpDecoderBlockCausal3D": _UP}
_SCALING = Scaling(16, {"scaling_factor": 0.476986}, encoder={"block_out_channels": (128, 256, 512, 512)})


def hunyuan_video(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds HunyuanVideo's autoencoder."""
    sd_networks.check(config, _DOWN, _UP)
    config.require("spatial_compression_ratio", config.spatial_compression_ratio >= 1, "ratios of 1 or more")
    # The first stages halve space, and the two before the last halve time, as far as there are such stages.
    stages = len(config.block_out_channels)
    in_space = [2 ** (stage + 1) <= config.spatial_compression_ratio for stage in range(stages)]
    in_time = [stages - 3 <= stage < stages - 1 for stage in range(stages)]
    groups, deepest = config.norm_num_groups, config.block_out_channels[-1]

    def conv(*shape: Any, **options: Any) -> CausalConv:
        return CausalConv(*shape, padding_mode="replicate", time_padding_mode="replicate", rngs=rngs, **options)

    def attention() -> Attention | None:
        if not config.mid_block_add_attention:
            return None
        return Attention(deepest, GroupNorm(deepest, groups), causal=True, fused_qkv=False, rngs=rngs)

    def downsampler(stage: int, width: int) -> Chain | None:
        strides = (1 + in_time[stage], 1 + in_space[stage], 1 + in_space[stage])
        return Chain(conv=conv(width, width, 3, strides, padding=1)) if max(strides) > 1 else None

    def upsampler(stage: int, width: int) -> Chain | None:
        if not (in_time[stage] or in_space[stage]):
            return None
        return Chain(time=RepeatFrames() if in_time[stage] else None, conv=conv(width, width, upsample=in_space[stage]))

    blocks = sd_networks.group_normed(config, conv)
    encoder = sd_networks.encoder(config, blocks, Stages(downsampler, last_resamples=True), attention(), quant=True)
    decoder = sd_networks.decoder(config, blocks, Stages(upsampler, last_resamples=True), attention(), quant=True)
    whole = Streaming("its group norms take their statistics over all frames, so early frames depend on late ones")
    spec = usual_spec(config, 2 ** sum(in_space), FrameRatio(2 ** sum(in_time)), encoding=whole, decoding=whole)
    return Networks(spec, encoder, decoder)


def _match(info: CheckpointInfo) -> Match:
    fits = info.has_name(sd_checkpoints.GROUP_NORM) and info.has_name(sd_checkpoints.WRAPPED_CONV)
    return Match.LIKELY if fits else Match.NO


def _infer(info: CheckpointInfo) -> Fields:
    config = sd_checkpoints.infer_group_normed_stages(info, ".conv", _DOWN, _UP)
    return config | {
        "mid_block_add_attention": info.has("decoder.mid_block.attentions"),
        "spatial_compression_ratio": 2 ** len(info.indices("encoder.down_blocks.{i}.downsamplers")),
        **sd_checkpoints.infer_strided_time(config),
    }


def _from_authors_config(stated: Mapping[str, Any]) -> Fields:
    fields = sd_checkpoints.translate_config(stated, {"time_compression_ratio": "temporal_compression_ratio"})
    for name in ("down_block_types", "up_block_types"):
        if isinstance(fields.get(name), list):
            fields[name] = [_AUTHORS_BLOCKS.get(str(block), block) for block in fields[name]]
    return fields


def _single_file(config: Config) -> SingleFile:
    settings = {**sd_checkpoints.comfyui_settings(config), "spatial_compression_ratio": 8}
    return sd_checkpoints.single_file(config, _SCALING.encoder, settings, unit_axes=3)


HUNYUAN_VIDEO = Family(
    name="hunyuan-video",
    networks=hunyuan_video,
    class_name="AutoencoderKLHunyuanVideo",
    defaults={
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 16,
        "down_block_types": (_DOWN,) * 4,
        "up_block_types": (_UP,) * 4,
        **_SCALING.encoder,
        "layers_per_block": 2,
        "act_fn": "silu",
        "norm_num_groups": sd_checkpoints.GROUPS,
        **_SCALING.fields,
        "spatial_compression_ratio": 8,
        "mid_block_add_attention": True,
    },
    fixed={"temporal_compression_ratio": 4},
    authors_configs={"AutoencoderKLCausal3D": _from_authors_config},
    match=_match,
    rename=sd_checkpoints.authors_and_legacy_names,
    infer=_infer,
    paths=(*sd_checkpoints.PATHS, wrapped_convs("conv", "conv_shortcut")),
    ranks=((sd_checkpoints.PROJECTIONS, 2),),
    scaling=_SCALING,
    tiles=lambda config: Tiles(256, 192, frames=16, frame_stride=12),
    interop=Interop(
        comfyui="raw",
        musubi=(
            Musubi("hunyuan_video", "hv", "raw"),
            Musubi("framepack", "fp", "normalized"),
            Musubi("kandinsky5", "k5", "normalized"),
        ),
        single_file=_single_file,
    ),
)
FAMILIES = (HUNYUAN_VIDEO,)
