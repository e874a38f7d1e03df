"""MiniMax-H3: a causal encoder, and a transformer for a decoder. Its tiles and clips are part of the model."""

from jaxvae.families.common.blocks import BLOCK_PATHS
from jaxvae.families.common.exchange import Exchange
from jaxvae.families.common.record import Family, Scaling
from jaxvae.families.minimax_h3 import _files, _statistics
from jaxvae.families.minimax_h3.network import IMAGENET, minimax_h3
from jaxvae.runtime.tiles import Tiles

_GAINS = frozenset({"norm1", "norm2", "norm_out", "scale1", "scale2"})
_ENCODER = {"block_out_channels": (128, 256, 256, 512, 512, 1024)}

MINIMAX_H3 = Family(
    name="minimax-h3",
    networks=minimax_h3,
    class_name="AutoencoderKLMiniMaxH3",
    defaults={
        "latent_channels": 24,
        **_ENCODER,
        "layers_per_block": 2,
        "spatial_downsample_factors": (2, 2, 2, 2, 1, 1),
        "temporal_downsample_factors": _files.TIME_FACTORS,
        "norm_num_groups": 32,
        "norm_eps": 1e-6,
        "spatial_padding_mode": "reflect",
        "decoder_num_layers": 36,
        "decoder_num_attention_heads": 32,
        "decoder_attention_head_dim": _files.HEAD_WIDTH,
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
    match=_files.match,
    refusals={r"^decoder\.blocks\.": "a distilled MiniMax-H3 decoder that attends within windows"},
    unused=frozenset({"decoder.mask_token"}),  # It is left from training.
    config_tensors=frozenset({"latents_mean", "latents_std"}),  # ComfyUI's file has them.
    rename=_files.authors_names,
    rows=_files.rows,
    infer=_files.infer,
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
    scaling=Scaling(24, {"latents_mean": _statistics.MEAN, "latents_std": _statistics.STD}, encoder=_ENCODER),
    exchange=Exchange(comfyui="normalized"),
    keeps_float32=lambda path: path[0] == "decoder" and not _GAINS.isdisjoint(path),
    their_pixels=IMAGENET,
    tiles=lambda config: Tiles(256, 192),
)
FAMILIES = (MINIMAX_H3,)
