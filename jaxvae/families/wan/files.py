"""Wan's files: how to tell them, the authors' names, and the config that shapes give."""

from jaxvae.families.common.evidence import Evidence, Fields, exact_ratio
from jaxvae.families.common.ladder_files import stage_widths
from jaxvae.families.common.names import Rules, Table
from jaxvae.families.common.record import Match

_ANY = r"^(en|de)coder\.(middle\.\d|mid_block\.attentions\.0\.proj)\."
_NESTED_STAGES = r"^encoder\.(down_blocks\.0\.resnets|downsamples\.0\.downsamples)\."
_WAN_NAME = r"(?<![a-z])wan(?![a-z])|wanx|wanv"
_QWEN_DENOISER = ("txt_norm.weight", "txtfusion.")

# From the authors' names to the saved ones.
OUTER_BLOCKS = {
    "conv1": "quant_conv",
    "conv2": "post_quant_conv",
    "{half}.conv1": "{half}.conv_in",
    "{half}.middle.0": "{half}.mid_block.resnets.0",
    "{half}.middle.1": "{half}.mid_block.attentions.0",
    "{half}.middle.2": "{half}.mid_block.resnets.1",
    "{half}.head.0": "{half}.norm_out",
    "{half}.head.2": "{half}.conv_out",
}
LAYERS = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def match_wan21(evidence: Evidence) -> Match:
    if not evidence.mentions(_ANY) or evidence.mentions(_NESTED_STAGES):
        return Match.NO
    if evidence.lies_beside(*_QWEN_DENOISER):
        return Match.POSSIBLE
    return Match.EVIDENT if evidence.is_named(_WAN_NAME) or evidence.lies_beside("patch_embedding.") else Match.LIKELY


def match_wan22(evidence: Evidence) -> Match:
    return Match.LIKELY if evidence.mentions(_ANY) and evidence.mentions(_NESTED_STAGES) else Match.NO


def match_qwen_image(evidence: Evidence) -> Match:
    """Only the file's name or the diffusion model in it tells Qwen-Image from Wan 2.1, which computes the same."""
    if not match_wan21(evidence):
        return Match.NO
    return Match.EVIDENT if evidence.is_named("qwen") or evidence.lies_beside(*_QWEN_DENOISER) else Match.LIKELY


def match_qwen_image21(evidence: Evidence) -> Match:
    """Its kernels are 2-D in diffusers' files, and 3-D with one tap in time in ComfyUI's."""
    kernel = evidence.shapes.get("encoder.conv_in.weight") or evidence.shapes.get("encoder.conv1.weight", ())
    return Match.CERTAIN if match_wan22(evidence) and kernel[2:] in ((3, 3), (1, 3, 3)) else Match.NO


def authors_names(evidence: Evidence) -> Table:
    is_nested = evidence.indices("decoder.upsamples.{i}.upsamples")
    stages = _wan22_stages(evidence) if is_nested else _wan21_stages(evidence)
    return Table({**OUTER_BLOCKS, **stages}, LAYERS)


def _wan21_stages(evidence: Evidence) -> Rules:
    """The authors number the decoder's blocks straight through; diffusers groups them, ending at each upsampler."""
    upsamplers = evidence.indices("decoder.upsamples.{i}.resample")
    period = upsamplers[0] + 1 if upsamplers else len(evidence.shapes)
    return {
        "encoder.downsamples.{i}": "encoder.down_blocks.{i}",
        "decoder.upsamples.{i}": lambda i: (
            f"decoder.up_blocks.{i // period}.{'upsamplers.0' if i in upsamplers else f'resnets.{i % period}'}"
        ),
    }


def _wan22_stages(evidence: Evidence) -> Rules:
    """A stage's resampler is numbered after its residual blocks."""
    down = evidence.indices("encoder.downsamples.{j}.downsamples.{i}.resample")
    up = evidence.indices("decoder.upsamples.{j}.upsamples.{i}.resample")
    return {
        "encoder.downsamples.{i}.downsamples.{j}": lambda i, j: (
            f"encoder.down_blocks.{i}.{'downsampler' if j in down else f'resnets.{j}'}"
        ),
        "decoder.upsamples.{i}.upsamples.{j}": lambda i, j: (
            f"decoder.up_blocks.{i}.{'upsampler' if j in up else f'resnets.{j}'}"
        ),
    }


def _wan_common(evidence: Evidence, widths: list[int], depth: int, downsamplers: list[str]) -> Fields:
    base = evidence.outputs("encoder.conv_in")
    return {
        "base_dim": base,
        "z_dim": evidence.inputs("decoder.conv_in"),
        "dim_mult": [exact_ratio(width, base, "a stage's width", "encoder.conv_in's") for width in widths],
        "num_res_blocks": depth,
        "attn_scales": [],
        "temperal_downsample": [evidence.has(f"{module}.time_conv") for module in downsamplers],  # diffusers' spelling
        "latents_mean": None,
        "latents_std": None,
    }


def _wan_flat(evidence: Evidence) -> Fields:
    """The encoder is one list: a stage's residual blocks, its downsampler, the next stage's blocks, and so on."""
    downsamplers = evidence.indices("encoder.down_blocks.{i}.resample")
    firsts = (0, *(i + 1 for i in downsamplers))
    widths = [evidence.outputs(f"encoder.down_blocks.{first}.conv1") for first in firsts]
    depth = sum(i >= firsts[-1] for i in evidence.indices("encoder.down_blocks.{i}.conv1"))
    attending = [i for i, first in enumerate(firsts) if evidence.has(f"encoder.down_blocks.{first + 1}.to_qkv")]
    common = _wan_common(evidence, widths, depth, [f"encoder.down_blocks.{i}" for i in downsamplers])
    return common | {"attn_scales": [0.5**i for i in attending]}


def infer_qwen_image(evidence: Evidence) -> Fields:
    return _wan_flat(evidence) | {"input_channels": evidence.inputs("encoder.conv_in")}


def infer_wan21(evidence: Evidence) -> Fields:
    return _wan(evidence, _wan_flat(evidence), is_residual=False)


def infer_wan22(evidence: Evidence) -> Fields:
    widths = stage_widths(evidence, "conv1")
    downsamplers = [f"encoder.down_blocks.{i}.downsampler" for i in range(len(widths) - 1)]
    common = _wan_common(evidence, widths, evidence.count("encoder.down_blocks.0.resnets"), downsamplers)
    return _wan(evidence, common, is_residual=True)


def _wan(evidence: Evidence, common: Fields, *, is_residual: bool) -> Fields:
    channels, halvings = evidence.inputs("encoder.conv_in"), common["temperal_downsample"]
    patch = 2 if channels in (3 * 2**2, 4 * 2**2) else None  # RGB or RGBA
    top = common["dim_mult"][-1]
    return common | {
        "decoder_base_dim": exact_ratio(
            evidence.outputs("decoder.conv_in"), top, "decoder.conv_in's width", "dim_mult's last"
        ),
        "is_residual": is_residual,
        "in_channels": channels,
        "out_channels": evidence.outputs("decoder.conv_out"),
        "patch_size": patch,
        "scale_factor_temporal": 2 ** sum(halvings),
        "scale_factor_spatial": 2 ** len(halvings) * (patch or 1),
    }
