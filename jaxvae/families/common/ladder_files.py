"""The tensor names and shapes that the descendants of Stable Diffusion's VAE share."""

from collections.abc import Mapping
from typing import Any

from jaxvae.families.common.blocks import BLOCK_PATHS
from jaxvae.families.common.evidence import Evidence, Fields, Unknown
from jaxvae.families.common.exchange import ComfyUINetwork, SingleFile
from jaxvae.families.common.names import Rules, Substitutions, Table

GROUPS = 32
"""In every published model that has group norms."""

GROUP_NORM = r"^decoder\.(conv_)?norm_out\.(weight|bias)|\.norm1\.weight"
"""Found in the names of a model that has them, in any layout."""

WRAPPED_CONV = r"\.conv1\.conv\."
"""Found where a causal convolution wraps a plain one."""

PATHS: Substitutions = (
    *BLOCK_PATHS,
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.norm\.", ".group_norm."),
    (r"\.proj\.", ".to_out.0."),
)
PROJECTIONS = r"\.(to_[qkv]|to_out\.0|proj_out)\.weight$"

FUSED_COPIES = frozenset(
    f"{half}.mid_block.attentions.0.to_qkv.{last}" for half in ("encoder", "decoder") for last in ("weight", "bias")
)
"""What diffusers' `fuse_qkv_projections` adds beside the three projections."""

_AUTHORS_TILES = ("sample_size", "sample_tsize")


def authors_names(evidence: Evidence, *, reverse_decoder: bool = True) -> Table:
    """The layout of the original Stable Diffusion, which numbers the decoder's stages from the pixels inwards."""
    last = len(evidence.indices("decoder.up.{i}")) - 1

    def up(i: int) -> str:
        return f"decoder.up_blocks.{last - i if reverse_decoder else i}"

    blocks: Rules = {
        "encoder.down.{i}.block.{j}": "encoder.down_blocks.{i}.resnets.{j}",
        "encoder.down.{i}.downsample": "encoder.down_blocks.{i}.downsamplers.0",
        "{half}.mid.block_1": "{half}.mid_block.resnets.0",
        "{half}.mid.attn_1": "{half}.mid_block.attentions.0",
        "{half}.mid.block_2": "{half}.mid_block.resnets.1",
        "decoder.up.{i}.block.{j}": lambda i, j: f"{up(i)}.resnets.{j}",
        "decoder.up.{i}.upsample": lambda i: f"{up(i)}.upsamplers.0",
    }
    return Table(blocks, {"nin_shortcut": "conv_shortcut", "q": "to_q", "k": "to_k", "v": "to_v"})


def authors_and_legacy_names(evidence: Evidence) -> Table:
    """That layout and diffusers' old one, for the classes whose attention is diffusers' general one."""
    table = authors_names(evidence)
    attention = "{half}.mid_block.attentions.0"
    blocks = {"{half}.norm_out": "{half}.conv_norm_out", attention: attention}
    layers = {"norm": "group_norm", "query": "to_q", "key": "to_k", "value": "to_v"}
    layers |= dict.fromkeys(("proj_out", "proj_attn"), "to_out.0")
    return Table({**table.blocks, **blocks}, {**table.layers, **layers})


def comfyui_settings(config: Mapping[str, Any]) -> Fields:
    """Returns the fields that ComfyUI assumes for every network of this kind that has group norms."""
    return {
        "in_channels": 3,
        "out_channels": 3,
        "layers_per_block": 2,
        "act_fn": "swish" if config["act_fn"] == "swish" else "silu",  # Both name the same function.
        "norm_num_groups": GROUPS,
        "mid_block_add_attention": True,
    }


def single_file(
    config: Mapping[str, Any], network: ComfyUINetwork, *, unit_axes: int, reverse_decoder: bool = True
) -> SingleFile:
    """The way back to that layout, in which attention's projections are convolutions, with `unit_axes` more axes."""
    last = len(config["block_out_channels"]) - 1

    def up(i: int) -> str:
        return f"decoder.up.{last - i if reverse_decoder else i}"

    blocks: Rules = {
        "encoder.down_blocks.{i}.resnets.{j}": "encoder.down.{i}.block.{j}",
        "encoder.down_blocks.{i}.downsamplers.0": "encoder.down.{i}.downsample",
        "{half}.mid_block.resnets.{i}": lambda half, i: f"{half}.mid.block_{i + 1}",
        "{half}.mid_block.attentions.0": "{half}.mid.attn_1",
        "decoder.up_blocks.{i}.resnets.{j}": lambda i, j: f"{up(i)}.block.{j}",
        "decoder.up_blocks.{i}.upsamplers.0": lambda i: f"{up(i)}.upsample",
        "{half}.conv_norm_out": "{half}.norm_out",
    }
    layers = {"conv_shortcut": "nin_shortcut", "group_norm": "norm", "to_out.0": "proj_out"}
    names = Table(blocks, layers | {f"to_{part}": part for part in "qkv"})
    return SingleFile(names, network, {PROJECTIONS: unit_axes})


def stage_widths(evidence: Evidence, conv: str) -> list[int]:
    stages = range(evidence.count("encoder.down_blocks"))
    return [evidence.outputs(f"encoder.down_blocks.{i}.resnets.0.{conv}") for i in stages]


def infer_stages(evidence: Evidence, suffix: str) -> Fields:
    """Widths and depths. A causal convolution's name has the `suffix` ".conv"."""
    return {
        "in_channels": evidence.inputs(f"encoder.conv_in{suffix}"),
        "out_channels": evidence.outputs(f"decoder.conv_out{suffix}"),
        "latent_channels": evidence.inputs(f"decoder.conv_in{suffix}"),
        "block_out_channels": stage_widths(evidence, f"conv1{suffix}"),
        "layers_per_block": evidence.count("encoder.down_blocks.0.resnets"),
        "scaling_factor": None,
    }


def infer_group_normed_stages(evidence: Evidence, suffix: str, down_block: str, up_block: str) -> Fields:
    config = infer_stages(evidence, suffix)
    widths = config["block_out_channels"]
    odd = Unknown(f"the widths {widths} do not divide into the usual {GROUPS} groups")
    return config | {
        "down_block_types": [down_block] * len(widths),
        "up_block_types": [up_block] * len(widths),
        "norm_num_groups": odd if any(width % GROUPS for width in widths) else GROUPS,
    }


def infer_quant_convs(evidence: Evidence) -> Fields:
    return {"use_quant_conv": evidence.has("quant_conv"), "use_post_quant_conv": evidence.has("post_quant_conv")}


def infer_strided_time(config: Fields) -> Fields:
    """Strides leave no trace in shapes, so the published ratio holds only for the published number of stages."""
    stages = len(config["block_out_channels"])
    unknown = Unknown(f"the model has {stages} stages, not the usual 4")
    return {} if stages == 4 else {"temporal_compression_ratio": unknown}


def translate_config(stated: Mapping[str, Any], renamed: Mapping[str, str]) -> Fields:
    """The fields of an authors' config, under diffusers' names. Unknown ones pass through, for the model to refuse."""
    kept = {name: value for name, value in stated.items() if value is not None and name not in _AUTHORS_TILES}
    return {renamed.get(name, name): value for name, value in kept.items() if not name.startswith("_")}
