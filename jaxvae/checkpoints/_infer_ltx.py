"""Works out the config of an LTX VAE from tensor shapes. Padding and causality are taken as published."""

import math

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._shapes import Config, Shapes, exact_ratio

_STRIDES = {4: "spatial", 2: "temporal", 8: "spatiotemporal"}  # by the number of positions folded into channels


def _ltx(shapes: Shapes, down_block: str) -> Config:
    patch = math.isqrt(exact_ratio(shapes.inputs("encoder.conv_in.conv"), 3, "encoder.conv_in's input width", "RGB's"))
    encoder = _encoder(shapes)
    strides = encoder["downsample_type"]
    return {
        **encoder,
        **_decoder(shapes),
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": shapes.inputs("decoder.conv_in.conv"),
        "down_block_types": [down_block] * len(strides),
        "patch_size": patch,
        "patch_size_t": 1,
        "spatial_compression_ratio": patch * 2 ** (len(strides) - strides.count("temporal")),
        "temporal_compression_ratio": 2 ** (len(strides) - strides.count("spatial")),
        "resnet_norm_eps": 1e-6,
        "scaling_factor": 1.0,
    }


def _encoder(shapes: Shapes) -> Config:
    stages = [f"encoder.down_blocks.{i}" for i in range(shapes.count("encoder.down_blocks"))]
    groups = [*stages, "encoder.mid_block"]
    widths = [shapes.outputs(f"{group}.resnets.0.conv1.conv") for group in groups]
    folds = [w / shapes.outputs(f"{s}.downsamplers.0.conv.conv") for s, w in zip(stages, widths[1:], strict=True)]
    if not all(fold in _STRIDES for fold in folds):
        raise CheckpointError(f"This LTX variant is not supported: its downsamplers fold {folds} positions.")
    return {
        "block_out_channels": widths,
        "layers_per_block": [shapes.count(f"{group}.resnets") for group in groups],
        "downsample_type": [_STRIDES[int(fold)] for fold in folds],
        "spatio_temporal_scaling": [True] * len(stages),
        "encoder_causal": True,
    }


def _decoder(shapes: Shapes) -> Config:
    """diffusers lists the decoder's settings from the pixels inwards, against the order in which they run."""
    stages = [f"decoder.up_blocks.{i}" for i in reversed(range(shapes.count("decoder.up_blocks")))]
    upsamplers = [f"{stage}.upsamplers.0.conv.conv" for stage in stages]
    widths = [shapes.outputs(f"{stage}.resnets.0.conv1.conv") for stage in stages]
    if [shapes.outputs(conv) for conv in upsamplers] != [8 * width for width in widths]:
        raise CheckpointError(
            "This LTX variant is not supported: not all its upsamplers double time, height and width, as in LTX-2.3 "
            "and later. LTX-Video from 0.9.5 and LTX-2.0 are supported."
        )
    return {
        "decoder_block_out_channels": [shapes.inputs(conv) for conv in upsamplers],
        "decoder_layers_per_block": [shapes.count(f"{group}.resnets") for group in (*stages, "decoder.mid_block")],
        "upsample_factor": [
            exact_ratio(shapes.inputs(conv), width, f"{conv}'s input width", "its stage's")
            for conv, width in zip(upsamplers, widths, strict=True)
        ],
        "upsample_residual": [True] * len(stages),
        "decoder_spatio_temporal_scaling": [True] * len(stages),
        "decoder_inject_noise": [False] * (len(stages) + 1),
        "decoder_causal": False,
        "timestep_conditioning": shapes.has("decoder.time_embedder"),
    }


def infer_ltx_video(shapes: Shapes) -> Config:
    """The config of LTX-Video 0.9.5 and later."""
    return _ltx(shapes, "LTXVideo095DownBlock3D")


def infer_ltx_2(shapes: Shapes) -> Config:
    """The config of LTX-2.0."""
    config = _ltx(shapes, "LTX2VideoDownBlock3D")
    return config | {
        "block_out_channels": config["block_out_channels"][1:],  # this class takes the first from latent_channels
        "upsample_type": ["spatiotemporal"] * len(config["upsample_factor"]),
        "encoder_spatial_padding_mode": "zeros",
        "decoder_spatial_padding_mode": "reflect",
    }
