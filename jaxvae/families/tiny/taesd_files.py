"""TAESD's files: diffusers' one, and the author's one for each half, whose names do not say which half it is."""

import itertools

from jaxvae.families.common.evidence import Evidence, Fields
from jaxvae.families.common.names import Table
from jaxvae.families.common.record import Match

_HALF = r"((taesd_)?(en|de)coder\.)?(layers\.)?"
LANDMARK = rf"{_HALF}[1-4]\.conv\.4\.weight"
"""The last convolution of a half's first block."""
_RESAMPLES_TIME = r"\d\.conv\.weight$"
_POOLS = r"\d\.pool\."


def match_taesd(evidence: Evidence) -> Match:
    return Match.LIKELY if _fits(evidence) and not evidence.mentions(_POOLS) else Match.NO


def match_taef2(evidence: Evidence) -> Match:
    return Match.LIKELY if _fits(evidence) and evidence.mentions(_POOLS) else Match.NO


def _fits(evidence: Evidence) -> bool:
    return evidence.mentions(f"^{LANDMARK}") and not evidence.mentions(_RESAMPLES_TIME)


def authors_names(evidence: Evidence) -> Table:
    """The author's decoder counts its clamp as a layer, so its numbers are one higher than diffusers'."""

    def saved(half: str, i: int) -> str:
        return f"{half}.layers.{i - (half == 'decoder')}"

    lone = "encoder" if evidence.mentions(r"^(layers\.)?1\.conv\.") else "decoder"
    halves = {"{half}.{i}": saved, "taesd_{half}.{i}": saved}
    return Table({**halves, "{i}": lambda i: saved(lone, i), "layers": f"{lone}.layers"})


def infer(evidence: Evidence) -> Fields:
    config: Fields = {}
    for half in ("encoder", "decoder"):
        blocks = evidence.indices(half + ".layers.{i}.conv")
        # A stage is a run of blocks whose numbers have no gap.
        runs = itertools.groupby(enumerate(blocks), lambda counted: counted[1] - counted[0])
        stages = [[number for _, number in run] for _, run in runs]
        widths = [evidence.outputs(f"{half}.layers.{stage[0]}.conv.0") for stage in stages]
        config |= {f"num_{half}_blocks": list(map(len, stages)), f"{half}_block_out_channels": widths}
        if blocks:
            ends = evidence.inputs(f"{half}.layers.0"), evidence.outputs(f"{half}.layers.{blocks[-1] + 1}")
            names = ("in_channels", "latent_channels") if half == "encoder" else ("latent_channels", "out_channels")
            config |= dict(zip(names, ends, strict=True))
    return {"in_channels": config.get("out_channels"), "out_channels": config.get("in_channels")} | config
