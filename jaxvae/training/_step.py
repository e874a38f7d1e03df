"""Compiles one update: the losses and their gradients, the optimisers, and the moving average."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, PyTree, UInt8

from jaxvae.models import VAE
from jaxvae.parallel.mesh import Placement
from jaxvae.runtime.options import Options
from jaxvae.runtime.pixels import from_uint8
from jaxvae.training._losses import Discriminator, Loss, Reconstruction, hinge_loss
from jaxvae.training._recipe import Recipe, schedule

Logs = dict[str, Array]
_MOST_ADAPTIVE_WEIGHT = 1e4


class State(NamedTuple):
    """All that changes in training. A part that the recipe does not use is None."""

    weights: nnx.State
    moments: optax.OptState
    average: nnx.State | None
    discriminator: nnx.State | None
    discriminator_moments: optax.OptState | None

    @property
    def result(self) -> nnx.State:
        return self.weights if self.average is None else self.average


class Trainer:
    """A model, a loss and a recipe on a mesh. Every device has all the weights."""

    def __init__(self, vae: VAE, loss: Loss, recipe: Recipe, mesh: Mesh, *, remat: bool) -> None:
        self._recipe, self._everywhere = recipe, NamedSharding(mesh, jax.P())
        self._replicate = Placement.find(mesh, None, ()).replicate
        chosen = nnx.Param if recipe.train == "both" else nnx.All(nnx.Param, lambda path, _: path[0] == "decoder")
        self._graph = nnx.graphdef(vae)
        first_weights, frozen = nnx.state(vae, chosen, ...)
        # A loss that is a pytree goes in as an argument, so that its weights do not become the program's constants.
        loss = jax.tree_util.Partial(loss) if jax.tree_util.all_leaves([loss]) else loss
        self._first_weights, self._frozen, self._loss = self._replicate((first_weights, frozen, loss))
        # A chunk longer than the clip leaves no loop in the program, which makes the backward pass much faster.
        self._options: Options = {"mesh": mesh, "chunk": None if vae.is_framewise else recipe.frames, "remat": remat}
        self._optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule(recipe), b2=0.99))
        self._discriminator_optimizer = optax.adam(recipe.discriminator_learning_rate, b1=0.5, b2=0.9)
        self._new_discriminator = lambda: Discriminator(vae.pixel_channels, vae.dtype, nnx.Rngs(recipe.seed))
        self._first_state = jax.jit(self._initial, out_shardings=self._everywhere)
        self._step = jax.jit(self._update, donate_argnums=0, out_shardings=self._everywhere)
        self._round_trip = jax.jit(self._decoded_mean, out_shardings=self._everywhere)

    def first_state(self) -> State:
        return self._first_state(self._first_weights)

    def step(
        self, state: State, clips: UInt8[Array, "accumulate batch time height width colours"], count: int
    ) -> tuple[State, Logs]:
        """Starts update number `count`, which takes over the arrays of `state`, and returns without waiting for it."""
        return self._step(state, self._frozen, self._loss, clips, count)

    def round_trip(self, state: State, clip: UInt8[np.ndarray, "time height width colours"]) -> Array:
        """Returns the reconstruction of a clip from the posterior's mean."""
        return self._round_trip(state.result, self._frozen, self._replicate(clip))

    def model(self, state: State) -> VAE:
        return nnx.merge(self._graph, state.result, self._frozen, copy=True)

    def _initial(self, weights: nnx.State) -> State:
        average = jax.tree.map(jnp.copy, weights) if self._recipe.ema else None
        discriminator = nnx.state(self._new_discriminator()) if self._recipe.adversarial_weight else None
        moments = None if discriminator is None else self._discriminator_optimizer.init(discriminator)
        return State(jax.tree.map(jnp.copy, weights), self._optimizer.init(weights), average, discriminator, moments)

    def _decoded_mean(self, weights: nnx.State, frozen: nnx.State, clip: Array) -> Array:
        return self._reconstruct(weights, frozen, clip[None], None).decoded[0]

    def _reconstruct(self, weights: nnx.State, frozen: nnx.State, clips: Array, key: Array | None) -> Reconstruction:
        vae, original = nnx.merge(self._graph, weights, frozen), from_uint8(clips)
        front = (-1, 1) if vae.is_video else (-1,)  # A model for pictures takes every frame as a sample.
        x = original.reshape(*front, *original.shape[-3:]) if vae.is_framewise else original
        posterior = vae.encode(x, **self._options)
        latents = posterior.mean if key is None else posterior.sample(key)
        decoded = vae.decode(latents, **self._options).astype(jnp.float32).reshape(original.shape)
        return Reconstruction(original, decoded, posterior, latents)

    def _update(self, state: State, frozen: nnx.State, loss: Loss, clips: Array, count: Array) -> tuple[State, Logs]:
        recipe = self._recipe
        key, has_started = (
            jax.random.fold_in(jax.random.key(recipe.seed), count),
            count > (recipe.adversarial_start or 0),
        )
        of_batch = functools.partial(self._gradients, state, frozen, loss, has_started)
        gradients, discriminator_gradients, logs = _mean_over_batches(of_batch, clips, key)
        updates, moments = self._optimizer.update(gradients, state.moments)
        state = state._replace(weights=optax.apply_updates(state.weights, updates), moments=moments)
        if state.average is not None:  # The decay starts low, so that a short run's average is not mostly its start.
            decay = jnp.minimum(recipe.ema, count / (count + 9))
            state = state._replace(average=optax.incremental_update(state.weights, state.average, 1 - decay))
        if state.discriminator is not None:
            before = state.discriminator, state.discriminator_moments
            updates, moments = self._discriminator_optimizer.update(discriminator_gradients, before[1])
            after = optax.apply_updates(state.discriminator, updates), moments
            discriminator, moments = optax.tree.where(has_started, after, before)
            state = state._replace(discriminator=discriminator, discriminator_moments=moments)
        more = {"gradient_norm": optax.tree.norm(gradients), "learning_rate": schedule(recipe)(count - 1)}
        return state, logs | more

    def _gradients(
        self, state: State, frozen: nnx.State, loss: Loss, has_started: Array, clips: Array, key: Array
    ) -> tuple[nnx.State, nnx.State | None, Logs]:
        """Differentiates the losses as far as the decoder's output, weighs them there, and then goes on just once."""
        batch, pull_back = jax.vjp(lambda weights: self._reconstruct(weights, frozen, clips, key), state.weights)
        cotangent, logs = jax.grad(functools.partial(_total, loss), has_aux=True)(batch)
        if state.discriminator is None:
            return pull_back(cotangent)[0], None, logs
        play = functools.partial(self._adversarial, state.discriminator, batch, cotangent.decoded)
        zeros = optax.tree.zeros_like(jax.eval_shape(play))
        push, discriminator_gradients, more = jax.lax.cond(has_started, play, lambda: zeros)
        (gradients,) = pull_back(dataclasses.replace(cotangent, decoded=cotangent.decoded + push))
        return gradients, discriminator_gradients, logs | more

    def _adversarial(self, weights: nnx.State, batch: Reconstruction, others: Array) -> tuple[Array, nnx.State, Logs]:
        """Returns the adversarial gradient of the pixels, scaled by that of the `others`, and the discriminator's."""
        network = functools.partial(nnx.merge, nnx.graphdef(nnx.eval_shape(self._new_discriminator)))
        fooling, push = jax.value_and_grad(lambda fake: -network(weights)(fake).mean())(batch.decoded)
        ratio = optax.tree.norm(others) / jnp.maximum(optax.tree.norm(push), 1e-20)
        weight = self._recipe.adversarial_weight * jnp.minimum(ratio, _MOST_ADAPTIVE_WEIGHT)
        hinge, gradients = jax.value_and_grad(lambda w: hinge_loss(network(w), batch.original, batch.decoded))(weights)
        logs = {"adversarial": fooling, "adaptive_weight": weight, "discriminator": hinge}
        return weight * push, gradients, logs | {"discriminator_gradient_norm": optax.tree.norm(gradients)}


def _total(loss: Loss, batch: Reconstruction) -> tuple[Array, Logs]:
    result = loss(batch)
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not terms or any(term is None or jnp.ndim(term) for term in terms.values()):
        shapes = jax.tree.map(jnp.shape, result)
        raise ValueError(f"a loss must return a scalar, or a dict of them to add up, but gave shapes {shapes}")
    terms = {name: jnp.asarray(term, jnp.float32) for name, term in terms.items()}
    total = functools.reduce(jnp.add, terms.values())
    return total, terms | {"loss": total}


def _mean_over_batches(function: functools.partial, batches: Array, key: Array) -> PyTree:
    """Averages `function(batch, key)`, with one batch's activations in memory at a time."""
    if len(batches) == 1:
        return function(batches[0], key)

    def add(mean: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, None]:
        return optax.tree.add_scale(mean, 1 / len(batches), function(*inputs)), None

    zeros = optax.tree.zeros_like(jax.eval_shape(function, batches[0], key))
    return jax.lax.scan(add, zeros, (batches, jax.random.split(key, len(batches))))[0]
