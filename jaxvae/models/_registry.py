"""Finds the family for a config."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxvae.models._autoencoder_kl import AutoencoderKL
from jaxvae.models._base import VAE
from jaxvae.models._cogvideox import CogVideoX
from jaxvae.models._hunyuan import HunyuanVideo
from jaxvae.models._hunyuan15 import HunyuanVideo15
from jaxvae.models._ltx import LTX2, LTXVideo
from jaxvae.models._wan import QwenImage, Wan

_FAMILIES: tuple[type[VAE], ...] = (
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
    """A freshly initialised model from a diffusers config, whose `_class_name` says which family it is.

    Args:
        dtype: Of the arithmetic's operands and the results: "float32", "bfloat16" or "float16".
        param_dtype: Of the stored weights; by default `dtype`.
        precision: "highest" makes float32 true float32 on accelerators.
    """
    families = {family._class_name: family for family in _FAMILIES}
    name = config.get("_class_name")
    if name not in families:
        raise ValueError(f"The config's _class_name is {name!r}, but jaxvae implements {sorted(families)}.")
    return families[name](config, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
