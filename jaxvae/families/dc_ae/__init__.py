"""DC-AE, the deep compression autoencoder of Sana: pictures at ratios of 32 to 128, and no distribution."""

import numpy as np

from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, RowSelection, Unknown
from jaxvae.families.common.family import Family, Match, Scaling
from jaxvae.families.dc_ae.network import ATTENTIVE, CONVOLUTIONAL, dc_ae
from jaxvae.runtime.tiles import Tiles

_WIDTHS = (128, 256, 512, 512, 1024, 1024)
_SCALES = ((), (), (), (5,), (5,), (5,))
_HEAD_WIDTH = 32  # Every published model has heads of this width.

_AUTHORS_NAMES = RenameTable(
    {
        "encoder.project_in.conv.conv": "encoder.conv_in.conv",
        "encoder.project_in.conv": "encoder.conv_in",
        "encoder.stages.{i}.op_list.{j}": "encoder.down_blocks.{i}.{j}",
        "encoder.project_out.main.op_list.0.conv": "encoder.conv_out",
        "decoder.project_in.main.conv": "decoder.conv_in",
        "decoder.stages.{i}.op_list.{j}": "decoder.up_blocks.{i}.{j}",
        "decoder.project_out.op_list.0": "decoder.norm_out",
        "decoder.project_out.op_list.2.conv.conv": "decoder.conv_out.conv",
        "decoder.project_out.op_list.2.conv": "decoder.conv_out",
    },
    {
        "main.conv.conv": "conv",
        "main.conv": "conv",
        "main.conv1.conv": "conv1",
        "main.conv2.conv": "conv2",
        "main.conv2.norm": "norm",
        "context_module.main.qkv.conv": "attn.to_qkv",
        "context_module.main.aggreg.{i}.0": "attn.to_qkv_multiscale.{i}.proj_in",
        "context_module.main.aggreg.{i}.1": "attn.to_qkv_multiscale.{i}.proj_out",
        "context_module.main.proj.conv": "attn.to_out",
        "context_module.main.proj.norm": "attn.norm_out",
        "local_module.main.inverted_conv.conv": "conv_out.conv_inverted",
        "local_module.main.depth_conv.conv": "conv_out.conv_depth",
        "local_module.main.point_conv.conv": "conv_out.conv_point",
        "local_module.main.point_conv.norm": "conv_out.norm",
    },
)


def _match(info: CheckpointInfo) -> Match:
    blocks = r"^encoder\.(stages\.\d+\.op_list\.|down_blocks\.\d+\.\d+\.(conv1|attn\.to_q)\.weight)"
    return Match.CERTAIN if info.has_name(blocks) else Match.NO


def _rows(info: CheckpointInfo, config: Fields) -> dict[str, RowSelection]:
    """Splits the authors' one projection into diffusers' three."""
    found: dict[str, RowSelection] = {}
    for name, shape in info.shapes.items():
        if name.endswith(".attn.to_qkv.weight") and shape:
            thirds = zip("qkv", np.array_split(np.arange(shape[0]), 3), strict=True)
            found |= {name.replace("to_qkv", f"to_{role}"): RowSelection(name, third) for role, third in thirds}
    return found


def _infer(info: CheckpointInfo) -> Fields:
    """Infers the config. Shapes do not show activations: published models have ReLU with a batch norm, else SiLU."""
    down, up = _stages(info, "encoder.down_blocks"), _stages(info, "decoder.up_blocks")
    config = _infer_half(info, "encoder", down) | _infer_half(info, "decoder", up)
    norms = ("norm", "attn.norm_out")
    batch_normed = [
        any(f"{block}.{norm}.running_mean" in info.shapes for block in blocks for norm in norms) for blocks in up
    ]
    conv_in = "encoder.conv_in" if down[0] else "encoder.conv_in.conv"
    config |= {
        "in_channels": info.inputs(conv_in),
        "latent_channels": info.inputs("decoder.conv_in"),
        "attention_head_dim": _head_width(info),
        "decoder_norm_types": ["batch_norm" if found else "rms_norm" for found in batch_normed],
        "decoder_act_fns": ["relu" if found else "silu" for found in batch_normed],
        "scaling_factor": None,
    }
    if len(down) == len(up) > 1:
        halving = f"encoder.down_blocks.0.{len(down[0])}.conv" if down[0] else conv_in
        doubling = "decoder.up_blocks.0.0.conv" if up[0] else "decoder.conv_out.conv"
        doubled = config["decoder_block_out_channels"][0] if up[0] else config["in_channels"]
        strides = info.outputs(halving) == config["encoder_block_out_channels"][1]
        config["downsample_block_type"] = "conv" if strides else "pixel_unshuffle"
        config["upsample_block_type"] = "interpolate" if info.outputs(doubling) == doubled else "pixel_shuffle"
    return config


