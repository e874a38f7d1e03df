"""One update of `finetune`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

import jaxvae
from jaxvae.metrics import LPIPS
from jaxvae.models import Posterior
from jaxvae.training import Recipe, Reconstruction, ReconstructionLoss
from jaxvae.training._losses import Discriminator
from jaxvae.training._recipe import clip_length, schedule
from jaxvae.training._step import Trainer
from tests import reference
from tests.metrics import references
from tests.planning.models import random_model

CLIPS = np.random.default_rng(0).integers(256, size=(1, 2, 2, 16, 18, 3), dtype=np.uint8)
ONE = Mesh(jax.devices()[:1], ("batch",))


def small_model():
    rngs = nnx.Rngs(0)
    halves = jaxvae.nn.Conv(3, 4, (3, 3), rngs=rngs), jaxvae.nn.Conv(4, 3, (3, 3), rngs=rngs)
    return jaxvae.VAE(*halves, latent_channels=4, is_video=False)


def trainer(vae, loss=None, mesh=ONE, remat=False, **settings):
    recipe = Recipe(**{"frames": 2, "warmup": 0, "adversarial_start": 0, "learning_rate": 1e-2} | settings)
    return Trainer(vae, loss or ReconstructionLoss("l2"), recipe, mesh, remat=remat)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def first_gradient(state, logs):
    """Adam's first moment starts as a tenth of the clipped gradient."""
    return 10 * flat(optax.tree.get(state.moments, "mu")) * max(float(logs["gradient_norm"]), 1)


def test_the_default_loss():
    original, latents = jnp.zeros((1, 1, 2, 2, 3)), jnp.ones((2, 1, 1, 4))
    batch = Reconstruction(original, original - 0.5, Posterior(latents, 0 * latents), latents)
    assert ReconstructionLoss("l1", kl_weight=0.25)(batch) == {"l1": 0.5, "kl": 0.125}
    batch = Reconstruction(original, original - 0.5, Posterior(latents, -jnp.inf * latents), latents)
    assert ReconstructionLoss("l2", kl_weight=0.25)(batch) == {"l2": 0.25, "kl": 0}


def test_schedules():
    def rates(**settings):
        return [float(schedule(Recipe(steps=6, learning_rate=1, **settings))(step)) for step in (0, 1, 2, 4, 6)]

    assert rates(warmup=2) == pytest.approx([0, 0.5, 1, 0.5, 0], abs=1e-6)
    assert rates(warmup=2, schedule="constant") == [0, 0.5, 1, 1, 1]
    assert rates(warmup=0, schedule="constant") == [1] * 5


def test_accumulation_gives_the_gradient_of_the_whole_batch_and_the_average_follows():
    vae, x = small_model(), CLIPS.reshape(4, 16, 18, 3) / np.float32(127.5) - 1
    expected = jax.jit(jax.grad(lambda vae: jnp.square(vae.decode(vae.encode(x).mean) - x).mean()))(vae)
    each = trainer(vae, train="both", ema=0.15)
    state, logs = each.step(each.first_state(), CLIPS.swapaxes(0, 1), 1)
    reference.assert_exact(first_gradient(state, logs), flat(nnx.state(expected)))
    average = 0.1 * flat(nnx.state(vae)) + 0.9 * flat(state.weights)
    state, _ = each.step(state, CLIPS.swapaxes(0, 1), 2)
    reference.assert_exact(flat(nnx.state(each.model(state))), 0.15 * average + 0.85 * flat(state.weights), 1e-6)


@pytest.mark.slow
def test_the_discriminator_waits_and_then_has_its_share_of_the_gradient():
    vae, x = small_model(), CLIPS[0] / np.float32(127.5) - 1
    each = trainer(vae, adversarial_weight=0.3, adversarial_start=1)
    start = flat(each.first_state().discriminator)
    state, logs = each.step(each.first_state(), CLIPS, 1)
    assert logs["adaptive_weight"] == 0 and np.array_equal(flat(state.discriminator), start)

    @jax.jit
    def expected(vae, network):
        frames = x.reshape(4, 16, 18, 3)
        y, pull_back = jax.vjp(lambda vae: vae.decode(vae.encode(frames).mean), vae)
        pixels, fooling = 2 * (y - frames) / y.size, jax.grad(lambda y: -network(y).mean())(y)
        (gradient,) = pull_back(pixels + 0.3 * fooling * jnp.linalg.norm(pixels) / jnp.linalg.norm(fooling))
        hinge = jnp.maximum(1 - network(frames), 0).mean() + jnp.maximum(1 + network(y), 0).mean()
        return nnx.state(gradient.decoder), hinge / 2

    network = nnx.eval_shape(lambda: Discriminator(3, "float32", nnx.Rngs(0)))
    nnx.update(network, each.first_state().discriminator)
    gradient, hinge = expected(vae, network)
    state, logs = each.step(each.first_state(), CLIPS, 2)
    reference.assert_exact(first_gradient(state, logs), flat(gradient))
    assert logs["discriminator"] == pytest.approx(float(hinge), 1e-5)
    norm = 2 * optax.tree.norm(state.discriminator_moments[0].mu)  # Whatever is logged stops a run if it is not finite.
    assert logs["discriminator_gradient_norm"] == pytest.approx(float(norm), 1e-4)
    for count in range(3, 9):
        state, logs = each.step(state, CLIPS, count)
    assert logs["discriminator"] < hinge / 2


def test_a_loss_must_give_scalars():
    each = trainer(small_model(), lambda batch: batch.decoded.mean((1, 2, 3, 4)))
    with pytest.raises(ValueError, match=r"must return a scalar.*\(2,\)"):
        each.step(each.first_state(), CLIPS, 1)


@pytest.mark.slow
def test_every_loss_gives_the_same_gradient_on_a_mesh(folder, tmp_path):
    vae, lpips = jaxvae.load(folder / "model"), LPIPS(references.save_random_vgg(tmp_path / "vgg.safetensors"))
    results = []
    for mesh, remat in ((ONE, False), (Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "height")), True)):
        loss = ReconstructionLoss("l2", lpips, kl_weight=0.01, remat=remat)
        each = trainer(vae, loss, mesh, remat, train="both", adversarial_weight=0.5)
        state, logs = each.step(each.first_state(), CLIPS, 1)
        results.append([flat(logs), first_gradient(state, logs), flat(state.discriminator_moments[0].mu)])
    assert min(logs["lpips"], logs["kl"], logs["adaptive_weight"]) > 0
    for on_one, on_mesh in zip(*results, strict=True):
        reference.assert_exact(on_mesh, on_one)


@pytest.mark.slow
@pytest.mark.parametrize("name", reference.TINY)
def test_every_family_can_be_differentiated(name):
    vae, side = random_model(name), 64
    frames = clip_length(Recipe(size=(side, side)), vae, has_videos=False)
    each = trainer(vae, frames=frames, train="both")
    clips = jax.ShapeDtypeStruct((1, 2, frames, side, side, vae.pixel_channels), np.uint8)
    state, logs = jax.eval_shape(each.step, jax.eval_shape(each.first_state), clips, 1)
    assert {"encoder", "decoder"} <= state.weights.keys() and logs["loss"].shape == ()
