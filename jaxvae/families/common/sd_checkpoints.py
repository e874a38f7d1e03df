"""The tensor names and shapes that the descendants of Stable Diffusion's VAE share."""

from collections.abc import Mapping
from typing import Any

from jaxvae.families.common.blocks import BLOCK_PATHS
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, Substitutions, Unknown
from jaxvae.families.common.interop import SingleFile
from jaxvae.runtime.config import Config

GROUPS = 32
"""The number of groups in every published model that has group norms."""

GROUP_NORM = r"^decoder\.(conv_)?norm_out\.(weight|bias)|\.norm1\.weight"
"""Matches some tensor's name in a model that has group norms, in any layout."""

WRAPPED_CONV = r"\.conv1\.conv\."
"""Matches some tensor's name in a model whose causal convolutions wrap plain ones."""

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
"""The tensors that diffusers' `fuse_qkv_projections` adds beside the three projections."""

_AUTHORS_TILES = ("sample_size", "sample_tsize")

_GROUP_NORMED_NAMES = RenameTable(
    {"{half}.norm_out": "{half}.conv_norm_out"}, {"norm": "group_norm", "proj_out": "to_out.0"}
)


def authors_names(info: CheckpointInfo, *, reverse_decoder: bool = True) -> RenameTable:
    """Returns the table for the original Stable Diffusion's layout, which numbers decoder stages from the pixels."""
    return _authors_names(len(info.indices("decoder.up.{i}")), reverse_decoder)


def _authors_names(stages: int, reverse_decoder: bool) -> RenameTable:
    blocks = {
        "encoder.down.{i}.block.{j}": "encoder.down_blocks.{i}.resnets.{j}",
        "encoder.down.{i}.downsample": "encoder.down_blocks.{i}.downsamplers.0",
        "{half}.mid.block_1": "{half}.mid_block.resnets.0",
        "{half}.mid.attn_1": "{half}.mid_block.attentions.0",
        "{half}.mid.block_2": "{half}.mid_block.resnets.1",
    }
    for i in range(stages):
        old, new = f"decoder.up.{i}", f"decoder.up_blocks.{stages - 1 - i if reverse_decoder else i}"
        blocks |= {old + ".block.{j}": new + ".resnets.{j}", f"{old}.upsample": f"{new}.upsamplers.0"}
    return RenameTable(blocks, {"nin_shortcut": "conv_shortcut", "q": "to_q", "k": "to_k", "v": "to_v"})


def authors_and_legacy_names(info: CheckpointInfo) -> RenameTable:
    """Adds diffusers' old layout to `authors_names`, for the classes whose attention is diffusers' general one."""
    attention = "{half}.mid_block.attentions.0"
    layers = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
    return authors_names(info) | _GROUP_NORMED_NAMES | RenameTable({attention: attention}, layers)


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
    config: Config, widths: Mapping[str, Any], settings: Fields, *, unit_axes: int, reverse_decoder: bool = True
) -> SingleFile:
    """Describes a file in the authors' layout, where attention's projections are kernels with `unit_axes` more axes."""
    names = _authors_names(len(config.block_out_channels), reverse_decoder) | _GROUP_NORMED_NAMES
    return SingleFile(widths, settings, names=names.inverted(), unit_axes={PROJECTIONS: unit_axes})


def stage_widths(info: CheckpointInfo, conv: str) -> list[int]:
    stages = range(info.count("encoder.down_blocks"))
    return [info.outputs(f"encoder.down_blocks.{i}.resnets.0.{conv}") for i in stages]


def infer_stages(info: CheckpointInfo, suffix: str) -> Fields:
    """Returns the fields for widths and depths. A causal convolution's name has the `suffix` ".conv"."""
    return {
        "in_channels": info.inputs(f"encoder.conv_in{suffix}"),
        "out_channels": info.outputs(f"decoder.conv_out{suffix}"),
        "latent_channels": info.inputs(f"decoder.conv_in{suffix}"),
        "block_out_channels": stage_widths(info, f"conv1{suffix}"),
        "layers_per_block": info.count("encoder.down_blocks.0.resnets"),
        "scaling_factor": None,
    }


def infer_group_normed_stages(info: CheckpointInfo, suffix: str, down_block: str, up_block: str) -> Fields:
    config = infer_stages(info, suffix)
    widths = config["block_out_channels"]
    kinds = {"down_block_types": [down_block] * len(widths), "up_block_types": [up_block] * len(widths)}
    return config | kinds | {"norm_num_groups": infer_groups(widths)}


def infer_groups(widths: list[int]) -> int | Unknown:
    odd = Unknown(f"the widths {widths} do not divide into the usual {GROUPS} groups")
    return odd if any(width % GROUPS for width in widths) else GROUPS


def infer_quant_convs(info: CheckpointInfo) -> Fields:
    return {"use_quant_conv": info.has("quant_conv"), "use_post_quant_conv": info.has("post_quant_conv")}


def infer_strided_time(config: Fields) -> Fields:
    """Leaves the ratio in time as published, if the model has the published four stages. Shapes do not show it."""
    stages = len(config["block_out_channels"])
    unknown = Unknown(f"the model has {stages} stages, not the usual 4")
    return {} if stages == 4 else {"temporal_compression_ratio": unknown}


def translate_config(stated: Mapping[str, Any], renamed: Mapping[str, str]) -> Fields:
    """Returns the fields of an authors' config under diffusers' names. Unknown ones stay, and are refused later."""
    kept = {name: value for name, value in stated.items() if value is not None and name not in _AUTHORS_TILES}
    return {renamed.get(name, name): value for name, value in kept.items() if not name.startswith("_")}
