"""Finds the family for a config."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxvae.families._autoencoder_kl import AutoencoderKL
from jaxvae.families._base import ConfiguredVAE
from jaxvae.families._cogvideox import CogVideoX
from jaxvae.families._hunyuan import HunyuanVideo
from jaxvae.families._hunyuan15 import HunyuanVideo15
from jaxvae.families._ltx import LTX2, LTXVideo
from jaxvae.families._wan import QwenImage, Wan
from jaxvae.models import VAE

_FAMILIES: tuple[type[ConfiguredVAE], ...] = (
    Wan,
    QwenImage,
    HunyuanVideo,
    HunyuanVideo15,
    LTXVideo,
    LTX2,
    CogVideoX,
    AutoencoderKL,
)


def build(
    config: Mapping[str, Any],
    *,
    dtype: Any = "float32",
    param_dtype: Any = None,
    precision: Any = None,
    rngs: nnx.Rngs,
) -> VAE:
    """See `jaxvae.models.build`."""
    families = {family._class_name: family for family in _FAMILIES}
    name = config.get("_class_name")
    if name not in families:
        raise ValueError(f"The config's _class_name is {name!r}, but jaxvae implements {sorted(families)}.")
    return families[name](config, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
