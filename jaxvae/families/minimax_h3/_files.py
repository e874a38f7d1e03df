"""MiniMax-H3's tensors as its authors and ComfyUI keep them, and the config that their shapes imply."""

import numpy as np

from jaxvae.families.common import ladder_files
from jaxvae.families.common.evidence import Evidence, Fields, Unknown, exact_ratio
from jaxvae.families.common.names import Rows, Table
from jaxvae.families.common.record import Match

HEAD_WIDTH = 64
TIME_FACTORS = (1, 2, 2, 1, 1, 1)
"""Of the published model. Neither leaves a trace in shapes."""

_BLOCK = "decoder.transformer_blocks.{i}"


def match(evidence: Evidence) -> Match:
    return Match.CERTAIN if "decoder.register_tokens" in evidence.shapes else Match.NO


def authors_names(evidence: Evidence) -> Table:
    ladder = ladder_files.authors_names(evidence)
    blocks = {"decoder.x_embedder": "decoder.proj_in", _BLOCK: _BLOCK}
    layers = {"attn.to_out.0": "attn.to_out.0", "attn.to_out": "attn.to_out.0", "ff.w2": "ff.net.2"}
    return Table({**ladder.blocks, **blocks}, {**ladder.layers, **layers})


def rows(evidence: Evidence, config: Fields) -> dict[str, Rows]:
    """The authors keep each head's query, key and value together, and the gate before what it gates."""
    found, head_width = {}, config["decoder_attention_head_dim"]
    for name, shape in evidence.shapes.items():
        if ".attn.to_qkv." in name and shape:
            roles = np.arange(shape[0]) // head_width % 3
            for i, role in enumerate("qkv"):
                found[name.replace("to_qkv", f"to_{role}")] = Rows(name, np.flatnonzero(roles == i))
        elif ".ff.w1." in name and shape:
            found[name.replace("w1", "net.0.proj")] = Rows(name, np.roll(np.arange(shape[0]), shape[0] // 2))
    return found


def infer(evidence: Evidence) -> Fields:
    widths = ladder_files.stage_widths(evidence, "conv1")
    halving = evidence.indices("encoder.down_blocks.{i}.downsamplers")
    width, hidden = evidence.outputs("decoder.proj_in"), evidence.inputs(f"{_BLOCK.format(i=0)}.ff.net.2")
    odd_widths = Unknown(f"the widths {widths} do not divide into the usual {ladder_files.GROUPS} groups")
    odd_width = Unknown(f"the width {width} does not divide into the usual heads of {HEAD_WIDTH}")
    odd_stages = Unknown(f"the model has {len(widths)} stages, not the usual {len(TIME_FACTORS)}")
    return {
        "in_channels": evidence.inputs("encoder.conv_in"),
        "latent_channels": evidence.inputs("decoder.proj_in"),
        "block_out_channels": widths,
        "layers_per_block": evidence.count("encoder.down_blocks.0.resnets"),
        "spatial_downsample_factors": [1 + (i in halving) for i in range(len(widths))],
        "temporal_downsample_factors": list(TIME_FACTORS) if len(widths) == len(TIME_FACTORS) else odd_stages,
        "norm_num_groups": odd_widths if any(each % ladder_files.GROUPS for each in widths) else ladder_files.GROUPS,
        "decoder_num_layers": evidence.count("decoder.transformer_blocks"),
        "decoder_num_attention_heads": odd_width if width % HEAD_WIDTH else width // HEAD_WIDTH,
        "decoder_attention_head_dim": odd_width if width % HEAD_WIDTH else HEAD_WIDTH,
        "decoder_num_register_tokens": int(np.prod(evidence.shapes["decoder.register_tokens"])) // width,
        "decoder_ffn_mult": exact_ratio(hidden, width, "the feed-forward width", "the transformer's"),
        "latents_mean": None,
        "latents_std": None,
    }
