"""One step of an encoder or a decoder, and the epilogue that turns its output into the caller's result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.nn import Adapter, Conv, ConvTranspose, State, Step, is_plain_layer
from jaxvae.nn.streaming import check_streamable
from jaxvae.parallel.mesh import TIME, constrain, using
from jaxvae.runtime.options import Direction
from jaxvae.runtime.pixels import to_uint8
from jaxvae.runtime.posterior import Posterior
from jaxvae.runtime.spec import Model, Spec


class Shared(NamedTuple):
    """The arrays that all the steps of a call share."""

    model: Model
    timestep: jax.Array | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class StepFunction:
    """Runs a model's encoder or decoder on one chunk. Its fields are all that the step's program depends on."""

    spec: Spec
    direction: Direction
    implementation: str | None
    precision: str | None
    remat: bool
    clamps: bool
    """Whether to clamp to [-1, 1]. Tiles are blended first."""
    slots: int | None = None
    """The latent frames that a state which remembers them all has room for."""
    copies: int = 1
    """The number of tiles of each sample, which lie next to each other along the batch."""

    def __call__(self, shared: Shared, x: jax.Array, state: State, first: bool, last: bool) -> tuple[jax.Array, State]:
        spec, (model, timestep) = self.spec, shared
        network = model.encoder if self.direction == "encode" else model.decoder
        x = constrain(x.astype(spec.dtype))
        is_scaled = spec.scales_to_float16
        if is_scaled or (spec.encodes_in_float32 and self.direction == "encode"):
            x = x.astype(jnp.float32)
        x = x if spec.is_video else x[:, None]
        timestep = None if timestep is None else jnp.repeat(timestep, self.copies)
        step = Step(first, last, spec.condition and spec.condition(model, x, timestep), self.slots)
        precision = jax.default_matmul_precision(self.precision) if self.precision else contextlib.nullcontext()
        with precision, using(implementation=self.implementation, remat=self.remat, scales_to_float16=is_scaled):
            if is_plain_layer(network) and not spec.is_inferred:
                if not ((first and last) or spec.streaming(self.direction).fixed):
                    check_streamable(network)  # A family's layers may have been replaced since it was built.
                y, state = network.advance(x, state, step)
            else:
                y, state = advance_any_network(network, x, state, step, spec)
        y = (y if spec.is_video else y.squeeze(TIME)).astype(spec.dtype)
        return jnp.clip(y, -1, 1) if self.clamps else y, None if last else jax.tree.map(constrain, state)


def advance_any_network(
    network: Callable[[jax.Array], jax.Array], x: jax.Array, state: State, step: Step, spec: Spec
) -> tuple[jax.Array, State]:
    """Does `Layer.advance` for a network that has only a `__call__`. An image model's does not see the axis of time."""
    adapter = jax.tree.map(lambda weight: weight, Adapter(network))  # A copy, whose layers may be changed.
    # A user who wrote Flax's layers gets them in float16. In a translation they stay in float32, and cannot overflow.
    dtype = spec.dtype if spec.is_inferred else x.dtype
    for _, layer in nnx.iter_modules(adapter):
        is_scaled = spec.scales_to_float16 and isinstance(layer, Conv | ConvTranspose)
        # Left to itself, a layer of Flax's promotes to its weights' float32, and every later layer would follow.
        if dtype.itemsize == 2 and not is_scaled and vars(layer).get("dtype", dtype) is None:
            setattr(layer, "dtype", dtype)  # noqa: B010
    before = _changing_state(adapter)
    y, state = adapter.advance(x if spec.is_video else x.squeeze(TIME), state, step)
    if list(map(id, before)) != list(map(id, _changing_state(adapter))):
        raise ValueError(
            f"Calling this {type(network).__name__} changes its variables, as dropout and batch norms do in training, "
            "and a VAE's calls would lose the change. Call its eval() first, or train it through jaxvae.shard."
        )
    return y if spec.is_video else y[:, None], state


def _changing_state(module: nnx.Module) -> list[jax.Array]:
    """Returns the arrays that are not parameters. `nnx.remat` and `nnx.WeightNorm` write those back to no effect."""
    return jax.tree.leaves(nnx.state(module, nnx.Not(nnx.Param)))


class Levels(NamedTuple):
    """Pixels as uint8, with a flag for each frame that says whether all its values were finite."""

    values: jax.Array
    is_finite: jax.Array


Output = jax.Array | Posterior | Levels


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Turns a network's output into a result. By default they are the same."""

    latent_channels: int | None = None
    """Makes a `Posterior` of an output that has the means, and then one log-variance for each, for all or for none."""
    as_uint8: bool = False

    def __call__(self, y: jax.Array) -> Output:
        if self.latent_channels is None:
            return Levels(to_uint8(y), jnp.isfinite(y).all((-3, -2, -1), keepdims=True)) if self.as_uint8 else y
        mean, logvar = jnp.split(y, [self.latent_channels], -1)
        logvar = jnp.clip(logvar, -30, 20) if logvar.shape[-1] else jnp.array(-jnp.inf, mean.dtype)
        return Posterior(mean, jnp.broadcast_to(logvar, mean.shape))
