"""Works out the config of an LTX VAE from tensor shapes. Padding and causality are taken as published."""

import math

from jaxvae.families.common.evidence import Evidence, Fields, Unknown, exact_ratio
from jaxvae.families.ltx._config import FACTORS, FOLDING, LTX_2, LTX_2_BLOCK, PADDING_FIELDS
from jaxvae.families.ltx._files import from_metadata

_STRIDES = {math.prod(factors): kind for kind, factors in FACTORS.items()}  # by the positions that they fold


def _ltx(evidence: Evidence, down_block: str) -> Fields:
    inputs, usual = evidence.inputs("encoder.conv_in.conv"), LTX_2["patch_size"]
    patch = usual if inputs % usual**2 == 0 else math.isqrt(exact_ratio(inputs, 3, "encoder.conv_in's inputs", "RGB's"))
    encoder = _encoder(evidence)
    strides = encoder["downsample_type"]
    return {
        **encoder,
        **_decoder(evidence),
        "in_channels": inputs // patch**2,
        "out_channels": evidence.outputs("decoder.conv_out.conv") // patch**2,
        "latent_channels": evidence.inputs("decoder.conv_in.conv"),
        "down_block_types": [down_block] * len(strides),
        "patch_size": patch,
        "spatial_compression_ratio": patch * 2 ** (len(strides) - strides.count("temporal")),
        "temporal_compression_ratio": 2 ** (len(strides) - strides.count("spatial")),
    }


def _encoder(evidence: Evidence) -> Fields:
    stages = [f"encoder.down_blocks.{i}" for i in range(evidence.count("encoder.down_blocks"))]
    groups = [*stages, "encoder.mid_block"]
    widths = [evidence.outputs(f"{group}.resnets.0.conv1.conv") for group in groups]
    if any(f"{stage}.downsamplers.0.conv.weight" in evidence.shapes for stage in stages):
        raise ValueError(
            "The config of this LTX variant cannot be inferred: its downsamplers are strided, as in LTX-Video 0.9.0. "
            "Load its diffusers folder, or pass the path of its config.json as config=."
        )
    folds = [w / evidence.outputs(f"{s}.downsamplers.0.conv.conv") for s, w in zip(stages, widths[1:], strict=True)]
    return {
        "block_out_channels": widths,
        "layers_per_block": [evidence.count(f"{group}.resnets") for group in groups],
        "downsample_type": _kinds(folds),
        "spatio_temporal_scaling": [True] * len(stages),
    }


def _decoder(evidence: Evidence) -> Fields:
    """diffusers lists the decoder's settings from the pixels inwards, against the order in which they run."""
    stages = [f"decoder.up_blocks.{i}" for i in reversed(range(evidence.count("decoder.up_blocks")))]
    upsamplers = [f"{stage}.upsamplers.0.conv.conv" for stage in stages]
    widths = [evidence.outputs(f"{stage}.resnets.0.conv1.conv") for stage in stages]
    folds = [evidence.outputs(conv) / width for conv, width in zip(upsamplers, widths, strict=True)]
    is_usual = set(folds) == {8}
    later = Unknown("its upsamplers are those of LTX-2.3 or later, and the file's metadata does not give it")
    return {
        "decoder_block_out_channels": [evidence.inputs(conv) for conv in upsamplers],
        "decoder_layers_per_block": [evidence.count(f"{group}.resnets") for group in (*stages, "decoder.mid_block")],
        "upsample_factor": [
            exact_ratio(evidence.inputs(conv), width, f"{conv}'s input width", "its stage's")
            for conv, width in zip(upsamplers, widths, strict=True)
        ],
        "upsample_type": _kinds(folds)[::-1],  # this one alone runs outwards
        "upsample_residual": [True] * len(stages) if is_usual else later,
        "decoder_spatial_padding_mode": "reflect" if is_usual else later,
        "decoder_spatio_temporal_scaling": [True] * len(stages),
        "decoder_inject_noise": [False] * (len(stages) + 1),
        "decoder_causal": False,
        "timestep_conditioning": evidence.has("decoder.time_embedder"),
    }


def _kinds(folds: list[float]) -> list[str]:
    if not all(fold in _STRIDES for fold in folds):
        raise ValueError(f"This LTX variant is not supported: its resamplers fold {folds} positions.")
    return [_STRIDES[int(fold)] for fold in folds]


def infer_ltx_video(evidence: Evidence) -> Fields:
    """The config of LTX-Video 0.9.5 and later."""
    config = _ltx(evidence, FOLDING)
    del config["upsample_type"], config["decoder_spatial_padding_mode"]  # this class has one kind of each
    # It always pads with zeros. Any other mode stays in, for the model to refuse.
    hinted = from_metadata(evidence).items()
    return config | {name: value for name, value in hinted if not (name in PADDING_FIELDS and value == "zeros")}


def infer_ltx_2(evidence: Evidence) -> Fields:
    """The config of LTX-2."""
    config = _ltx(evidence, LTX_2_BLOCK)
    return config | {
        "block_out_channels": config["block_out_channels"][1:],  # this class takes the first from latent_channels
        **from_metadata(evidence),
    }
