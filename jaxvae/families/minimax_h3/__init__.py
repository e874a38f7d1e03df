"""MiniMax-H3: a causal encoder, and a transformer for a decoder. Its tiles and clips are part of the model."""

import numpy as np

from jaxvae.families.common import sd_checkpoints
from jaxvae.families.common.blocks import BLOCK_PATHS
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, RowSelection, Unknown, exact_ratio
from jaxvae.families.common.family import Family, Match, Scaling
from jaxvae.families.common.interop import Interop
from jaxvae.families.minimax_h3.network import IMAGENET, minimax_h3
from jaxvae.runtime.tiles import Tiles

_GAINS = frozenset({"norm1", "norm2", "norm_out", "scale1", "scale2"})
_ENCODER = {"block_out_channels": (128, 256, 256, 512, 512, 1024)}

# The published statistics of the latents, for files that come without a config.
# fmt: off
_MEAN = (
    0.858090341091156, -0.9606591463088989, 1.0661640167236328, -0.5090325474739075, -0.2727581858634949,
    -1.3675414323806763, -0.2553254961967468, -0.26907554268836975, -0.5376840829849243, -0.0464097298681736,
    0.6657370328903198, 0.19690127670764923, -0.5460608005523682, -0.4035342037677765, -0.23683024942874908,
    0.25928452610969543, -0.30133944749832153, 0.211341992020607, -1.1206848621368408, 0.3581933379173279,
    -0.04225143790245056, 0.2604829967021942, 0.22864092886447906, 0.7056031823158264,
)
_STD = (
    1.2223774194717407, 1.2767263650894165, 1.6831774711608887, 1.7549455165863037, 1.5636216402053833,
    2.194143533706665, 0.9653137922286987, 1.0569885969161987, 0.841948926448822, 0.7729952931404114,
    1.8955937623977661, 0.946841835975647, 0.7996809482574463, 0.44988900423049927, 0.7197399735450745,
    0.6936293244361877, 2.961095094680786, 2.7694199085235596, 3.0496184825897217, 2.1088054180145264,
    3.276226282119751, 3.1627357006073, 2.2816812992095947, 2.6127843856811523,
)
# fmt: on

_HEAD_WIDTH = 64  # These two are the published model's. Shapes show neither.
_TIME_FACTORS = (1, 2, 2, 1, 1, 1)

_BLOCK = "decoder.transformer_blocks.{i}"


def _match(info: CheckpointInfo) -> Match:
    return Match.CERTAIN if "decoder.register_tokens" in info.shapes else Match.NO


def _authors_names(info: CheckpointInfo) -> RenameTable:
    blocks = {"decoder.x_embedder": "decoder.proj_in", _BLOCK: _BLOCK}
    layers = {"attn.to_out.0": "attn.to_out.0", "attn.to_out": "attn.to_out.0", "ff.w2": "ff.net.2"}
    return sd_checkpoints.authors_names(info) | RenameTable(blocks, layers)


