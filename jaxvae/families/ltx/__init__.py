"""LTX-Video and LTX-2."""

import dataclasses

from jaxvae.families.common.blocks import BLOCK_PATHS, wrapped_convs
from jaxvae.families.common.record import Family
from jaxvae.families.ltx import _config, _exchange, _files, _infer
from jaxvae.families.ltx.network import ltx_video
from jaxvae.runtime.tiles import Tiles

_AUTHORS_TIMESTEP = 0.05

LTX_VIDEO = Family(
    name="ltx-video",
    networks=ltx_video,
    class_name="AutoencoderKLLTXVideo",
    defaults=_config.LTX_VIDEO,
    types=_config.TYPES,
    fixed=_config.FIXED,
    match=_files.match_ltx_video,
    refusals={
        r"per_channel_scale": "the VAE of LTX-Video 0.9.1, whose decoder adds noise",
        r"^encoder\.down_blocks\.\d+\.conv1\.conv\.": (
            "the VAE of LTX-Video 0.9.0 with the authors' names (its diffusers folder does load)"
        ),
    },
    unused=frozenset(
        f"per_channel_statistics.{name}" for name in ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")
    ),
    rename=_files.authors_names,
    infer=_infer.infer_ltx_video,
    paths=(
        *BLOCK_PATHS,
        wrapped_convs(r"upsamplers\.0(?:\.widened)?\.conv", r"downsamplers\.0(?:\.conv)?"),
        (r"\.widened(?=\.)", ""),
        (r"\.conv_shortcut\.norm3\.", ".norm3."),
        (r"^(timestep_scale_multiplier)$", r"decoder.\1"),
        (r"\.norm_out(\.block)?(?=\.)", ""),
        (r"\.(linear_\d)\.", r".time_embedder.timestep_embedder.\1."),
    ),
    exchange=_exchange.LTX,
    trial_options=lambda config: {"timestep": _AUTHORS_TIMESTEP} if config.timestep_conditioning else {},
    tiles=lambda config: Tiles(512, 448),
)
LTX_2 = dataclasses.replace(
    LTX_VIDEO,
    name="ltx-2",
    class_name="AutoencoderKLLTX2Video",
    defaults=_config.LTX_2,
    match=_files.match_ltx_2,
    infer=_infer.infer_ltx_2,
    paths=(*LTX_VIDEO.paths, (r"\.conv_shortcut\.conv\.", ".conv_shortcut.")),
)
FAMILIES = (LTX_VIDEO, LTX_2)
