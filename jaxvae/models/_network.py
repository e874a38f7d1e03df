"""One step of a model's encoder or decoder, and what turns its output into the caller's result."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvae.models._posterior import Posterior
from jaxvae.models.options import Direction
from jaxvae.models.pixels import to_uint8
from jaxvae.nn import Step
from jaxvae.parallel.mesh import TIME, constrain

if TYPE_CHECKING:
    from jaxvae.models._base import VAE


class Fixed(NamedTuple):
    """The arrays that all the steps of a call share."""

    vae: "VAE"
    condition: Any


@dataclasses.dataclass(frozen=True)
class Network:
    """All that a step's program depends on, apart from its arrays and the devices."""

    direction: Direction
    implementation: str | None
    precision: str | None
    remat: bool
    clamps: bool
    """Whether to clamp to [-1, 1]. Tiles are blended first."""
    slots: int | None = None
    """How many latent frames a state that remembers them all has room for."""
    copies: int = 1
    """How many tiles of each sample lie one after another along the batch."""

    @property
    def choices(self) -> dict[str, Any]:
        return {"implementation": self.implementation, "remat": self.remat}

    def step(self, fixed: Fixed, x: jax.Array, state: Any, *, first: bool, last: bool) -> tuple[jax.Array, Any]:
        vae, condition = fixed
        if self.copies > 1:
            condition = jax.tree.map(lambda per_sample: jnp.concatenate([per_sample] * self.copies), condition)
        step = Step(first, last, condition, self.slots)
        x = constrain(x.astype(vae.dtype))
        with jax.default_matmul_precision(self.precision) if self.precision else contextlib.nullcontext():
            y, state = vae._advance(self.direction, x if vae.is_video else x[:, None], state, step)
        y = y if vae.is_video else y.squeeze(TIME)
        return jnp.clip(y, -1, 1) if self.clamps else y, None if last else jax.tree.map(constrain, state)


@dataclasses.dataclass(frozen=True)
class Finish:
    """From a network's output to a result. By default they are the same."""

    latent_channels: int | None = None
    """Makes a `Posterior` of an encoder's output, whose first channels are the means."""
    as_uint8: bool = False

    def __call__(self, y: jax.Array) -> Any:
        if self.latent_channels is None:
            return to_uint8(y) if self.as_uint8 else y
        mean, logvar = jnp.split(y, [self.latent_channels], -1)
        has_spread = logvar.shape[-1] > 0
        logvar = jnp.clip(logvar, -30, 20) if has_spread else jnp.array(-jnp.inf, mean.dtype)
        return Posterior(mean, jnp.broadcast_to(logvar, mean.shape))
