"""The list of families, and the way from a config to a model."""

import importlib
import math
from collections.abc import Mapping
from typing import Any, cast

import jax
from flax import nnx

from jaxvae.families.common.base import ConfiguredVAE
from jaxvae.families.common.record import Family

# Modules that list their records in `FAMILIES`. Where a file fits several equally well, the first is taken.
HOMES = (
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


def families() -> dict[str, Family]:
    """Every record, by its name."""
    return {family.name: family for home in HOMES for family in importlib.import_module(home).FAMILIES}


def by_class() -> dict[str, Family]:
    """A record for each `_class_name`. Families that share a class share its defaults and tables."""
    return {family.class_name: family for family in reversed(families().values())}


def record_of(model: object) -> Family | None:
    """The record of a model's family, or None for any other object, such as a VAE of the user's own."""
    return families()[model.family] if isinstance(model, ConfiguredVAE) else None


def record_for(config: Mapping[str, Any]) -> Family:
    """The record of the family that a config describes."""
    name = config.get("_class_name")
    for family in families().values():
        if family.class_name == name and family.describes(config):
            return family
    raise ValueError(f"The config's _class_name is {name!r}, but jaxvae implements {sorted(by_class())}.")


def build(
    config: Mapping[str, Any],
    *,
    dtype: Any = "float32",
    param_dtype: Any = None,
    precision: Any = None,
    rngs: nnx.Rngs,
) -> ConfiguredVAE:
    """See `jaxvae.models.build`."""
    family = record_for(config)
    return family.network(family, config, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)


def abstract_model(
    config: Mapping[str, Any],
    *,
    dtype: Any = "float32",
    param_dtype: Any = None,
    precision: Any = None,
    most_tensors: float = math.inf,
) -> ConfiguredVAE:
    """A model whose weights are shapes only. Building stops with an error once it has `most_tensors` of them."""

    def model() -> ConfiguredVAE:
        rngs = cast(nnx.Rngs, _UnusedKeys(most_tensors))
        return build(config, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)

    try:
        return jax.eval_shape(model)
    except (TypeError, IndexError, ZeroDivisionError, OverflowError) as error:
        defaults = record_for(config).defaults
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
