"""Recognises the tiny autoencoders' files, most of which have their author's names and no config."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, Substitutions, exact_ratio
from jaxvae.families.common.family import Match
from jaxvae.families.common.interop import SingleFile
from jaxvae.families.hunyuan15 import HUNYUAN_VIDEO_15
from jaxvae.families.tiny import parts
from jaxvae.families.tiny.taehv import COLOURS
from jaxvae.families.wan import WAN_2_1, WAN_2_2
from jaxvae.runtime.config import Config

TAEHV_MARKER = r"(en|de)coder\.\d+\.conv\.weight"
"""A 1x1 convolution that pools or grows time."""

TAEHV_PATHS: Substitutions = (
    (r"\.layers_", "."),
    parts.BODY,
    (r"\.pool\.", ".conv."),
    (r"\.depthwise\.", ".conv.0."),
    (r"\.widen\.", ".conv.1."),
    (r"\.narrow\.", ".conv.3."),
)

PUBLISHED_WIDTHS = {
    "blocks_per_stage": 3,
    "encoder_width": 64,
    "decoder_widths": (256, 128, 64, 64),
    "super_decoder": False,
}
_AUTHORS_NAME = r"(?<!light)tae(hv|w2|cvx|os|ltx)"
_LIGHT_NAME = r"light[-_ ]?tae"


def match_taehv(info: CheckpointInfo) -> Match:
    """Matches TAEHV. A file that also has a LightTAE's shapes is the author's only if its name says so."""
    if not _is_taehv(info):
        return Match.NO
    if info.filename_matches(_LIGHT_NAME):
        return Match.POSSIBLE
    if info.filename_matches(_AUTHORS_NAME):
        return Match.HINTED
    return Match.POSSIBLE if match_lighttae(info) and _has_published_widths(infer_taehv(info)) else Match.LIKELY


def match_lighttae(info: CheckpointInfo) -> Match:
    """Matches LightTAE by the file's name, as LightX2V's own code does."""
    config = infer_taehv(info) if _is_taehv(info) else {}
    if config.get("super_decoder") or _latent_space(config) not in LIGHTTAE_RELEASES:
        return Match.NO
    return Match.HINTED if info.filename_matches(_LIGHT_NAME) else Match.POSSIBLE


def match_taeh3(info: CheckpointInfo) -> Match:
    """Matches TAEH3, the only one with 24 latent channels."""
    return Match.CERTAIN if _is_taehv(info) and infer_taehv(info).get("latent_channels") == 24 else Match.NO


def infer_taehv(info: CheckpointInfo) -> Fields:
    pools, grows = (info.indices(half + ".{i}.conv.weight") for half in ("encoder", "decoder"))
    half, stages = ("decoder", grows) if grows else ("encoder", pools)
    return {
        "blocks_per_stage": len(info.indices(half + ".{i}.conv.0")) // max(len(stages), 1),
        **(_infer_encoder(info, pools) if pools else {"encoder_time_factors": []}),
        **(_infer_decoder(info, grows) if grows else {"decoder_time_factors": []}),
    }


def infer_lighttae(info: CheckpointInfo) -> Fields:
    config = infer_taehv(info)
    return config | LIGHTTAE_RELEASES[_latent_space(config)]


def taehv_release(info: CheckpointInfo, config: Fields) -> str | None:
    """Tells CogVideoX's release from Wan's and HunyuanVideo's by the file's name, as the author's code does."""
    return "taecvx" if info.filename_matches("taecvx") else None


def taehv_single_file(config: Config) -> SingleFile:
    """Describes the author's weights in ComfyUI, which takes some of them for LightTAE's."""
    channels = config.latent_channels

    def refusal(filename: str) -> str | None:
        if channels in (32, 48):
            return f"it runs every tiny model that has {channels} latent channels as LightTAE"
        if channels == 16 and (config.get("even_clips_keep_start") or not filename.lower().startswith("taehv")):
            return (
                "it scales the latents of the author's 16-channel weights as HunyuanVideo's, which is wrong for Wan's "
                "and CogVideoX's. If these weights are for HunyuanVideo, begin the file's name with taehv"
            )
        return None

    # With 16 latent channels, ComfyUI takes float16 for the author's weights and any other dtype for LightTAE's.
    return dataclasses.replace(_single_file(config, {}, ("float16",)), refusal=refusal)


def lighttae_single_file(config: Config) -> SingleFile:
    """Describes LightTAE in ComfyUI, which picks the activation and the range of pixels by the latent channels."""
    is_hunyuan15 = config.latent_channels == 32
    settings = {"act_fn": "leaky_relu" if is_hunyuan15 else "relu", "unit_range_pixels": not is_hunyuan15}
    return _single_file(config, settings, ("float32", "bfloat16"))


def _single_file(config: Config, settings: Fields, dtypes_of_16_channels: tuple[str, ...]) -> SingleFile:
    is_ltx = config.latent_channels == 128
    patch = 4 if is_ltx else 2 if config.latent_channels in (24, 32, 48) else 1
    down, up = ((2, 2, 2), (2, 2, 2)) if is_ltx else ((2, 2, 1), (1, 2, 2))
    settings = {"encoder_time_factors": down, "decoder_time_factors": up, **settings}
    file = SingleFile({**PUBLISHED_WIDTHS, "patch_size": patch}, settings)
    return dataclasses.replace(file, dtypes=dtypes_of_16_channels) if config.latent_channels == 16 else file


