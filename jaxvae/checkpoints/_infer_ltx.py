"""Works out the config of an LTX VAE from tensor shapes. Padding and causality are taken as published."""

import math

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._shapes import Config, Shapes, Unknown, exact_ratio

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
    if any(f"{stage}.downsamplers.0.conv.weight" in shapes.tensors for stage in stages):
        raise CheckpointError(
            "The config of this LTX variant cannot be inferred: its downsamplers are strided, as in LTX-Video 0.9.0. "
            "Load its diffusers folder, or pass the path of its config.json as config=."
        )
    folds = [w / shapes.outputs(f"{s}.downsamplers.0.conv.conv") for s, w in zip(stages, widths[1:], strict=True)]
    return {
        "block_out_channels": widths,
        "layers_per_block": [shapes.count(f"{group}.resnets") for group in groups],
        "downsample_type": _kinds(folds),
        "spatio_temporal_scaling": [True] * len(stages),
        "encoder_causal": True,
    }


def _decoder(shapes: Shapes) -> Config:
    """diffusers lists the decoder's settings from the pixels inwards, against the order in which they run."""
    stages = [f"decoder.up_blocks.{i}" for i in reversed(range(shapes.count("decoder.up_blocks")))]
    upsamplers = [f"{stage}.upsamplers.0.conv.conv" for stage in stages]
    widths = [shapes.outputs(f"{stage}.resnets.0.conv1.conv") for stage in stages]
    folds = [shapes.outputs(conv) / width for conv, width in zip(upsamplers, widths, strict=True)]
    is_usual = set(folds) == {8}
    later = Unknown("its upsamplers are those of LTX-2.3 or later, and the file's metadata does not give it")
    return {
        "decoder_block_out_channels": [shapes.inputs(conv) for conv in upsamplers],
        "decoder_layers_per_block": [shapes.count(f"{group}.resnets") for group in (*stages, "decoder.mid_block")],
        "upsample_factor": [
            exact_ratio(shapes.inputs(conv), width, f"{conv}'s input width", "its stage's")
            for conv, width in zip(upsamplers, widths, strict=True)
        ],
        "upsample_type": _kinds(folds)[::-1],  # this one alone runs outwards
        "upsample_residual": [True] * len(stages) if is_usual else later,
        "decoder_spatial_padding_mode": "reflect" if is_usual else later,
        "decoder_spatio_temporal_scaling": [True] * len(stages),
        "decoder_inject_noise": [False] * (len(stages) + 1),
        "decoder_causal": False,
        "timestep_conditioning": shapes.has("decoder.time_embedder"),
    }


def _kinds(folds: list[float]) -> list[str]:
    if not all(fold in _STRIDES for fold in folds):
        raise CheckpointError(f"This LTX variant is not supported: its resamplers fold {folds} positions.")
    return [_STRIDES[int(fold)] for fold in folds]


def infer_ltx_video(shapes: Shapes) -> Config:
    """The config of LTX-Video 0.9.5 and later."""
    config = _ltx(shapes, "LTXVideo095DownBlock3D")
    del config["upsample_type"], config["decoder_spatial_padding_mode"]  # this class has one kind of each
    return config


def infer_ltx_2(shapes: Shapes) -> Config:
    """The config of LTX-2."""
    config = _ltx(shapes, "LTX2VideoDownBlock3D")
    return config | {
        "block_out_channels": config["block_out_channels"][1:],  # this class takes the first from latent_channels
        "encoder_spatial_padding_mode": "zeros",
    }
