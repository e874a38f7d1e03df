"""Wan in ComfyUI, which takes the authors' names, and in musubi-tuner."""

from jaxvae.families.common.exchange import ComfyUINetwork, Exchange, Musubi, SingleFile
from jaxvae.families.common.names import Rules, Table
from jaxvae.families.wan.files import LAYERS, OUTER_BLOCKS
from jaxvae.runtime.config import Config


def _single_file(config: Config) -> SingleFile:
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
    outer, layers = ({saved: theirs for theirs, saved in rules.items()} for rules in (OUTER_BLOCKS, LAYERS))
    return SingleFile(Table({**outer, **stages}, layers), _comfyui_network(config))


def _comfyui_network(config: Config) -> ComfyUINetwork:
    """ComfyUI reads Wan 2.1's base width and colours from the file, and assumes Wan 2.2's."""
    widths = {"dim_mult": (1, 2, 4, 4), "z_dim": 16}
    settings = {"num_res_blocks": 2, "attn_scales": (), "temperal_downsample": (False, True, True)}
    if config.get("is_residual"):
        widths |= {"z_dim": 48, "base_dim": 160, "decoder_base_dim": 256, "in_channels": 12, "out_channels": 12}
        return ComfyUINetwork(widths, {**settings, "patch_size": 2})
    if config.get("decoder_base_dim"):
        widths["decoder_base_dim"] = config.base_dim
    return ComfyUINetwork(widths, {**settings, "patch_size": None})


WAN_2_1 = Exchange(comfyui="raw", musubi=(Musubi("wan", "wan", "normalized"),), single_file=_single_file)
WAN_2_2 = Exchange(comfyui="raw", single_file=_single_file)
QWEN_IMAGE = Exchange(
    comfyui="raw",
    musubi=(
        Musubi("qwen_image", "qi", "normalized"),
        Musubi("qwen_image_edit", "qie", "normalized"),
        Musubi("krea2", "kr2", "normalized"),
    ),
    single_file=_single_file,
)
