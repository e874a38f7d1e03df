"""Recognises LTX's files, renames the authors' tensors, and infers the config from shapes and metadata."""

import json
import math
from typing import Any

from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, Rules, Unknown, exact_ratio
from jaxvae.families.common.family import Match
from jaxvae.families.ltx.config import FACTORS, LTX_2_BLOCK, LTX_2_DEFAULTS, PADDING_FIELDS, SPACE_TO_DEPTH

_BLOCKS = r"^(en|de)coder\.((up|down)_blocks\.\d+\.res_blocks|mid_block\.resnets)\.\d+\.conv1\.conv\."
_NORM_WITH_A_GAIN = r"\.norm1\."
_TIME_EMBEDDER = r"^decoder\.(last_)?time_embedder\."
_AUDIO = ("audio_vae.", "vocoder.", "av_ca_a2v_gate_adaln_single.", "audio_patchify_proj.")  # which LTX-2 alone has
_DENOISER = "patchify_proj."  # of either

# The embedded config: fields that shapes already give, fields of which one value is supported, and the rest.
_SHAPE_FIELDS = {"in_channels", "out_channels", "latent_channels", "patch_size", "timestep_conditioning"}
_SHAPE_FIELDS |= {"encoder_base_channels", "decoder_base_channels", "encoder_blocks", "blocks"}
FIXED_FIELDS = {
    "_class_name": "CausalVideoAutoencoder",
    "dims": 3,
    "norm_layer": "pixel_norm",
    "latent_log_var": "uniform",
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
_COPIED_FIELDS = {"causal_decoder": "decoder_causal", "scaling_factor": "scaling_factor"}


OUTER_NAMES = RenameTable(
    {
        "per_channel_statistics.mean-of-means": "latents_mean",
        "per_channel_statistics.std-of-means": "latents_std",
        "decoder.last_time_embedder": "decoder.time_embedder",
        "decoder.last_scale_shift_table": "decoder.scale_shift_table",
    }
)


def match(info: CheckpointInfo, *, ltx_2: bool) -> Match:
    if not info.has_name(_BLOCKS) or info.has_name(_NORM_WITH_A_GAIN):
        return Match.NO
    return Match.LIKELY if _is_ltx_2(info) == ltx_2 else Match.POSSIBLE


def _is_ltx_2(info: CheckpointInfo) -> bool:
    """Tells LTX-2 from LTX-Video by the file's other contents. They differ in padding, which shapes do not show."""
    embedded = _embedded_configs(info)
    modes = {str(embedded["vae"].get(name, "zeros")) for name in (*PADDING_FIELDS, "spatial_padding_mode")}
    if modes != {"zeros"} or "audio_vae" in embedded or info.file_has(*_AUDIO):
        return True
    return not (info.file_has(_DENOISER) or info.has_name(_TIME_EMBEDDER))


def authors_names(info: CheckpointInfo) -> RenameTable:
    """Returns the table for the authors' layout, which alternates residual groups (even) and resamplers (odd)."""
    innermost = max(info.indices("encoder.down_blocks.{i}.res_blocks"), default=None)

    def down(i: int) -> str:
        return "encoder.mid_block" if i == innermost else f"encoder.down_blocks.{i // 2}"

    def up(i: int) -> str:
        return "decoder.mid_block" if i == 0 else f"decoder.up_blocks.{(i - 1) // 2}"

    blocks: Rules = {
        "encoder.down_blocks.{i}.res_blocks": lambda i: f"{down(i)}.resnets",
        "encoder.down_blocks.{i}.conv": lambda i: f"{down(i)}.downsamplers.0.conv",
        "decoder.up_blocks.{i}.res_blocks": lambda i: f"{up(i)}.resnets",
        "decoder.up_blocks.{i}.time_embedder": lambda i: f"{up(i)}.time_embedder",
        "decoder.up_blocks.{i}.conv": lambda i: f"{up(i)}.upsamplers.0.conv",
    }
    # Both layouts have an `up_blocks.{i}.time_embedder`, numbered differently, so diffusers' must not meet these rules.
    return RenameTable() if innermost is None else OUTER_NAMES | RenameTable(blocks)


def _from_metadata(info: CheckpointInfo) -> Fields:
    """Returns the diffusers fields that the config embedded in an LTX file gives, and shapes do not."""
    stated = _embedded_configs(info)["vae"]
    fields: Fields = {}
    unsupported = []
    for name, value in stated.items():
        if name in FIXED_FIELDS:
            unsupported += [] if value == FIXED_FIELDS[name] else [f"{name}={value!r}"]
        elif name in _COPIED_FIELDS or name in PADDING_FIELDS:
            fields[_COPIED_FIELDS.get(name, name)] = value
        elif name == "decoder_blocks":
            fields["upsample_residual"] = _upsampler_shortcuts(value)
        elif not (name in _SHAPE_FIELDS or name == "spatial_padding_mode" or name.startswith("_")):
            unsupported.append(f"{name}={value!r}")
    if unsupported:
        raise ValueError(
            f"This LTX variant is not supported: its config has {', '.join(unsupported)}. "
            "If that does not change the network, pass a whole diffusers config as config=."
        )
    if "spatial_padding_mode" in stated:  # as in the authors' code, this one wins, and applies to both halves
        fields |= dict.fromkeys(PADDING_FIELDS, stated["spatial_padding_mode"])
    return fields


def _upsampler_shortcuts(blocks: Any) -> list[bool]:
    """Returns which upsamplers have a shortcut, from the pixels inwards, as the authors and diffusers list them."""
    try:
        return [bool(options.get("residual", False)) for kind, options in blocks if kind.startswith("compress")]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("The config in its metadata is damaged: 'decoder_blocks' is not a list of blocks.") from error


def _embedded_configs(info: CheckpointInfo) -> Fields:
    """Returns the configs of all the models that the file was made with. There is always one for "vae"."""
    try:
        configs = json.loads(info.metadata.get("config", "{}"))
        return configs | {"vae": dict(configs.get("vae", {}))}
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The config in its metadata is damaged ({error}). Download it again.") from error


_STRIDES = {math.prod(factors): kind for kind, factors in FACTORS.items()}  # by the positions that they fold


def _infer(info: CheckpointInfo, down_block: str) -> Fields:
    """Returns the fields that shapes give. Padding and causality are taken as published."""
    inputs, usual = info.inputs("encoder.conv_in.conv"), LTX_2_DEFAULTS["patch_size"]
    patch = usual if inputs % usual**2 == 0 else math.isqrt(exact_ratio(inputs, 3, "encoder.conv_in's inputs", "RGB's"))
    encoder = _infer_encoder(info)
    strides = encoder["downsample_type"]
    return {
        **encoder,
        **_infer_decoder(info),
        "in_channels": inputs // patch**2,
        "out_channels": info.outputs("decoder.conv_out.conv") // patch**2,
        "latent_channels": info.inputs("decoder.conv_in.conv"),
        "down_block_types": [down_block] * len(strides),
        "patch_size": patch,
        "spatial_compression_ratio": patch * 2 ** (len(strides) - strides.count("temporal")),
        "temporal_compression_ratio": 2 ** (len(strides) - strides.count("spatial")),
    }


def _infer_encoder(info: CheckpointInfo) -> Fields:
    stages = [f"encoder.down_blocks.{i}" for i in range(info.count("encoder.down_blocks"))]
    groups = [*stages, "encoder.mid_block"]
    widths = [info.outputs(f"{group}.resnets.0.conv1.conv") for group in groups]
    if any(f"{stage}.downsamplers.0.conv.weight" in info.shapes for stage in stages):
        raise ValueError(
            "The config of this LTX variant cannot be inferred: its downsamplers are strided, as in LTX-Video 0.9.0. "
            "Load its diffusers folder, or pass the path of its config.json as config=."
        )
    folds = [w / info.outputs(f"{s}.downsamplers.0.conv.conv") for s, w in zip(stages, widths[1:], strict=True)]
    return {
        "block_out_channels": widths,
        "layers_per_block": [info.count(f"{group}.resnets") for group in groups],
        "downsample_type": _kinds(folds),
        "spatio_temporal_scaling": [True] * len(stages),
    }


def _infer_decoder(info: CheckpointInfo) -> Fields:
    """Infers the decoder's fields, which diffusers lists from the pixels inwards, against the order of running."""
    stages = [f"decoder.up_blocks.{i}" for i in reversed(range(info.count("decoder.up_blocks")))]
    upsamplers = [f"{stage}.upsamplers.0.conv.conv" for stage in stages]
    widths = [info.outputs(f"{stage}.resnets.0.conv1.conv") for stage in stages]
    folds = [info.outputs(conv) / width for conv, width in zip(upsamplers, widths, strict=True)]
    is_usual = set(folds) == {8}
    later = Unknown("its upsamplers are those of LTX-2.3 or later, and the file's metadata does not give it")
    return {
        "decoder_block_out_channels": [info.inputs(conv) for conv in upsamplers],
        "decoder_layers_per_block": [info.count(f"{group}.resnets") for group in (*stages, "decoder.mid_block")],
        "upsample_factor": [
            exact_ratio(info.inputs(conv), width, f"{conv}'s input width", "its stage's")
            for conv, width in zip(upsamplers, widths, strict=True)
        ],
        "upsample_type": _kinds(folds)[::-1],  # this one alone runs outwards
        "upsample_residual": [True] * len(stages) if is_usual else later,
        "decoder_spatial_padding_mode": "reflect" if is_usual else later,
        "decoder_spatio_temporal_scaling": [True] * len(stages),
        "decoder_inject_noise": [False] * (len(stages) + 1),
        "decoder_causal": False,
        "timestep_conditioning": info.has("decoder.time_embedder"),
    }


def _kinds(folds: list[float]) -> list[str]:
    if not all(fold in _STRIDES for fold in folds):
        raise ValueError(f"This LTX variant is not supported: its resamplers fold {folds} positions.")
    return [_STRIDES[int(fold)] for fold in folds]


def infer_ltx_video(info: CheckpointInfo) -> Fields:
    """Infers the config of LTX-Video 0.9.5 or later."""
    config = _infer(info, SPACE_TO_DEPTH)
    del config["upsample_type"], config["decoder_spatial_padding_mode"]  # this class has one kind of each
    # It always pads with zeros. Any other mode stays in, for the model to refuse.
    hinted = _from_metadata(info).items()
    return config | {name: value for name, value in hinted if not (name in PADDING_FIELDS and value == "zeros")}


def infer_ltx_2(info: CheckpointInfo) -> Fields:
    config = _infer(info, LTX_2_BLOCK)
    del config["block_out_channels"][0]  # This class takes the first from latent_channels.
    return config | _from_metadata(info)
