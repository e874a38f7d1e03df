"""FLUX.2: AutoencoderKL's network, with a batch norm's statistics for patches of its latents."""

import dataclasses
import math

import jax
import numpy as np
from flax import nnx

from jaxvae.families.autoencoder_kl import AUTOENCODER_KL, autoencoder_kl, single_file
from jaxvae.families.common.checkpoint import CheckpointInfo, Fields, RenameTable, Unknown
from jaxvae.families.common.family import Match, Networks
from jaxvae.families.common.interop import Interop, Musubi, SingleFile
from jaxvae.runtime.config import Config
from jaxvae.runtime.spec import Model

_QUANT_CONVS = RenameTable({"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"})
"""The authors keep these two convolutions inside the encoder and the decoder."""
_SCALING_FIELDS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std", "force_upcast")


def flux2(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds FLUX.2's autoencoder, which normalises patches of latents by a batch norm's stored statistics."""
    stages = len(config.block_out_channels)
    holds = len(config.decoder_block_out_channels or config.block_out_channels) == stages
    config.require("decoder_block_out_channels", holds, f"{stages} widths, as block_out_channels has")
    config.require("patch_size", len(config.patch_size) == 2, "a pair (rows, columns)")
    spec, encoder, decoder, _ = autoencoder_kl(config, dtype, rngs)
    spec = dataclasses.replace(spec, patch=config.patch_size, stored_scaling=_stored_scaling)
    bn = nnx.BatchNorm(
        spec.normalized_channels, epsilon=config.batch_norm_eps, use_scale=False, use_bias=False, rngs=rngs
    )
    return Networks(spec, encoder, decoder, {"bn": bn})


def _stored_scaling(model: Model) -> tuple[jax.Array, jax.Array]:
    return model.bn.mean[...], jax.lax.rsqrt(model.bn.var[...] + model.bn.epsilon)


def _match(info: CheckpointInfo) -> Match:
    return Match.CERTAIN if info.has("bn") and AUTOENCODER_KL.match(info) else Match.NO


def _single_file(config: Config) -> SingleFile:
    file = single_file(config)
    settings = {**file.settings, **{name: FLUX_2.defaults[name] for name in ("batch_norm_eps", "patch_size")}}
    return dataclasses.replace(file, names=file.names | _QUANT_CONVS.inverted(), settings=settings)


def _infer(info: CheckpointInfo) -> Fields:
    config = {name: value for name, value in AUTOENCODER_KL.infer(info).items() if name not in _SCALING_FIELDS}
    stages = reversed(range(info.count("decoder.up_blocks")))
    widths = [info.outputs(f"decoder.up_blocks.{i}.resnets.0.conv1") for i in stages]
    packed = math.prod(info.shapes.get("bn.running_mean", ()))
    odd = Unknown(f"bn.running_mean does not hold a value for each of 2x2x{config['latent_channels']} latents")
    return config | {
        "sample_size": FLUX_2.defaults["sample_size"],
        "decoder_block_out_channels": None if widths == config["block_out_channels"] else widths,
        "patch_size": [2, 2] if packed == 4 * config["latent_channels"] else odd,
    }


FLUX_2 = dataclasses.replace(
    AUTOENCODER_KL,
    name="flux.2",
    networks=flux2,
    class_name="AutoencoderKLFlux2",
    defaults={
        **{name: value for name, value in AUTOENCODER_KL.defaults.items() if name not in _SCALING_FIELDS},
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
        "decoder_block_out_channels": None,
        "layers_per_block": 2,
        "latent_channels": 32,
        "sample_size": 1024,
        "batch_norm_eps": 1e-4,
        "batch_norm_momentum": 0.1,
        "patch_size": (2, 2),
    },
    types={**AUTOENCODER_KL.types, "decoder_block_out_channels": list[int] | None},
    ignored=frozenset({"force_upcast"}),
    match=_match,
    rename=lambda info: AUTOENCODER_KL.rename(info) | _QUANT_CONVS,
    infer=_infer,
    releases={},
    interop=Interop(
        comfyui="normalized",
        musubi=(
            Musubi("flux_2_dev", "f2d", "normalized", names_frames=False),
            Musubi("flux_2_klein_4b", "f2k4b", "normalized", names_frames=False),
            Musubi("flux_2_klein_9b", "f2k9b", "normalized", names_frames=False),
        ),
        single_file=_single_file,
    ),
    suits_bfloat16=lambda config: False,  # FLUX.1's config says so, and nothing says otherwise of these weights.
)
FAMILIES = (FLUX_2,)
