"""TAEHV's files, which have the author's names and no config."""

import dataclasses
import math

from jaxvae.families.common.evidence import Evidence, Fields, exact_ratio
from jaxvae.families.common.exchange import ComfyUINetwork, SingleFile
from jaxvae.families.common.names import Substitutions, Table
from jaxvae.families.common.record import Match
from jaxvae.families.tiny import lighttae, parts
from jaxvae.families.tiny.taehv import COLOURS
from jaxvae.runtime.config import Config

LANDMARK = r"(en|de)coder\.\d+\.conv\.weight"
"""A 1x1 convolution that pools or grows time."""

PATHS: Substitutions = (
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


def match(evidence: Evidence) -> Match:
    """A file that has a LightTAE's shapes is the author's only if its name says so."""
    if not _fits(evidence):
        return Match.NO
    if evidence.is_named(_LIGHT_NAME):
        return Match.POSSIBLE
    if evidence.is_named(_AUTHORS_NAME):
        return Match.EVIDENT
    return Match.POSSIBLE if match_lighttae(evidence) and _has_published_widths(infer(evidence)) else Match.LIKELY


def match_lighttae(evidence: Evidence) -> Match:
    """LightX2V's own code tells these weights from the author's by the file's name too."""
    config = infer(evidence) if _fits(evidence) else {}
    if config.get("super_decoder") or _latent_space(config) not in lighttae.RELEASES:
        return Match.NO
    return Match.EVIDENT if evidence.is_named(_LIGHT_NAME) else Match.POSSIBLE


def match_taeh3(evidence: Evidence) -> Match:
    """No other has 24 latent channels."""
    if not _fits(evidence):
        return Match.NO
    return Match.CERTAIN if infer(evidence).get("latent_channels") == 24 else Match.NO


def infer(evidence: Evidence) -> Fields:
    pools, grows = (evidence.indices(half + ".{i}.conv.weight") for half in ("encoder", "decoder"))
    half, stages = ("decoder", grows) if grows else ("encoder", pools)
    return {
        "blocks_per_stage": len(evidence.indices(half + ".{i}.conv.0")) // max(len(stages), 1),
        **(_encoder(evidence, pools) if pools else {"encoder_time_factors": []}),
        **(_decoder(evidence, grows) if grows else {"decoder_time_factors": []}),
    }


def infer_lighttae(evidence: Evidence) -> Fields:
    config = infer(evidence)
    return config | lighttae.RELEASES[_latent_space(config)]


def release(evidence: Evidence, config: Fields) -> str | None:
    """Only its file's name tells CogVideoX's from Wan's and HunyuanVideo's, in the author's code too."""
    return "taecvx" if evidence.is_named("taecvx") else None


def single_file(config: Config) -> SingleFile:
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

    network = dataclasses.replace(_comfyui_network(config), refusal=refusal)
    # With 16 latent channels, ComfyUI takes float16 for the author's weights and any other dtype for LightTAE's.
    return SingleFile(Table(), dataclasses.replace(network, dtypes=("float16",)) if channels == 16 else network)


def single_file_lighttae(config: Config) -> SingleFile:
    """Describes LightTAE in ComfyUI, which picks the activation and the range of pixels by the latent channels."""
    network, channels = _comfyui_network(config), config.latent_channels
    settings = {**network.settings, "act_fn": "leaky_relu" if channels == 32 else "relu"}
    settings["unit_range_pixels"] = channels != 32
    dtypes = ("float32", "bfloat16") if channels == 16 else network.dtypes
    return SingleFile(Table(), ComfyUINetwork(network.widths, settings, dtypes))


def _comfyui_network(config: Config) -> ComfyUINetwork:
    is_ltx = config.latent_channels == 128
    patch = 4 if is_ltx else 2 if config.latent_channels in (24, 32, 48) else 1
    down, up = ((2, 2, 2), (2, 2, 2)) if is_ltx else ((2, 2, 1), (1, 2, 2))
    return ComfyUINetwork(
        {**PUBLISHED_WIDTHS, "patch_size": patch}, {"encoder_time_factors": down, "decoder_time_factors": up}
    )


def _fits(evidence: Evidence) -> bool:
    return evidence.mentions(r"^(en|de)coder\.\d+\.conv\.0\.weight") and evidence.mentions(f"^{LANDMARK}$")


def _latent_space(config: Fields) -> tuple[int, int]:
    return config.get("latent_channels", 0), config.get("patch_size", 0)


def _has_published_widths(config: Fields) -> bool:
    """A half that the file lacks has no widths to compare."""
    return Config({name: config.get(name, value) for name, value in PUBLISHED_WIDTHS.items()}) == PUBLISHED_WIDTHS


def _encoder(evidence: Evidence, pools: list[int]) -> Fields:
    width, last = evidence.outputs("encoder.0"), evidence.indices("encoder.{i}")[-1]
    joined = [evidence.inputs(f"encoder.{i}.conv") for i in pools]
    return {
        "patch_size": math.isqrt(evidence.inputs("encoder.0") // COLOURS),
        "latent_channels": evidence.outputs(f"encoder.{last}"),
        "encoder_width": width,
        "encoder_time_factors": [exact_ratio(each, width, "a time pool's input", "its output") for each in joined],
    }


def _decoder(evidence: Evidence, grows: list[int]) -> Fields:
    convs = evidence.indices("decoder.{i}.weight") or [0]
    is_super = evidence.has("decoder.0")  # In the other decoder, the first layer is a clamp.
    sides = [(evidence.outputs(f"decoder.{i}.conv"), evidence.inputs(f"decoder.{i}.conv")) for i in grows]
    return {
        "patch_size": math.isqrt(evidence.outputs(f"decoder.{convs[-1]}") // COLOURS),
        "latent_channels": evidence.inputs(f"decoder.{convs[0]}"),
        "super_decoder": is_super,
        "decoder_widths": [evidence.inputs(f"decoder.{i}") for i in convs[1:]],
        "decoder_time_factors": [exact_ratio(*pair, "a time growth's output", "its input") for pair in sides],
    }
