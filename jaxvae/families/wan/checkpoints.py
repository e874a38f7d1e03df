"""Recognises Wan's files, renames the authors' tensors both ways, and infers the config from shapes."""

from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, Rules, exact_ratio
from jaxvae.families.common.family import Match
from jaxvae.families.common.interop import SingleFile
from jaxvae.families.common.sd_checkpoints import stage_widths
from jaxvae.runtime.config import Config

_ANY = r"^(en|de)coder\.(middle\.\d|mid_block\.attentions\.0\.proj)\."
_NESTED_STAGES = r"^encoder\.(down_blocks\.0\.resnets|downsamples\.0\.downsamples)\."
_WAN_NAME = r"(?<![a-z])wan(?![a-z])|wanx|wanv"
_QWEN_DENOISER = ("txt_norm.weight", "txtfusion.")

# From the authors' names to the saved ones.
_OUTER_BLOCKS = {
    "conv1": "quant_conv",
    "conv2": "post_quant_conv",
    "{half}.conv1": "{half}.conv_in",
    "{half}.middle.0": "{half}.mid_block.resnets.0",
    "{half}.middle.1": "{half}.mid_block.attentions.0",
    "{half}.middle.2": "{half}.mid_block.resnets.1",
    "{half}.head.0": "{half}.norm_out",
    "{half}.head.2": "{half}.conv_out",
}
_LAYERS = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def match_wan21(info: CheckpointInfo) -> Match:
    if not info.has_name(_ANY) or info.has_name(_NESTED_STAGES):
        return Match.NO
    if info.file_has(*_QWEN_DENOISER):
        return Match.POSSIBLE
    return Match.HINTED if info.filename_matches(_WAN_NAME) or info.file_has("patch_embedding.") else Match.LIKELY


def match_wan22(info: CheckpointInfo) -> Match:
    return Match.LIKELY if info.has_name(_ANY) and info.has_name(_NESTED_STAGES) else Match.NO


def match_qwen_image(info: CheckpointInfo) -> Match:
    """Matches Qwen-Image, which only the file's name or its diffusion model tells from Wan 2.1."""
    if not match_wan21(info):
        return Match.NO
    return Match.HINTED if info.filename_matches("qwen") or info.file_has(*_QWEN_DENOISER) else Match.LIKELY


def match_qwen_image21(info: CheckpointInfo) -> Match:
    """Matches Qwen-Image 2.1, whose kernels are 2-D in diffusers' files, and have one tap in time in ComfyUI's."""
    kernel = info.shapes.get("encoder.conv_in.weight") or info.shapes.get("encoder.conv1.weight", ())
    return Match.CERTAIN if match_wan22(info) and kernel[2:] in ((3, 3), (1, 3, 3)) else Match.NO


def authors_names(info: CheckpointInfo) -> RenameTable:
    is_nested = info.indices("decoder.upsamples.{i}.upsamples")
    stages = _wan22_stages(info) if is_nested else _wan21_stages(info)
    return RenameTable({**_OUTER_BLOCKS, **stages}, _LAYERS)


def _wan21_stages(info: CheckpointInfo) -> Rules:
    """Returns the rules for blocks that the authors number straight through, and diffusers groups into stages."""
    upsamplers = info.indices("decoder.upsamples.{i}.resample")
    period = upsamplers[0] + 1 if upsamplers else len(info.shapes)
    return {
        "encoder.downsamples.{i}": "encoder.down_blocks.{i}",
        "decoder.upsamples.{i}": lambda i: (
            f"decoder.up_blocks.{i // period}.{'upsamplers.0' if i in upsamplers else f'resnets.{i % period}'}"
        ),
    }


def _wan22_stages(info: CheckpointInfo) -> Rules:
    """Returns the rules for Wan 2.2, where the authors number a stage's resampler after its residual blocks."""
    down = info.indices("encoder.downsamples.{j}.downsamples.{i}.resample")
    up = info.indices("decoder.upsamples.{j}.upsamples.{i}.resample")
    return {
        "encoder.downsamples.{i}.downsamples.{j}": lambda i, j: (
            f"encoder.down_blocks.{i}.{'downsampler' if j in down else f'resnets.{j}'}"
        ),
        "decoder.upsamples.{i}.upsamples.{j}": lambda i, j: (
            f"decoder.up_blocks.{i}.{'upsampler' if j in up else f'resnets.{j}'}"
        ),
    }


