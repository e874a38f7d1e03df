"""Works out a diffusers config from tensor shapes, for weights that come without one.

Only a few tensors are consulted. The rest are checked when the model is filled, so a wrong inference cannot load.
"""

from collections.abc import Callable, Mapping

from jaxvae.checkpoints._infer_ltx import infer_ltx_2, infer_ltx_video
from jaxvae.checkpoints._names import indices
from jaxvae.checkpoints._published import PUBLISHED
from jaxvae.checkpoints._shapes import Config, Shapes, Unknown, exact_ratio
from jaxvae.checkpoints._tensor import Tensors

_GROUPS = 32  # in every published model that has GroupNorm


def likeliest_family(tensors: Tensors, architecture: str) -> str:
    """The family to assume. Qwen-Image is read as Wan 2.1, which computes exactly the same."""
    shapes = Shapes(tensors)
    if architecture == "wan":
        return "wan2.2" if shapes.has("encoder.down_blocks.0.resnets") else "wan2.1"
    if architecture == "ltx":
        return "ltx-video" if shapes.has("decoder.time_embedder") else "ltx-2"
    return architecture


def infer_config(tensors: Tensors, family: str) -> Config:
    """The config of the `family` model that has these shapes. The scaling of its latents is left as None."""
    return {"_class_name": PUBLISHED[family].class_name, **_INFERENCES[family](Shapes(tensors))}


def _wan_common(shapes: Shapes, widths: list[int], depth: int, downsamplers: list[str]) -> Config:
    base = shapes.outputs("encoder.conv_in")
    return {
        "base_dim": base,
        "z_dim": shapes.inputs("decoder.conv_in"),
        "dim_mult": [exact_ratio(width, base, "a stage's width", "encoder.conv_in's") for width in widths],
        "num_res_blocks": depth,
        "attn_scales": [],
        "temperal_downsample": [shapes.has(f"{module}.time_conv") for module in downsamplers],  # diffusers' spelling
        "dropout": 0.0,
        "latents_mean": None,
        "latents_std": None,
    }


def _wan_flat(shapes: Shapes) -> Config:
    """The encoder is one list: a stage's residual blocks, its downsampler, the next stage's blocks, and so on."""
    downsamplers = indices(shapes.tensors, "encoder.down_blocks.{i}.resample")
    firsts = (0, *(i + 1 for i in downsamplers))
    widths = [shapes.outputs(f"encoder.down_blocks.{first}.conv1") for first in firsts]
    depth = sum(i >= firsts[-1] for i in indices(shapes.tensors, "encoder.down_blocks.{i}.conv1"))
    attending = [i for i, first in enumerate(firsts) if shapes.has(f"encoder.down_blocks.{first + 1}.to_qkv")]
    common = _wan_common(shapes, widths, depth, [f"encoder.down_blocks.{i}" for i in downsamplers])
    return common | {"attn_scales": [0.5**i for i in attending]}


def _qwen_image(shapes: Shapes) -> Config:
    return _wan_flat(shapes) | {"input_channels": shapes.inputs("encoder.conv_in")}


def _wan21(shapes: Shapes) -> Config:
    return _wan(shapes, _wan_flat(shapes), is_residual=False)


def _wan22(shapes: Shapes) -> Config:
    widths = _stage_widths(shapes, "conv1")
    downsamplers = [f"encoder.down_blocks.{i}.downsampler" for i in range(len(widths) - 1)]
    common = _wan_common(shapes, widths, shapes.count("encoder.down_blocks.0.resnets"), downsamplers)
    return _wan(shapes, common, is_residual=True)


def _wan(shapes: Shapes, common: Config, *, is_residual: bool) -> Config:
    channels, halvings = shapes.inputs("encoder.conv_in"), common["temperal_downsample"]
    patch = 2 if channels == 3 * 2**2 else None
    top = common["dim_mult"][-1]
    return common | {
        "decoder_base_dim": exact_ratio(
            shapes.outputs("decoder.conv_in"), top, "decoder.conv_in's width", "dim_mult's last"
        ),
        "is_residual": is_residual,
        "in_channels": channels,
        "out_channels": shapes.outputs("decoder.conv_out"),
        "patch_size": patch,
        "scale_factor_temporal": 2 ** sum(halvings),
        "scale_factor_spatial": 2 ** len(halvings) * (patch or 1),
    }


