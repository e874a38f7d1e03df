"""TAEHV's files, which have the author's names and no config."""

import math

from jaxvae.families.common.evidence import Evidence, Fields, exact_ratio
from jaxvae.families.common.names import Substitutions
from jaxvae.families.common.record import Match
from jaxvae.families.tiny import parts
from jaxvae.families.tiny.taehv import COLOURS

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


def match(evidence: Evidence) -> Match:
    has_blocks = evidence.mentions(r"^(en|de)coder\.\d+\.conv\.0\.weight")
    return Match.LIKELY if has_blocks and evidence.mentions(f"^{LANDMARK}$") else Match.NO


def match_taeh3(evidence: Evidence) -> Match:
    """No other has 24 latent channels."""
    if not match(evidence):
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


def release(evidence: Evidence, config: Fields) -> str | None:
    """Only its file's name tells CogVideoX's from Wan's and HunyuanVideo's, in the author's code too."""
    return "taecvx" if "taecvx" in evidence.filename else None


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
