"""DC-AE's tensors as its authors name them, and the config that their shapes imply."""

import numpy as np

from jaxvae.families.common.evidence import Evidence, Fields, Unknown
from jaxvae.families.common.names import Rows, Table
from jaxvae.families.common.record import Match
from jaxvae.families.dc_ae.network import ATTENTIVE, CONVOLUTIONAL

_HEAD_WIDTH = 32
"""In every published model."""

AUTHORS_NAMES = Table(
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


def match(evidence: Evidence) -> Match:
    blocks = r"^encoder\.(stages\.\d+\.op_list\.|down_blocks\.\d+\.\d+\.(conv1|attn\.to_q)\.weight)"
    return Match.CERTAIN if evidence.mentions(blocks) else Match.NO


def rows(evidence: Evidence, config: Fields) -> dict[str, Rows]:
    """The authors have one projection where diffusers has three."""
    found: dict[str, Rows] = {}
    for name, shape in evidence.shapes.items():
        if name.endswith(".attn.to_qkv.weight") and shape:
            thirds = zip("qkv", np.array_split(np.arange(shape[0]), 3), strict=True)
            found |= {name.replace("to_qkv", f"to_{role}"): Rows(name, third) for role, third in thirds}
    return found


def infer(evidence: Evidence) -> Fields:
    """Activations leave no trace in shapes. The published models have ReLU beside a batch norm, and else SiLU."""
    down, up = _stages(evidence, "encoder.down_blocks"), _stages(evidence, "decoder.up_blocks")
    config = _infer_half(evidence, "encoder", down) | _infer_half(evidence, "decoder", up)
    norms = ("norm", "attn.norm_out")
    batch_normed = [
        any(f"{block}.{norm}.running_mean" in evidence.shapes for block in blocks for norm in norms) for blocks in up
    ]
    conv_in = "encoder.conv_in" if down[0] else "encoder.conv_in.conv"
    config |= {
        "in_channels": evidence.inputs(conv_in),
        "latent_channels": evidence.inputs("decoder.conv_in"),
        "attention_head_dim": _head_width(evidence),
        "decoder_norm_types": ["batch_norm" if found else "rms_norm" for found in batch_normed],
        "decoder_act_fns": ["relu" if found else "silu" for found in batch_normed],
        "scaling_factor": None,
    }
    if len(down) == len(up) > 1:
        halving = f"encoder.down_blocks.0.{len(down[0])}.conv" if down[0] else conv_in
        doubling = "decoder.up_blocks.0.0.conv" if up[0] else "decoder.conv_out.conv"
        doubled = config["decoder_block_out_channels"][0] if up[0] else config["in_channels"]
        strides = evidence.outputs(halving) == config["encoder_block_out_channels"][1]
        config["downsample_block_type"] = "conv" if strides else "pixel_unshuffle"
        config["upsample_block_type"] = "interpolate" if evidence.outputs(doubling) == doubled else "pixel_shuffle"
    return config


def _stages(evidence: Evidence, stages: str) -> list[list[str]]:
    """The names of each stage's blocks, without the one that resamples. An empty first stage has no tensors."""
    count = evidence.count(stages) + (not evidence.has(f"{stages}.0"))
    members = [[f"{stages}.{i}.{j}" for j in evidence.indices(f"{stages}.{i}.{{i}}")] for i in range(count)]
    return [[name for name in names if not evidence.has(f"{name}.conv")] for names in members]


def _infer_half(evidence: Evidence, half: str, stages: list[list[str]]) -> Fields:
    firsts = [blocks[0] if blocks else "" for blocks in stages]
    attends = [evidence.has(f"{block}.attn") for block in firsts]

    def width(i: int) -> int:
        if i == 0 and not firsts[0] and len(firsts) > 1:  # Nothing has this width.
            return width(1) // 2
        return evidence.outputs(f"{firsts[i]}.attn.to_out" if attends[i] else f"{firsts[i]}.conv2")

    def scales(block: str) -> list[int]:
        blurs = f"{block}.attn.to_qkv_multiscale.{{i}}.proj_in.weight"
        return [evidence.shapes[blurs.format(i=i)][-1] for i in evidence.indices(blurs)]

    return {
        f"{half}_block_out_channels": [width(i) for i in range(len(stages))],
        f"{half}_layers_per_block": [len(blocks) for blocks in stages],
        f"{half}_block_types": [ATTENTIVE if found else CONVOLUTIONAL for found in attends],
        f"{half}_qkv_multiscales": [scales(block) for block in firsts],
    }


def _head_width(evidence: Evidence) -> int | Unknown:
    """Only the grouped convolutions of attention at several scales show it."""
    modules = [name.removesuffix(".weight") for name in evidence.shapes]
    if grouped := [name for name in modules if name.endswith(".to_qkv_multiscale.0.proj_out")]:
        return evidence.inputs(grouped[0])
    widths = {evidence.inputs(name) for name in modules if name.endswith(".attn.to_out")}
    if any(width % _HEAD_WIDTH for width in widths):
        return Unknown(f"the widths {sorted(widths)} do not divide into the usual heads of {_HEAD_WIDTH}")
    return _HEAD_WIDTH
