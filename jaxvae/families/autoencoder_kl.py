"""AutoencoderKL: the image VAE of Stable Diffusion 1.5, SDXL, Stable Diffusion 3 and FLUX.1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.families.common import sd_checkpoints, sd_networks
from jaxvae.families.common.blocks import halving_conv, picture_conv
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields
from jaxvae.families.common.family import Family, Match, Networks, Scaling, scale_from_std, usual_spec
from jaxvae.families.common.interop import Interop, Musubi, SingleFile
from jaxvae.families.common.sd_networks import Stages
from jaxvae.nn import Attention, Chain, Conv, GroupNorm
from jaxvae.runtime.config import Config
from jaxvae.runtime.tiles import Tiles

_DOWN, _UP = "DownEncoderBlock2D", "UpDecoderBlock2D"
_RELEASES = {
    "sd1.5": Scaling(4, {"scaling_factor": 0.18215}, tiles={"sample_size": 512}),
    "sdxl": Scaling(4, {"scaling_factor": 0.13025}, tiles={"sample_size": 1024}),
    "sd3": Scaling(16, {"scaling_factor": 1.5305, "shift_factor": 0.0609}, tiles={"sample_size": 1024}),
    "flux.1": Scaling(16, {"scaling_factor": 0.3611, "shift_factor": 0.1159}, tiles={"sample_size": 1024}),
}
_UNKNOWN_SAMPLE_SIZE = 0
"""diffusers builds a model with this size and fails if it is asked to tile. With None, it could not build one."""

# Which release a file belongs to: by how the metadata's `modelspec.architecture` begins; by a name that only the
# all-in-one files of that release's models have; and by the width of the text that a U-Net in it attends to.
_RELEASE_BY_METADATA = {
    "flux.1": "flux.1",
    "stable-diffusion-xl": "sdxl",
    "stable-diffusion-v1": "sd1.5",
    "stable-diffusion-v2": "sd1.5",
    "stable-diffusion-v3": "sd3",
}
_RELEASE_BY_OTHER_TENSOR = {
    "double_blocks.": "flux.1",
    "double_stream_blocks.": "flux.1",  # HiDream
    "cap_embedder.": "flux.1",  # Lumina 2 and Z-Image
    "joint_blocks.": "sd3",
    "double_layers.": "sdxl",  # AuraFlow
    "conditioner.embedders.1.model.": "sdxl",
    "cond_stage_model.": "sd1.5",
}
_RELEASE_BY_TEXT_WIDTH = {768: "sd1.5", 1024: "sd1.5", 1280: "sdxl", 2048: "sdxl"}


def autoencoder_kl(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds the image autoencoder of Stable Diffusion and FLUX."""
    sd_networks.check(config, _DOWN, _UP, attention=True)
    groups, deepest = config.norm_num_groups, config.block_out_channels[-1]
    blocks = sd_networks.group_normed(config, picture_conv(rngs))

    def attention(width: int, wanted: bool) -> Attention | None:
        return Attention(width, GroupNorm(width, groups), fused_qkv=False, rngs=rngs) if wanted else None

    def downsampler(stage: int, width: int) -> Chain:
        return Chain(conv=halving_conv(width, rngs))

    def upsampler(stage: int, width: int) -> Chain:
        return Chain(conv=Conv(width, width, (3, 3), upsample=True, rngs=rngs))

    down = Stages(downsampler, lambda stage, width: attention(width, config.down_block_types[stage] != _DOWN))
    up = Stages(upsampler, lambda stage, width: attention(width, config.up_block_types[stage] != _UP))
    middle = attention(deepest, config.mid_block_add_attention)
    encoder = sd_networks.encoder(config, blocks, down, middle, quant=config.use_quant_conv)
    widths = config.get("decoder_block_out_channels") or config.block_out_channels
    middle = attention(widths[-1], config.mid_block_add_attention)
    decoder_config = Config({**config, "block_out_channels": widths})
    decoder = sd_networks.decoder(decoder_config, blocks, up, middle, quant=config.use_post_quant_conv)
    spec = usual_spec(config, 2 ** (len(config.block_out_channels) - 1), None, shift=config.get("shift_factor") or 0.0)
    if None not in (config.get("latents_mean"), config.get("latents_std"), spec.scale):
        scale = scale_from_std(config.latents_std, config.scaling_factor)
        spec = dataclasses.replace(spec, shift=config.latents_mean, scale=scale)
    return Networks(spec, encoder, decoder)