def _infer_shared(info: CheckpointInfo, widths: list[int], depth: int, downsamplers: list[str]) -> Fields:
    base = info.outputs("encoder.conv_in")
    return {
        "base_dim": base,
        "z_dim": info.inputs("decoder.conv_in"),
        "dim_mult": [exact_ratio(width, base, "a stage's width", "encoder.conv_in's") for width in widths],
        "num_res_blocks": depth,
        "attn_scales": [],
        "temperal_downsample": [info.has(f"{module}.time_conv") for module in downsamplers],  # diffusers' spelling
        "latents_mean": None,
        "latents_std": None,
    }


def _infer_flat(info: CheckpointInfo) -> Fields:
    """Infers an encoder that is one list: a stage's residual blocks, its downsampler, the next stage's, and so on."""
    downsamplers = info.indices("encoder.down_blocks.{i}.resample")
    firsts = (0, *(i + 1 for i in downsamplers))
    widths = [info.outputs(f"encoder.down_blocks.{first}.conv1") for first in firsts]
    depth = sum(i >= firsts[-1] for i in info.indices("encoder.down_blocks.{i}.conv1"))
    attending = [i for i, first in enumerate(firsts) if info.has(f"encoder.down_blocks.{first + 1}.to_qkv")]
    common = _infer_shared(info, widths, depth, [f"encoder.down_blocks.{i}" for i in downsamplers])
    return common | {"attn_scales": [0.5**i for i in attending]}


def infer_qwen_image(info: CheckpointInfo) -> Fields:
    return _infer_flat(info) | {"input_channels": info.inputs("encoder.conv_in")}


def infer_wan21(info: CheckpointInfo) -> Fields:
    return _infer_wan(info, _infer_flat(info), is_residual=False)


def infer_wan22(info: CheckpointInfo) -> Fields:
    widths = stage_widths(info, "conv1")
    downsamplers = [f"encoder.down_blocks.{i}.downsampler" for i in range(len(widths) - 1)]
    common = _infer_shared(info, widths, info.count("encoder.down_blocks.0.resnets"), downsamplers)
    return _infer_wan(info, common, is_residual=True)


def _infer_wan(info: CheckpointInfo, common: Fields, *, is_residual: bool) -> Fields:
    channels, halvings = info.inputs("encoder.conv_in"), common["temperal_downsample"]
    patch = 2 if channels in (3 * 2**2, 4 * 2**2) else None  # RGB or RGBA
    widest, top = info.outputs("decoder.conv_in"), common["dim_mult"][-1]
    return common | {
        "decoder_base_dim": exact_ratio(widest, top, "decoder.conv_in's width", "dim_mult's last"),
        "is_residual": is_residual,
        "in_channels": channels,
        "out_channels": info.outputs("decoder.conv_out"),
        "patch_size": patch,
        "scale_factor_temporal": 2 ** sum(halvings),
        "scale_factor_spatial": 2 ** len(halvings) * (patch or 1),
    }


def single_file(config: Config) -> SingleFile:
    """Describes ComfyUI's file, which has the authors' names."""
    depth = config.num_res_blocks  # A stage of the decoder has one block more, and then its upsampler.
    stages: Rules = {
        "encoder.down_blocks.{i}": "encoder.downsamples.{i}",
        "decoder.up_blocks.{i}.resnets.{j}": lambda i, j: f"decoder.upsamples.{i * (depth + 2) + j}",
        "decoder.up_blocks.{i}.upsamplers.0": lambda i: f"decoder.upsamples.{i * (depth + 2) + depth + 1}",
    }
    if config.get("is_residual"):
        stages = {
            "encoder.down_blocks.{i}.resnets.{j}": "encoder.downsamples.{i}.downsamples.{j}",
            "encoder.down_blocks.{i}.downsampler": lambda i: f"encoder.downsamples.{i}.downsamples.{depth}",
            "decoder.up_blocks.{i}.resnets.{j}": "decoder.upsamples.{i}.upsamples.{j}",
            "decoder.up_blocks.{i}.upsampler": lambda i: f"decoder.upsamples.{i}.upsamples.{depth + 1}",
        }
    names = RenameTable(_OUTER_BLOCKS, _LAYERS).inverted() | RenameTable(stages)
    # ComfyUI reads Wan 2.1's base width and colours from the file, and assumes Wan 2.2's.
    widths = {"dim_mult": (1, 2, 4, 4), "z_dim": 16}
    settings = {"num_res_blocks": 2, "attn_scales": (), "temperal_downsample": (False, True, True)}
    if config.get("is_residual"):
        widths |= {"z_dim": 48, "base_dim": 160, "decoder_base_dim": 256, "in_channels": 12, "out_channels": 12}
    elif config.get("decoder_base_dim"):
        widths["decoder_base_dim"] = config.base_dim
    return SingleFile(widths, {**settings, "patch_size": 2 if config.get("is_residual") else None}, names=names)
