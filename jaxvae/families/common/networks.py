"""What a family builds from its config: two networks, and the `Spec` that describes them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxvae.nn import Layer
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.spec import Spec, Statistic


class Buffer(nnx.Variable[jax.Array]):
    """Is stored with the weights, but not trained. It keeps the dtype that it is made with, which may be an integer."""


class Networks(NamedTuple):
    """The parts of a model. The registry adds the family's name, the config and the caller's dtype to the `Spec`."""

    spec: Spec
    encoder: Layer | None
    decoder: Layer | None
    attributes: Mapping[str, nnx.Module | nnx.Variable[jax.Array]] = MappingProxyType({})
    """Weights that belong to neither network, by the name of the model's attribute for each."""


def scale_from_std(std: tuple[float, ...] | None, factor: float | None = 1.0) -> Statistic:
    """Returns the scale that divides each channel by its deviation and multiplies it by `factor`, if both are known."""
    return None if std is None or factor is None else tuple(factor / value if value else float("inf") for value in std)


def usual_spec(config: Config, space_ratio: int, frames: FrameRatio | None, **more: Any) -> Spec:
    """Returns the `Spec` of a model whose config names its channels and its latents' scale in diffusers' usual way."""
    channels = {"pixel_channels": config.in_channels, "decoded_channels": config.get("out_channels")}
    fields = {"latent_channels": config.latent_channels, **channels, "scale": config.get("scaling_factor"), **more}
    return Spec(space_ratio=space_ratio, frames=frames, **fields)