def _stages(info: CheckpointInfo, stages: str) -> list[list[str]]:
    """Returns the names of each stage's blocks, less the one that resamples. An empty first stage has no tensors."""
    count = info.count(stages) + (not info.has(f"{stages}.0"))
    members = [[f"{stages}.{i}.{j}" for j in info.indices(f"{stages}.{i}.{{i}}")] for i in range(count)]
    return [[name for name in names if not info.has(f"{name}.conv")] for names in members]


def _infer_half(info: CheckpointInfo, half: str, stages: list[list[str]]) -> Fields:
    firsts = [blocks[0] if blocks else "" for blocks in stages]
    attends = [info.has(f"{block}.attn") for block in firsts]

    def width(i: int) -> int:
        if i == 0 and not firsts[0] and len(firsts) > 1:  # Nothing has this width.
            return width(1) // 2
        return info.outputs(f"{firsts[i]}.attn.to_out" if attends[i] else f"{firsts[i]}.conv2")

    def scales(block: str) -> list[int]:
        blurs = f"{block}.attn.to_qkv_multiscale.{{i}}.proj_in.weight"
        return [info.shapes[blurs.format(i=i)][-1] for i in info.indices(blurs)]

    return {
        f"{half}_block_out_channels": [width(i) for i in range(len(stages))],
        f"{half}_layers_per_block": [len(blocks) for blocks in stages],
        f"{half}_block_types": [ATTENTIVE if found else CONVOLUTIONAL for found in attends],
        f"{half}_qkv_multiscales": [scales(block) for block in firsts],
    }


def _head_width(info: CheckpointInfo) -> int | Unknown:
    """Returns the width of attention's heads, which only the grouped convolutions of its further scales show."""
    modules = [name.removesuffix(".weight") for name in info.shapes]
    if grouped := [name for name in modules if name.endswith(".to_qkv_multiscale.0.proj_out")]:
        return info.inputs(grouped[0])
    widths = {info.inputs(name) for name in modules if name.endswith(".attn.to_out")}
    if any(width % _HEAD_WIDTH for width in widths):
        return Unknown(f"the widths {sorted(widths)} do not divide into the usual heads of {_HEAD_WIDTH}")
    return _HEAD_WIDTH


DC_AE = Family(
    name="dc-ae",
    networks=dc_ae,
    class_name="AutoencoderDC",
    defaults={
        "in_channels": 3,
        "latent_channels": 32,
        "attention_head_dim": 32,
        "encoder_block_types": CONVOLUTIONAL,
        "decoder_block_types": CONVOLUTIONAL,
        "encoder_block_out_channels": _WIDTHS,
        "decoder_block_out_channels": _WIDTHS,
        "encoder_layers_per_block": (2, 2, 2, 3, 3, 3),
        "decoder_layers_per_block": (3, 3, 3, 3, 3, 3),
        "encoder_qkv_multiscales": _SCALES,
        "decoder_qkv_multiscales": _SCALES,
        "upsample_block_type": "pixel_shuffle",
        "downsample_block_type": "pixel_unshuffle",
        "decoder_norm_types": "rms_norm",
        "decoder_act_fns": "silu",
        "encoder_out_shortcut": True,
        "decoder_in_shortcut": True,
        "decoder_conv_act_fn": "relu",
        "scaling_factor": 1.0,
    },
    types={
        **dict.fromkeys(("encoder_block_types", "decoder_block_types"), str | list[str]),
        **dict.fromkeys(("decoder_norm_types", "decoder_act_fns"), str | list[str]),
        **dict.fromkeys(("encoder_qkv_multiscales", "decoder_qkv_multiscales"), list[list[int]]),
    },
    marker_tensor=r"encoder\.(conv|project)_in(\.conv){0,2}\.weight",
    match=_match,
    rename=lambda info: _AUTHORS_NAMES,
    rows=_rows,
    infer=_infer,
    paths=(
        (r"\.up_blocks_(\d+)\.", r".up_blocks.\1."),
        (r"coder\.(conv_in|conv_out)\.0\.", r"coder.\1."),
        (r"\.attn\.heads\.", ".attn."),
    ),
    ranks=((r"\.to_([qkv]|out)\.weight$", 2),),
    releases={"sana": Scaling(32, {"scaling_factor": 0.41407})},
    # Of the published models, only Sana's upsample by interpolation.
    release=lambda info, config: "sana" if config.get("upsample_block_type") == "interpolate" else None,
    tiles=lambda config: Tiles(512, 448),
)
FAMILIES = (DC_AE,)
