"""LightTAE is LightX2V's retraining of TAEHV. It has the same tensors, but takes the large model's raw latents."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.families.common.evidence import Fields
from jaxvae.families.common.networks import Networks, scale_from_std
from jaxvae.families.hunyuan15 import HUNYUAN_VIDEO_15
from jaxvae.families.tiny.taehv import ACTIVATIONS, taehv
from jaxvae.families.wan import WAN_2_1, WAN_2_2
from jaxvae.runtime.config import Config


def _fields(scaling: Mapping[str, Any], channels: int, *, act_fn: str, unit_range_pixels: bool) -> Fields:
    unscaled = {"latents_mean": (0.0,) * channels, "latents_std": (1.0,) * channels, "scaling_factor": 1.0}
    return {**unscaled, **scaling, "act_fn": act_fn, "unit_range_pixels": unit_range_pixels}


assert WAN_2_1.scaling and WAN_2_2.scaling and HUNYUAN_VIDEO_15.scaling
RELEASES = {
    (16, 1): _fields(WAN_2_1.scaling.fields, 16, act_fn="relu", unit_range_pixels=True),
    (48, 2): _fields(WAN_2_2.scaling.fields, 48, act_fn="relu", unit_range_pixels=True),
    (32, 2): _fields(HUNYUAN_VIDEO_15.scaling.fields, 32, act_fn="leaky_relu", unit_range_pixels=False),
}
"""Holds the config fields that shapes do not give, for each pair of latent channels and patch size."""


def lighttae(config: Config, dtype: np.dtype, rngs: nnx.Rngs) -> Networks:
    """Builds TAEHV's networks with the activation, the range of pixels and the latent scaling that the config gives."""
    config.require("act_fn", config.act_fn in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    networks, scale = taehv(config, dtype, rngs), scale_from_std(config.latents_std, config.scaling_factor)
    return networks._replace(spec=dataclasses.replace(networks.spec, shift=config.latents_mean, scale=scale))
