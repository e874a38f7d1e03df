"""A model that is built from a config."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.families.common.record import Family
from jaxvae.models import VAE
from jaxvae.models.config import Config
from jaxvae.models.options import float_dtype, precision_name
from jaxvae.nn import Step


class Buffer(nnx.Variable[jax.Array]):
    """Stored with the weights, but not trained. It keeps the dtype that it is made with, which may be an integer."""


class ConfiguredVAE(VAE):
    """A family's network. A subclass defines `_build` and `_statistics`."""

    def __init__(
        self,
        family: Family,
        config: Mapping[str, Any],
        *,
        dtype: Any = "float32",
        param_dtype: Any = None,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.family = family.name
        config = family.typed(config)
        self.config = Config.complete(config, family.class_name, family.defaults, family.fixed, family.ignored)
        self.dtype = float_dtype("dtype", dtype)
        self.precision = precision_name(precision)
        self._build(self.config, rngs)
        self.is_framewise = family.for_pictures or not self.is_video
        self.tiles = family.tiles(self.config)
        self._overflows_float16 = bool(family.overflows_float16(self.config))
        releases = " or ".join(map(repr, family.releases or [family.name] * bool(family.scaling)))
        self._scaling_hint = f"Load it with {f'family={releases}, or with ' if releases else ''}the values in config=."

        stored = self.dtype if param_dtype is None else float_dtype("param_dtype", param_dtype)
        for path, parameter in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            # A scalar costs nothing to keep, and one that multiplies angles needs its digits.
            if parameter.ndim and (stored.itemsize > 2 or not family.keeps_float32(path)):
                parameter.set_value(parameter[...].astype(stored))

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        """Sets the ratios and channels, `encoder` and `decoder`. Keys come from `rngs.params()` alone."""
        raise NotImplementedError

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        if not (self._overflows_float16 and x.dtype == jnp.float16):  # bfloat16 has the range of float32.
            return super()._advance(direction, x, state, step)
        y, state = super()._advance(direction, x.astype(jnp.float32), state, step)
        return y.astype(x.dtype), state


def check_statistics(config: Config, channels: int) -> None:
    """Refuses a config whose means or deviations of the latents are not one for each channel."""
    for name in ("latents_mean", "latents_std"):
        if config[name] is not None and len(config[name]) != channels:
            raise ValueError(
                f"The config's {name} has {len(config[name])} values, but needs one for each of {channels} channels."
            )