def _rows(info: CheckpointInfo, config: Fields) -> dict[str, RowSelection]:
    """Reorders the authors' rows: they keep each head's query, key and value together, and the gate first."""
    found, head_width = {}, config["decoder_attention_head_dim"]
    for name, shape in info.shapes.items():
        if ".attn.to_qkv." in name and shape:
            roles = np.arange(shape[0]) // head_width % 3
            for i, role in enumerate("qkv"):
                found[name.replace("to_qkv", f"to_{role}")] = RowSelection(name, np.flatnonzero(roles == i))
        elif ".ff.w1." in name and shape:
            found[name.replace("w1", "net.0.proj")] = RowSelection(name, np.roll(np.arange(shape[0]), shape[0] // 2))
    return found


def _infer(info: CheckpointInfo) -> Fields:
    widths = sd_checkpoints.stage_widths(info, "conv1")
    halving = info.indices("encoder.down_blocks.{i}.downsamplers")
    width, hidden = info.outputs("decoder.proj_in"), info.inputs(f"{_BLOCK.format(i=0)}.ff.net.2")
    odd_width = Unknown(f"the width {width} does not divide into the usual heads of {_HEAD_WIDTH}")
    odd_stages = Unknown(f"the model has {len(widths)} stages, not the usual {len(_TIME_FACTORS)}")
    return {
        "in_channels": info.inputs("encoder.conv_in"),
        "latent_channels": info.inputs("decoder.proj_in"),
        "block_out_channels": widths,
        "layers_per_block": info.count("encoder.down_blocks.0.resnets"),
        "spatial_downsample_factors": [1 + (i in halving) for i in range(len(widths))],
        "temporal_downsample_factors": list(_TIME_FACTORS) if len(widths) == len(_TIME_FACTORS) else odd_stages,
        "norm_num_groups": sd_checkpoints.infer_groups(widths),
        "decoder_num_layers": info.count("decoder.transformer_blocks"),
        "decoder_num_attention_heads": odd_width if width % _HEAD_WIDTH else width // _HEAD_WIDTH,
        "decoder_attention_head_dim": odd_width if width % _HEAD_WIDTH else _HEAD_WIDTH,
        "decoder_num_register_tokens": int(np.prod(info.shapes["decoder.register_tokens"])) // width,
        "decoder_ffn_mult": exact_ratio(hidden, width, "the feed-forward width", "the transformer's"),
        "latents_mean": None,
        "latents_std": None,
    }


MINIMAX_H3 = Family(
    name="minimax-h3",
    networks=minimax_h3,
    class_name="AutoencoderKLMiniMaxH3",
    defaults={
        "latent_channels": 24,
        **_ENCODER,
        "layers_per_block": 2,
        "spatial_downsample_factors": (2, 2, 2, 2, 1, 1),
        "temporal_downsample_factors": _TIME_FACTORS,
        "norm_num_groups": 32,
        "norm_eps": 1e-6,
        "spatial_padding_mode": "reflect",
        "decoder_num_layers": 36,
        "decoder_num_attention_heads": 32,
        "decoder_attention_head_dim": _HEAD_WIDTH,
        "decoder_num_register_tokens": 4,
        "decoder_ffn_mult": 4,
        "decoder_rope_theta": 100.0,
        "decoder_rope_dim_ratio": 0.75,
        "decoder_norm_eps": 1e-5,
        "clip_length": 17,
        "token_drop": 3,
        "latents_mean": (0.0,) * 24,
        "latents_std": (1.0,) * 24,
    },
    fixed={"in_channels": 3, "out_channels": 3},
    match=_match,
    unsupported_variants={r"^decoder\.blocks\.": "a distilled MiniMax-H3 decoder that attends within windows"},
    unused=frozenset({"decoder.mask_token"}),  # It is left from training.
    config_tensors=frozenset({"latents_mean", "latents_std"}),  # ComfyUI's file has them.
    rename=_authors_names,
    rows=_rows,
    infer=_infer,
    paths=(
        *BLOCK_PATHS,
        (r"\.transformer\.", "."),
        (r"\.(first|second)\.", "."),
        (r"\.gain$", ""),
        (r"\.to_out\.", ".to_out.0."),
        (r"\.ff\.0\.", ".ff.net.0.proj."),
        (r"\.ff\.2\.", ".ff.net.2."),
    ),
    ranks=((r"\.(to_[qkv]|to_out\.0|ff\..*|proj_in|proj_out)\.weight$", 2),),
    scaling=Scaling(24, {"latents_mean": _MEAN, "latents_std": _STD}, encoder=_ENCODER),
    interop=Interop(comfyui="normalized"),
    is_convolutional=False,
    has_sensitive_encoder=True,
    keeps_float32=lambda path: path[0] == "decoder" and not _GAINS.isdisjoint(path),
    pixel_scale=IMAGENET,
    tiles=lambda config: Tiles(256, 192),
)
FAMILIES = (MINIMAX_H3,)
