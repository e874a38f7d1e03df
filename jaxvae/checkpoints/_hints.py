"""What a checkpoint says about itself outside a diffusers config: the authors' configs, metadata and neighbours."""

from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._files import parse_json
from jaxvae.checkpoints._shapes import Config
from jaxvae.checkpoints._tensor import Contents

# The classes in the config.json of the authors' own HunyuanVideo folders. Other fields are named as in diffusers.
AUTHORS_CLASSES = {"AutoencoderKLCausal3D": "hunyuan-video", "AutoencoderKLConv3D": "hunyuan-video-1.5"}
_RENAMED_FIELDS = {
    "time_compression_ratio": "temporal_compression_ratio",
    "ffactor_temporal": "temporal_compression_ratio",
    "ffactor_spatial": "spatial_compression_ratio",
}
_TILING_FIELDS = ("sample_size", "sample_tsize")
_AUTHORS_BLOCKS = {"down_block_types": "DownEncoderBlockCausal3D", "up_block_types": "UpDecoderBlockCausal3D"}

# LTX's embedded config: fields that shapes already give, fields of which one value is supported, and the rest.
_LTX_SHAPE_FIELDS = {"in_channels", "out_channels", "latent_channels", "patch_size", "timestep_conditioning"} | {
    "encoder_base_channels",
    "decoder_base_channels",
    "encoder_blocks",
    "blocks",
}
_LTX_FIXED_FIELDS = {
    "_class_name": "CausalVideoAutoencoder",
    "dims": 3,
    "norm_layer": "pixel_norm",
    "latent_log_var": "uniform",
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
_LTX_PADDING_FIELDS = ("encoder_spatial_padding_mode", "decoder_spatial_padding_mode")
_LTX_COPIED_FIELDS = {"causal_decoder": "decoder_causal", "scaling_factor": "scaling_factor"}

# Which release an image VAE belongs to: by how the metadata's `modelspec.architecture` begins, and by a name that only
# that model's all-in-one file has. Playground 2.5 is laid out as SDXL but scales its latents otherwise.
_RELEASE_BY_METADATA = {
    "flux.1": "flux.1",
    "stable-diffusion-xl": "sdxl",
    "stable-diffusion-v1": "sd1.5",
    "stable-diffusion-v3": "sd3",
}
_RELEASE_BY_NEIGHBOUR = {
    "edm_mean": None,
    "double_blocks.": "flux.1",
    "joint_blocks.": "sd3",
    "conditioner.embedders.": "sdxl",
    "cond_stage_model.": "sd1.5",
}


def from_authors_config(stated: Mapping[str, Any]) -> Config:
    """The diffusers fields of a HunyuanVideo authors' config. Unknown ones pass through, for the model to refuse."""
    fields = {}
    for name, value in stated.items():
        is_usual_blocks = isinstance(value, list) and value == [_AUTHORS_BLOCKS.get(name)] * len(value)
        if not (name.startswith("_") or name in _TILING_FIELDS or value is None or is_usual_blocks):
            fields[_RENAMED_FIELDS.get(name, name)] = value
    return fields


def from_ltx_metadata(metadata: Mapping[str, str], where: str) -> Config:
    """The diffusers fields that the config embedded in an LTX file gives, and shapes do not."""
    stated: Config = parse_json(metadata.get("config", "{}"), f"The config in {where}").get("vae", {})
    if not isinstance(stated, dict):
        raise CheckpointError(f"The config in {where} is damaged: its 'vae' is not a JSON object.")
    fields: Config = {}
    unsupported = []
    for name, value in stated.items():
        if name in _LTX_FIXED_FIELDS:
            unsupported += [] if value == _LTX_FIXED_FIELDS[name] else [f"{name}={value!r}"]
        elif name in _LTX_COPIED_FIELDS or name in _LTX_PADDING_FIELDS:
            fields[_LTX_COPIED_FIELDS.get(name, name)] = value
        elif name == "decoder_blocks":
            fields["upsample_residual"] = _upsampler_shortcuts(value, where)
        elif not (name in _LTX_SHAPE_FIELDS or name == "spatial_padding_mode" or name.startswith("_")):
            unsupported.append(f"{name}={value!r}")
    if unsupported:
        raise CheckpointError(
            f"{where} holds an unsupported LTX variant: its config has {listing(unsupported)}. "
            "If that does not change the network, pass a whole diffusers config as config=."
        )
    if "spatial_padding_mode" in stated:  # as in the authors' code, this one wins, and applies to both halves
        fields |= dict.fromkeys(_LTX_PADDING_FIELDS, stated["spatial_padding_mode"])
    return fields


def _upsampler_shortcuts(blocks: Any, where: str) -> list[bool]:
    """Both the authors and diffusers list the decoder's blocks from the pixels inwards."""
    try:
        return [bool(options.get("residual", False)) for kind, options in blocks if kind.startswith("compress")]
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"The config in {where} is damaged: 'decoder_blocks' is not a list of blocks.") from error


def image_release(contents: Contents) -> str | None:
    """Which model an image VAE serves, if its file says so. Their shapes do not tell SD 1.5 from SDXL."""
    for part, release in _RELEASE_BY_NEIGHBOUR.items():
        if any(part in name for name in contents.tensors):
            return release
    stated = contents.metadata.get("modelspec.architecture", "").lower()
    return next((release for start, release in _RELEASE_BY_METADATA.items() if stated.startswith(start)), None)
