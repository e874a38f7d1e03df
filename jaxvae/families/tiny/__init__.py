"""Ollin Boer Bohan's tiny autoencoders, which were distilled from large ones for previews."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxvae.families.common.family import Family, Scaling
from jaxvae.families.common.interop import Interop
from jaxvae.families.minimax_h3.network import IMAGENET
from jaxvae.families.tiny import checkpoints, parts, taehv, taesd
from jaxvae.runtime.config import Config
from jaxvae.runtime.tiles import Tiles

_AUTHORS_FIELDS = ("even_clips_keep_start", "super_decoder")


def _for_picture_pipelines(config: Config) -> dict[str, Any]:
    return {"config.block_out_channels": config.decoder_block_out_channels or config.encoder_block_out_channels}


def _for_flux2_pipelines(config: Config) -> dict[str, Any]:
    """Adds a batch norm that changes nothing."""
    ones = np.ones(4 * config.latent_channels, np.float32)
    norm = {"bn.running_mean": 0 * ones, "bn.running_var": ones, "config.batch_norm_eps": 0.0}
    return _for_picture_pipelines(config) | norm


def _for_video_pipelines(config: Config) -> dict[str, Any]:
    """Returns the ratios, and a scaling that changes nothing, under the names that the large models' pipelines read."""
    factors = config.encoder_time_factors or config.decoder_time_factors[::-1]
    time, space = math.prod(factors), 2 ** len(factors) * config.patch_size
    ones = np.ones(config.latent_channels, np.float32)
    return {
        **dict.fromkeys(("temporal_compression_ratio", "config.temporal_compression_ratio"), time),
        **dict.fromkeys(("spatial_compression_ratio", "config.spatial_compression_ratio"), space),
        "config.scale_factor_temporal": time,
        "config.scale_factor_spatial": space,
        "temperal_downsample": [factor > 1 for factor in factors],
        "config.block_out_channels": config.decoder_widths,
        "config.z_dim": config.latent_channels,
        "config.scaling_factor": 1.0,
        "config.latents_mean": (0 * ones).tolist(),
        "config.latents_std": ones.tolist(),
        "latents_mean": 0 * ones,
        "latents_std": ones,
        "config.timestep_conditioning": False,
        "config.invert_scale_latents": False,
    }


def _for_raw_latents(config: Config) -> dict[str, Any]:
    """Leaves the large model's scaling, which the config holds, for the pipeline to apply."""
    scaling = ("latents_mean", "latents_std", "scaling_factor")
    return {path: value for path, value in _for_video_pipelines(config).items() if not path.endswith(scaling)}


TAESD = Family(
    name="taesd",
    networks=taesd.taesd,
    class_name="AutoencoderTiny",
    defaults={
        "in_channels": 3,
        "out_channels": 3,
        "encoder_block_out_channels": (64, 64, 64, 64),
        "decoder_block_out_channels": (64, 64, 64, 64),
        "num_encoder_blocks": (1, 3, 3, 3),
        "num_decoder_blocks": (3, 3, 3, 1),
        "latent_channels": 4,
        "scaling_factor": 1.0,
        "shift_factor": 0.0,
        # These play no part in diffusers' `encode` and `decode`.
        "latent_magnitude": 3,
        "latent_shift": 0.5,
        "force_upcast": False,
    },
    types={"latent_magnitude": float},
    fixed={"act_fn": "relu", "upsample_fn": "nearest", "upsampling_scaling_factor": 2},
    ignored=frozenset({"block_out_channels"}),
    marker_tensor=checkpoints.TAESD_MARKER,
    match=functools.partial(checkpoints.match_taesd, has_norms=False),
    unsupported_variants={r"^(encoder\.)?2\.bias$": "the tiny autoencoder for Sana"},
    unused=frozenset({"vae_scale", "vae_shift"}),  # ComfyUI's way to the large model's raw latents
    rename=checkpoints.taesd_names,
    infer=checkpoints.infer_taesd,
    halves_load_alone=True,
    paths=((r"\.layers_", ".layers."), parts.BODY),
    tiles=lambda config: Tiles(512, 448),
    interop=Interop(distilled_on="normalized"),
    pipeline_attributes=_for_picture_pipelines,
)
TAEF2 = dataclasses.replace(
    TAESD,
    name="taef2",
    networks=taesd.taef2,
    class_name="TAEF2",
    in_diffusers=False,
    defaults={**TAESD.defaults, "latent_channels": 32},
    match=functools.partial(checkpoints.match_taesd, has_norms=True),
    interop=Interop(comfyui="normalized", distilled_on="normalized"),
    pipeline_attributes=_for_flux2_pipelines,
)
TAEHV = Family(
    name="taehv",
    networks=taehv.taehv,
    class_name="TAEHV",
    in_diffusers=False,
    defaults={
        "latent_channels": 16,
        "patch_size": 1,
        **checkpoints.PUBLISHED_WIDTHS,
        "encoder_time_factors": (2, 2, 1),
        "decoder_time_factors": (1, 2, 2),
        "even_clips_keep_start": False,
    },
    marker_tensor=checkpoints.TAEHV_MARKER,
    match=checkpoints.match_taehv,
    infer=checkpoints.infer_taehv,
    halves_load_alone=True,
    paths=checkpoints.TAEHV_PATHS,
    flat_taps=((r"\.conv\.0\.weight$", "latest first"), (r"\.conv\.weight$", "earliest first")),
    releases={"taecvx": Scaling(16, {"even_clips_keep_start": True})},
    release=checkpoints.taehv_release,
    interop=Interop(distilled_on="normalized", single_file=checkpoints.taehv_single_file),
    pipeline_attributes=_for_video_pipelines,
)
TAEH3 = dataclasses.replace(
    TAEHV,
    name="taeh3",
    networks=taehv.taeh3,
    class_name="TAEH3",
    defaults={
        **{name: value for name, value in TAEHV.defaults.items() if name != "even_clips_keep_start"},
        "latent_channels": 24,
        "patch_size": 2,
    },
    match=checkpoints.match_taeh3,
    releases={},
    pixel_scale=IMAGENET,
)
LIGHTTAE = dataclasses.replace(
    TAEHV,
    name="lighttae",
    networks=taehv.lighttae,
    class_name="LightTAE",
    defaults={
        **{name: value for name, value in TAEHV.defaults.items() if name not in _AUTHORS_FIELDS},
        **checkpoints.LIGHTTAE_RELEASES[16, 1],
    },
    types={"scaling_factor": float, "latents_mean": list[float], "latents_std": list[float]},
    fixed={"super_decoder": False},
    match=checkpoints.match_lighttae,
    infer=checkpoints.infer_lighttae,
    releases={},
    interop=Interop(comfyui="raw", distilled_on="raw", single_file=checkpoints.lighttae_single_file),
    pipeline_attributes=_for_raw_latents,
)
FAMILIES = (TAESD, TAEF2, TAEHV, TAEH3, LIGHTTAE)