def _unread_scaling(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the fields that go unread. Means and deviations count only as a pair, and then replace the shift."""
    statistics = ("latents_mean", "latents_std")
    return statistics if any(config.get(name) is None for name in statistics) else ("shift_factor",)


def _match(info: CheckpointInfo) -> Match:
    fits = info.has_name(sd_checkpoints.GROUP_NORM) and not info.has_name(sd_checkpoints.WRAPPED_CONV)
    return Match.LIKELY if fits else Match.NO


def _infer(info: CheckpointInfo) -> Fields:
    config = sd_checkpoints.infer_group_normed_stages(info, "", _DOWN, _UP) | sd_checkpoints.infer_quant_convs(info)
    for name, stages in (("down_block_types", "encoder.down_blocks"), ("up_block_types", "decoder.up_blocks")):
        attending = info.indices(stages + ".{i}.attentions")
        config[name] = [f"Attn{kind}" if i in attending else kind for i, kind in enumerate(config[name])]
    attends = info.has("decoder.mid_block.attentions")
    return config | {"mid_block_add_attention": attends, "sample_size": _UNKNOWN_SAMPLE_SIZE}


def _release(info: CheckpointInfo, config: Fields) -> str | None:
    """Returns the release that the rest of a file shows. Shapes do not tell SD 1.5 from SDXL, nor FLUX.1 from SD3."""
    is_playground = info.file_has("edm_mean")  # It is laid out as SDXL, but scales its latents otherwise.
    if len(config["block_out_channels"]) != 4 or is_playground:
        return None
    for name, shape in info.file_shapes.items():
        if ".input_blocks." in name and name.endswith(".attn2.to_k.weight") and len(shape) == 2:
            return _RELEASE_BY_TEXT_WIDTH.get(shape[1])
    for part, release in _RELEASE_BY_OTHER_TENSOR.items():
        if info.file_has(part):
            return release
    stated = info.metadata.get("modelspec.architecture", "").lower()
    return next((release for start, release in _RELEASE_BY_METADATA.items() if stated.startswith(start)), None)


def single_file(config: Config) -> SingleFile:
    """Describes ComfyUI's file. Its network has four stages, or three as for Stable Diffusion's 4x upscaler."""
    stages = 3 if len(config.block_out_channels) == 3 else 4
    settings = sd_checkpoints.comfyui_settings(config) | {
        "down_block_types": (_DOWN,) * stages,
        "up_block_types": (_UP,) * stages,
        "use_quant_conv": config.use_post_quant_conv,
    }
    widths = {"block_out_channels": (128, 256, 512, 512)[:stages]}
    return sd_checkpoints.single_file(config, widths, settings, unit_axes=2)


def _may_be_flux(config: Config) -> bool:
    flux = _RELEASES["flux.1"]
    is_open = config.scaling_factor is None and flux.applies_to(config)
    return is_open or config.scaling_factor == flux.fields["scaling_factor"]


def _tiles(config: Config) -> Tiles | None:
    size = config.sample_size[0] if isinstance(config.sample_size, tuple) else config.sample_size
    return Tiles(size) if size else None


AUTOENCODER_KL = Family(
    name="autoencoder-kl",
    networks=autoencoder_kl,
    class_name="AutoencoderKL",
    defaults={
        "in_channels": 3,
        "out_channels": 3,
        "down_block_types": (_DOWN,),
        "up_block_types": (_UP,),
        "block_out_channels": (64,),
        "layers_per_block": 1,
        "act_fn": "silu",
        "latent_channels": 4,
        "norm_num_groups": sd_checkpoints.GROUPS,
        "sample_size": 32,
        **_RELEASES["sd1.5"].fields,
        "shift_factor": None,
        "latents_mean": None,
        "latents_std": None,
        "force_upcast": True,
        "use_quant_conv": True,
        "use_post_quant_conv": True,
        "mid_block_add_attention": True,
    },
    types={"sample_size": int | list[int] | None},
    unread_scaling=_unread_scaling,
    match=_match,
    unsupported_variants={
        r"time_stack|temporal_res_block": "Stable Video Diffusion's temporal VAE",
        r"^quantize\.": "a vector-quantised autoencoder",
    },
    unused=sd_checkpoints.FUSED_COPIES,
    rename=sd_checkpoints.authors_and_legacy_names,
    infer=_infer,
    paths=sd_checkpoints.PATHS,
    ranks=((sd_checkpoints.PROJECTIONS, 2),),
    releases=_RELEASES,
    release=_release,
    interop=Interop(
        comfyui="raw",
        musubi=(Musubi("z_image", "zi", "raw", fits=_may_be_flux), Musubi("flux_kontext", "fk", "normalized")),
        single_file=single_file,
    ),
    suits_bfloat16=lambda config: not config.force_upcast,
    tiles=_tiles,
)
FAMILIES = (AUTOENCODER_KL,)
