"""DC-AE, the deep compression autoencoder of Sana: pictures at ratios of 32 to 128, and no distribution."""

from jaxvae.families.common.record import Family, Scaling
from jaxvae.families.dc_ae import _files
from jaxvae.families.dc_ae.network import CONVOLUTIONAL, dc_ae
from jaxvae.runtime.tiles import Tiles

_WIDTHS = (128, 256, 512, 512, 1024, 1024)
_SCALES = ((), (), (), (5,), (5,), (5,))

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
    landmark=r"encoder\.(conv|project)_in(\.conv){0,2}\.weight",
    match=_files.match,
    rename=lambda evidence: _files.AUTHORS_NAMES,
    rows=_files.rows,
    infer=_files.infer,
    paths=(
        (r"\.up_blocks_(\d+)\.", r".up_blocks.\1."),
        (r"coder\.(conv_in|conv_out)\.0\.", r"coder.\1."),
        (r"\.attn\.heads\.", ".attn."),
    ),
    ranks=((r"\.to_([qkv]|out)\.weight$", 2),),
    releases={"sana": Scaling(32, {"scaling_factor": 0.41407})},
    # Of the published models, only Sana's upsample by interpolation.
    release=lambda evidence, config: "sana" if config.get("upsample_block_type") == "interpolate" else None,
    tiles=lambda config: Tiles(512, 448),
)
FAMILIES = (DC_AE,)