def _stages(shapes: Shapes, suffix: str) -> Config:
    """What the descendants of Stable Diffusion's VAE share. A causal convolution's name has the `suffix` ".conv"."""
    return {
        "in_channels": shapes.inputs(f"encoder.conv_in{suffix}"),
        "out_channels": shapes.outputs(f"decoder.conv_out{suffix}"),
        "latent_channels": shapes.inputs(f"decoder.conv_in{suffix}"),
        "block_out_channels": _stage_widths(shapes, f"conv1{suffix}"),
        "layers_per_block": shapes.count("encoder.down_blocks.0.resnets"),
        "scaling_factor": None,
    }


def _group_norm_stages(shapes: Shapes, suffix: str, down_block: str, up_block: str) -> Config:
    config = _stages(shapes, suffix)
    widths = config["block_out_channels"]
    odd = Unknown(f"the widths {widths} do not divide into the usual {_GROUPS} groups")
    return config | {
        "down_block_types": [down_block] * len(widths),
        "up_block_types": [up_block] * len(widths),
        "act_fn": "silu",
        "norm_num_groups": odd if any(width % _GROUPS for width in widths) else _GROUPS,
    }


def _strided_time_ratio(config: Config) -> int | Unknown:
    """Strides leave no trace in shapes, so the published ratio holds only for the published number of stages."""
    stages = len(config["block_out_channels"])
    return 4 if stages == 4 else Unknown(f"the model has {stages} stages, not the usual 4")


def _autoencoder_kl(shapes: Shapes) -> Config:
    return _group_norm_stages(shapes, "", "DownEncoderBlock2D", "UpDecoderBlock2D") | {
        "mid_block_add_attention": shapes.has("decoder.mid_block.attentions"),
        "use_quant_conv": shapes.has("quant_conv"),
        "use_post_quant_conv": shapes.has("post_quant_conv"),
        "force_upcast": True,
        "shift_factor": None,
    }


def _hunyuan_video(shapes: Shapes) -> Config:
    config = _group_norm_stages(shapes, ".conv", "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D")
    return config | {
        "mid_block_add_attention": shapes.has("decoder.mid_block.attentions"),
        "spatial_compression_ratio": 2 ** (len(config["block_out_channels"]) - 1),
        "temporal_compression_ratio": _strided_time_ratio(config),
    }


def _cogvideox(shapes: Shapes) -> Config:
    config = _group_norm_stages(shapes, ".conv", "CogVideoXDownBlock3D", "CogVideoXUpBlock3D")
    return config | {
        "norm_eps": 1e-6,
        "use_quant_conv": shapes.has("quant_conv"),
        "use_post_quant_conv": shapes.has("post_quant_conv"),
        "temporal_compression_ratio": _strided_time_ratio(config),
    }


def _hunyuan_video_15(shapes: Shapes) -> Config:
    config = _stages(shapes, ".conv")
    stages = range(len(config["block_out_channels"]))
    firsts = [f"encoder.down_blocks.{i}.resnets.0.conv1.conv" for i in stages]
    downsamplers = indices(shapes.tensors, "encoder.down_blocks.{i}.downsamplers")
    folds = [
        shapes.inputs(f"encoder.down_blocks.{i + 1}.resnets.0.conv1.conv")
        // shapes.outputs(f"encoder.down_blocks.{i}.downsamplers.0.conv.conv")
        for i in downsamplers
    ]

    def keep_width(convs: list[str]) -> bool:
        return all(shapes.inputs(conv) == shapes.outputs(conv) for conv in convs)

    return config | {
        "spatial_compression_ratio": 2 ** len(folds),
        "temporal_compression_ratio": 2 ** folds.count(8),
        "downsample_match_channel": keep_width(firsts),
        "upsample_match_channel": keep_width([f"decoder.up_blocks.{i}.resnets.0.conv1.conv" for i in stages]),
    }


def _stage_widths(shapes: Shapes, conv: str) -> list[int]:
    stages = range(shapes.count("encoder.down_blocks"))
    return [shapes.outputs(f"encoder.down_blocks.{i}.resnets.0.{conv}") for i in stages]


_INFERENCES: Mapping[str, Callable[[Shapes], Config]] = {
    "wan2.1": _wan21,
    "wan2.2": _wan22,
    "qwen-image": _qwen_image,
    "hunyuan-video": _hunyuan_video,
    "hunyuan-video-1.5": _hunyuan_video_15,
    "ltx-video": infer_ltx_video,
    "ltx-2": infer_ltx_2,
    "cogvideox": _cogvideox,
    "autoencoder-kl": _autoencoder_kl,
}
