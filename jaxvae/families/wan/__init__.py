"""Wan 2.1, Wan 2.2, Qwen-Image and Qwen-Image 2.1."""

import dataclasses

from jaxvae.families.common.blocks import BLOCK_PATHS, GAMMA
from jaxvae.families.common.family import Family
from jaxvae.families.common.interop import Interop, Musubi
from jaxvae.families.wan import checkpoints, qwen_image_21
from jaxvae.families.wan.network import QWEN_IMAGE_DEFAULTS, WAN_DEFAULTS, qwen_image, wan
from jaxvae.families.wan.statistics import QWEN_IMAGE_21, WAN_21, WAN_22
from jaxvae.runtime.tiles import Tiles

WAN_2_1 = Family(
    name="wan2.1",
    networks=wan,
    class_name="AutoencoderKLWan",
    describes=lambda config: not config.get("is_residual"),
    defaults=WAN_DEFAULTS,
    types={
        "attn_scales": list[float],
        "dropout": float | None,
        **dict.fromkeys(
            ("decoder_base_dim", "patch_size", "scale_factor_temporal", "scale_factor_spatial"), int | None
        ),
    },
    ignored=frozenset({"clip_output"}),
    marker_tensor=r"(en|de)coder\.(conv_in|conv_out|head\.2)\.weight",
    match=checkpoints.match_wan21,
    rename=checkpoints.authors_names,
    infer=checkpoints.infer_wan21,
    paths=(*BLOCK_PATHS, GAMMA, (r"\.resample\.", ".resample.1."), (r"\.time\.conv\.", ".time_conv.")),
    ranks=((r"\.norm\.gamma$", 3), (r"\.gamma$", 4)),
    scaling=WAN_21,
    tiles=lambda config: Tiles(256, 192),
    interop=Interop(comfyui="raw", musubi=(Musubi("wan", "wan", "normalized"),), single_file=checkpoints.single_file),
)
WAN_2_2 = dataclasses.replace(
    WAN_2_1,
    name="wan2.2",
    describes=lambda config: bool(config.get("is_residual")),
    match=checkpoints.match_wan22,
    infer=checkpoints.infer_wan22,
    scaling=WAN_22,
    interop=Interop(comfyui="raw", single_file=checkpoints.single_file),
)
QWEN_IMAGE = dataclasses.replace(
    WAN_2_1,
    name="qwen-image",
    networks=qwen_image,
    class_name="AutoencoderKLQwenImage",
    defaults=QWEN_IMAGE_DEFAULTS,
    match=checkpoints.match_qwen_image,
    infer=checkpoints.infer_qwen_image,
    interop=Interop(
        comfyui="raw",
        musubi=(
            Musubi("qwen_image", "qi", "normalized"),
            Musubi("qwen_image_edit", "qie", "normalized"),
            Musubi("krea2", "kr2", "normalized"),
        ),
        single_file=checkpoints.single_file,
    ),
    is_framewise=True,
)
QWEN_IMAGE_2_1 = dataclasses.replace(
    WAN_2_2,
    name="qwen-image-2.1",
    networks=qwen_image_21.qwen_image_21,
    class_name="AutoencoderKLQwenImage21",
    describes=lambda config: True,
    defaults=qwen_image_21.DEFAULTS,
    fixed={"is_residual": True, "patch_size": None},
    match=checkpoints.match_qwen_image21,
    scaling=QWEN_IMAGE_21,
    interop=Interop(),
    is_framewise=True,
)
FAMILIES = (WAN_2_1, WAN_2_2, QWEN_IMAGE, QWEN_IMAGE_2_1)
