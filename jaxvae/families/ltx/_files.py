"""LTX's files: how to tell them, the authors' names, and the config in their metadata."""

import json
from typing import Any

from jaxvae.families.common.evidence import Evidence, Fields
from jaxvae.families.common.names import Rules, Table
from jaxvae.families.common.record import Match
from jaxvae.families.ltx._config import PADDING_FIELDS

_BLOCKS = r"^(en|de)coder\.((up|down)_blocks\.\d+\.res_blocks|mid_block\.resnets)\.\d+\.conv1\.conv\."
_NORM_WITH_A_GAIN = r"\.norm1\."
_TIME_EMBEDDER = r"^decoder\.(last_)?time_embedder\."
_AUDIO = ("audio_vae.", "vocoder.", "av_ca_a2v_gate_adaln_single.", "audio_patchify_proj.")  # which LTX-2 alone has
_DENOISER = "patchify_proj."  # of either

# The embedded config: fields that shapes already give, fields of which one value is supported, and the rest.
_SHAPE_FIELDS = {"in_channels", "out_channels", "latent_channels", "patch_size", "timestep_conditioning"} | {
    "encoder_base_channels",
    "decoder_base_channels",
    "encoder_blocks",
    "blocks",
}
FIXED_FIELDS = {
    "_class_name": "CausalVideoAutoencoder",
    "dims": 3,
    "norm_layer": "pixel_norm",
    "latent_log_var": "uniform",
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
_COPIED_FIELDS = {"causal_decoder": "decoder_causal", "scaling_factor": "scaling_factor"}


def match_ltx_video(evidence: Evidence) -> Match:
    return _match(evidence, ltx_2=False)


def match_ltx_2(evidence: Evidence) -> Match:
    return _match(evidence, ltx_2=True)


def _match(evidence: Evidence, *, ltx_2: bool) -> Match:
    if not evidence.mentions(_BLOCKS) or evidence.mentions(_NORM_WITH_A_GAIN):
        return Match.NO
    return Match.LIKELY if _is_ltx_2(evidence) == ltx_2 else Match.POSSIBLE


def _is_ltx_2(evidence: Evidence) -> bool:
    """The two differ in how the decoder pads, which leaves no trace in its tensors."""
    embedded = _embedded_configs(evidence)
    modes = {str(embedded["vae"].get(name, "zeros")) for name in (*PADDING_FIELDS, "spatial_padding_mode")}
    if modes != {"zeros"} or "audio_vae" in embedded or evidence.lies_beside(*_AUDIO):
        return True
    return not (evidence.lies_beside(_DENOISER) or evidence.mentions(_TIME_EMBEDDER))


def authors_names(evidence: Evidence) -> Table:
    """The authors alternate residual groups (even) and resamplers (odd). diffusers' mid blocks are the innermost."""
    innermost = max(evidence.indices("encoder.down_blocks.{i}.res_blocks"), default=None)

    def down(i: int) -> str:
        return "encoder.mid_block" if i == innermost else f"encoder.down_blocks.{i // 2}"

    def up(i: int) -> str:
        return "decoder.mid_block" if i == 0 else f"decoder.up_blocks.{(i - 1) // 2}"

    blocks: Rules = {
        "per_channel_statistics.mean-of-means": "latents_mean",
        "per_channel_statistics.std-of-means": "latents_std",
        "encoder.down_blocks.{i}.res_blocks": lambda i: f"{down(i)}.resnets",
        "encoder.down_blocks.{i}.conv": lambda i: f"{down(i)}.downsamplers.0.conv",
        "decoder.up_blocks.{i}.res_blocks": lambda i: f"{up(i)}.resnets",
        "decoder.up_blocks.{i}.time_embedder": lambda i: f"{up(i)}.time_embedder",
        "decoder.up_blocks.{i}.conv": lambda i: f"{up(i)}.upsamplers.0.conv",
        "decoder.last_time_embedder": "decoder.time_embedder",
        "decoder.last_scale_shift_table": "decoder.scale_shift_table",
    }
    # Both layouts have an `up_blocks.{i}.time_embedder`, numbered differently, so diffusers' must not meet these rules.
    return Table(blocks if innermost is not None else {})


def from_metadata(evidence: Evidence) -> Fields:
    """The diffusers fields that the config embedded in an LTX file gives, and shapes do not."""
    stated = _embedded_configs(evidence)["vae"]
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
    """Both the authors and diffusers list the decoder's blocks from the pixels inwards."""
    try:
        return [bool(options.get("residual", False)) for kind, options in blocks if kind.startswith("compress")]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("The config in its metadata is damaged: 'decoder_blocks' is not a list of blocks.") from error


def _embedded_configs(evidence: Evidence) -> Fields:
    """Those of all the models that the file was made with. There is always one for "vae"."""
    try:
        configs = json.loads(evidence.metadata.get("config", "{}"))
        return configs | {"vae": dict(configs.get("vae", {}))}
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The config in its metadata is damaged ({error}). Download it again.") from error
