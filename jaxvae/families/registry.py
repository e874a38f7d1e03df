"""Lists the families, and builds a model from a config."""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack, cast

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxvae.families.common.family import Family
from jaxvae.runtime.options import automatic_dtype, float_dtype, precision_name
from jaxvae.vae.model import VAE

# Modules that list their families in `FAMILIES`. Where a file fits several equally well, the first is taken.
MODULES = (
    "jaxvae.families.wan",
    "jaxvae.families.hunyuan",
    "jaxvae.families.hunyuan15",
    "jaxvae.families.ltx",
    "jaxvae.families.cogvideox",
    "jaxvae.families.autoencoder_kl",
    "jaxvae.families.flux2",
    "jaxvae.families.tiny",
    "jaxvae.families.dc_ae",
    "jaxvae.families.minimax_h3",
)


class Numerics(TypedDict, total=False):
    """The keywords of `build` that say in which precision a model computes and stores its weights."""

    dtype: DTypeLike
    param_dtype: DTypeLike | None
    precision: str | jax.lax.Precision | None


def families() -> dict[str, Family]:
    """Returns every family, by its name."""
    return {family.name: family for module in MODULES for family in importlib.import_module(module).FAMILIES}


def by_class() -> dict[str, Family]:
    """Returns a family for each `_class_name`. Families that share a class share its defaults and tables."""
    return {family.class_name: family for family in reversed(families().values())}


def family_of(model: object) -> Family | None:
    """Returns a model's family, or None for any other object, such as a VAE of the user's own."""
    return families().get(model.family) if isinstance(model, VAE) else None


def family_for(config: Mapping[str, Any]) -> Family:
    """Returns the family that a config describes."""
    name = config.get("_class_name")
    for family in families().values():
        if family.class_name == name and family.describes(config):
            return family
    raise ValueError(f"The config's _class_name is {name!r}, but jaxvae implements {sorted(by_class())}.")


def build(
    config: Mapping[str, Any],
    *,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike | None = None,
    precision: str | jax.lax.Precision | None = None,
    rngs: nnx.Rngs,
) -> VAE:
    """Returns a freshly initialised model for a diffusers config, whose `_class_name` says which family it is.

    Args:
        config: The fields of a diffusers `config.json`.
        dtype: The dtype of the arithmetic's operands and the results: "float32", "bfloat16" or "float16". "auto" takes
            the fastest that the model is right in on the default device.
        param_dtype: The dtype of the stored weights; by default `dtype`.
        precision: "highest" makes float32 true float32 on accelerators.
        rngs: The source of the random weights.
    """
    family = family_for(config)
    complete = family.complete_config(config)
    precision = precision_name(precision)
    if is_auto := isinstance(dtype, str) and dtype == "auto":
        dtype, precision = automatic_dtype(
            param_dtype,
            precision,
            is_convolutional=family.is_convolutional,
            suits_bfloat16=family.suits_bfloat16(complete),
        )
    dtype = float_dtype("dtype", dtype)
    spec, encoder, decoder, attributes = family.networks(complete, dtype, rngs)
    releases = " or ".join(map(repr, family.releases or [family.name] * bool(family.scaling)))
    spec = dataclasses.replace(
        spec,
        family=family.name,
        config=complete,
        dtype=dtype,
        precision=precision,
        is_convolutional=family.is_convolutional,
        encodes_in_float32=is_auto and family.has_sensitive_encoder,
        is_framewise=family.is_framewise or not spec.is_video,
        tiles=family.tiles(complete),
        scaling_hint=f"Load it with {f'family={releases}, or with ' if releases else ''}the values in config=.",
    )
    vae = VAE(encoder, decoder, spec=spec)
    for name, value in attributes.items():
        setattr(vae, name, value)
    stored = dtype if param_dtype is None else float_dtype("param_dtype", param_dtype)
    for path, parameter in nnx.to_flat_state(nnx.state(vae, nnx.Param)):
        # A scalar costs nothing to keep, and one that multiplies angles needs its digits.
        keeps_float32 = family.keeps_float32(path) or (spec.encodes_in_float32 and path[0] == "encoder")
        if parameter.ndim and (stored.itemsize > 2 or not keeps_float32):
            parameter.set_value(parameter[...].astype(stored))
    return vae


def abstract_model(config: Mapping[str, Any], *, most_tensors: float = math.inf, **options: Unpack[Numerics]) -> VAE:
    """Builds a model whose weights are shapes only. It stops with an error once it has `most_tensors` of them."""
    try:
        return jax.eval_shape(lambda: build(config, rngs=cast(nnx.Rngs, _UnusedKeys(most_tensors)), **options))
    except (TypeError, IndexError, ZeroDivisionError, OverflowError) as error:
        defaults = family_for(config).defaults
        empty = [
            f"{name}={value!r}" for name, value in config.items() if _is_empty(value) > _is_empty(defaults.get(name, 0))
        ]
        raise ValueError(
            f"No {config.get('_class_name')} can be built from this config ({error}). "
            f"Check {', '.join(empty) or 'its sizes and the lengths of its lists'}."
        ) from error


def _is_empty(value: object) -> bool:
    """Returns whether a field's value is a size of 0, an empty list, or a list that holds a size of 0."""
    if isinstance(value, list | tuple):
        return not value or any(map(_is_empty, value))
    return type(value) in (int, float) and value == 0


class _UnusedKeys:
    """Answers `rngs.params()` with one key, and counts the calls. Deriving new keys would be most of a build's time."""

    def __init__(self, most: float) -> None:
        self._key, self._most, self._given = jax.random.key(0), most, 0

    def params(self) -> jax.Array:
        self._given += 1
        if self._given > self._most:
            raise ValueError(
                f"The config describes a model of over {self._most:,} tensors, far more than the weights hold. "
                "Check that the weights and the config belong together."
            )
        return self._key