def _is_taehv(info: CheckpointInfo) -> bool:
    return info.has_name(r"^(en|de)coder\.\d+\.conv\.0\.weight") and info.has_name(f"^{TAEHV_MARKER}$")


def _latent_space(config: Fields) -> tuple[int, int]:
    return config.get("latent_channels", 0), config.get("patch_size", 0)


def _has_published_widths(config: Fields) -> bool:
    """Returns whether the halves that a file holds have the published widths."""
    return Config({name: config.get(name, value) for name, value in PUBLISHED_WIDTHS.items()}) == PUBLISHED_WIDTHS


def _infer_encoder(info: CheckpointInfo, pools: list[int]) -> Fields:
    width, last = info.outputs("encoder.0"), info.indices("encoder.{i}")[-1]
    joined = [info.inputs(f"encoder.{i}.conv") for i in pools]
    return {
        "patch_size": math.isqrt(info.inputs("encoder.0") // COLOURS),
        "latent_channels": info.outputs(f"encoder.{last}"),
        "encoder_width": width,
        "encoder_time_factors": [exact_ratio(each, width, "a time pool's input", "its output") for each in joined],
    }


def _infer_decoder(info: CheckpointInfo, grows: list[int]) -> Fields:
    convs = info.indices("decoder.{i}.weight") or [0]
    is_super = info.has("decoder.0")  # In the other decoder, the first layer is a clamp.
    sides = [(info.outputs(f"decoder.{i}.conv"), info.inputs(f"decoder.{i}.conv")) for i in grows]
    return {
        "patch_size": math.isqrt(info.outputs(f"decoder.{convs[-1]}") // COLOURS),
        "latent_channels": info.inputs(f"decoder.{convs[0]}"),
        "super_decoder": is_super,
        "decoder_widths": [info.inputs(f"decoder.{i}") for i in convs[1:]],
        "decoder_time_factors": [exact_ratio(*pair, "a time growth's output", "its input") for pair in sides],
    }


def _lighttae_fields(scaling: Mapping[str, Any], channels: int, *, act_fn: str, unit_range_pixels: bool) -> Fields:
    unscaled = {"latents_mean": (0.0,) * channels, "latents_std": (1.0,) * channels, "scaling_factor": 1.0}
    return {**unscaled, **scaling, "act_fn": act_fn, "unit_range_pixels": unit_range_pixels}


assert WAN_2_1.scaling and WAN_2_2.scaling and HUNYUAN_VIDEO_15.scaling
LIGHTTAE_RELEASES = {
    (16, 1): _lighttae_fields(WAN_2_1.scaling.fields, 16, act_fn="relu", unit_range_pixels=True),
    (48, 2): _lighttae_fields(WAN_2_2.scaling.fields, 48, act_fn="relu", unit_range_pixels=True),
    (32, 2): _lighttae_fields(HUNYUAN_VIDEO_15.scaling.fields, 32, act_fn="leaky_relu", unit_range_pixels=False),
}
"""Holds the config fields that shapes do not give, for each pair of latent channels and patch size."""


_HALF = r"((taesd_)?(en|de)coder\.)?(layers\.)?"
TAESD_MARKER = rf"{_HALF}[1-4]\.conv\.4\.weight"
"""The last convolution of a half's first block."""


def match_taesd(info: CheckpointInfo, *, has_norms: bool) -> Match:
    fits = info.has_name(f"^{TAESD_MARKER}") and not info.has_name(r"\d\.conv\.weight$")  # That resamples time.
    return Match.LIKELY if fits and info.has_name(r"\d\.pool\.") == has_norms else Match.NO


def taesd_names(info: CheckpointInfo) -> RenameTable:
    """Returns the table for the author's files, one for each half. Their decoder counts its clamp as a layer."""

    def saved(half: str, i: int) -> str:
        return f"{half}.layers.{i - (half == 'decoder')}"

    lone = "encoder" if info.has_name(r"^(layers\.)?1\.conv\.") else "decoder"
    halves = {"{half}.{i}": saved, "taesd_{half}.{i}": saved}
    return RenameTable({**halves, "{i}": lambda i: saved(lone, i), "layers": f"{lone}.layers"})


def infer_taesd(info: CheckpointInfo) -> Fields:
    config: Fields = {}
    for half in ("encoder", "decoder"):
        blocks = info.indices(half + ".layers.{i}.conv")
        # A stage is a run of blocks whose numbers have no gap.
        runs = itertools.groupby(enumerate(blocks), lambda counted: counted[1] - counted[0])
        stages = [[number for _, number in run] for _, run in runs]
        widths = [info.outputs(f"{half}.layers.{stage[0]}.conv.0") for stage in stages]
        config |= {f"num_{half}_blocks": list(map(len, stages)), f"{half}_block_out_channels": widths}
        if blocks:
            ends = info.inputs(f"{half}.layers.0"), info.outputs(f"{half}.layers.{blocks[-1] + 1}")
            names = ("in_channels", "latent_channels") if half == "encoder" else ("latent_channels", "out_channels")
            config |= dict(zip(names, ends, strict=True))
    return {"in_channels": config.get("out_channels"), "out_channels": config.get("in_channels")} | config
