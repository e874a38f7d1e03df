"""Wan 2.1, Wan 2.2, Qwen-Image and Qwen-Image 2.1."""

import dataclasses

from jaxvae.families.common.blocks import BLOCK_PATHS, GAMMA
from jaxvae.families.common.exchange import Exchange
from jaxvae.families.common.record import Family
from jaxvae.families.wan import _exchange, files, pictures
from jaxvae.families.wan._statistics import QWEN_IMAGE_21, WAN_21, WAN_22
from jaxvae.families.wan.network import QWEN_IMAGE_DEFAULTS, WAN_DEFAULTS, qwen_image, wan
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
    landmark=r"(en|de)coder\.(conv_in|conv_out|head\.2)\.weight",
    match=files.match_wan21,
    rename=files.authors_names,
    infer=files.infer_wan21,
    paths=(*BLOCK_PATHS, GAMMA, (r"\.resample\.", ".resample.1."), (r"\.time\.conv\.", ".time_conv.")),
    ranks=((r"\.norm\.gamma$", 3), (r"\.gamma$", 4)),
    scaling=WAN_21,
    tiles=lambda config: Tiles(256, 192),
    exchange=_exchange.WAN_2_1,
)
WAN_2_2 = dataclasses.replace(
    WAN_2_1,
    name="wan2.2",
    describes=lambda config: bool(config.get("is_residual")),
    match=files.match_wan22,
    infer=files.infer_wan22,
    scaling=WAN_22,
    exchange=_exchange.WAN_2_2,
)
QWEN_IMAGE = dataclasses.replace(
    WAN_2_1,
    name="qwen-image",
    networks=qwen_image,
    class_name="AutoencoderKLQwenImage",
    defaults=QWEN_IMAGE_DEFAULTS,
    match=files.match_qwen_image,
    infer=files.infer_qwen_image,
    exchange=_exchange.QWEN_IMAGE,
    for_pictures=True,
)
QWEN_IMAGE_2_1 = dataclasses.replace(
    WAN_2_2,
    name="qwen-image-2.1",
    networks=pictures.qwen_image_21,
    class_name="AutoencoderKLQwenImage21",
    describes=lambda config: True,
    defaults=pictures.DEFAULTS,
    fixed={"is_residual": True, "patch_size": None},
    match=files.match_qwen_image21,
    scaling=QWEN_IMAGE_21,
    exchange=Exchange(),
    for_pictures=True,
)
FAMILIES = (WAN_2_1, WAN_2_2, QWEN_IMAGE, QWEN_IMAGE_2_1)
