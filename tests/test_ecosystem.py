"""A VAE is an ordinary Flax NNX module to NNX's transforms, optax, Orbax and Linen."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxvae
from tests import reference
from tests.reference import assert_exact

# One latent frame keeps the programs small; time is tested elsewhere.
Z = reference.random(2, 1, 3, 2, 4)


@pytest.fixture
def vae():
    return nnx.clone(reference.tiny("wan2.1")[1])


@pytest.fixture(scope="module")
def expected():
    return reference.torch_decode(reference.tiny("wan2.1")[0], Z)


def test_nnx_jit_sees_changed_parameters(vae, expected):
    decode = nnx.jit(lambda vae, z: vae.decode(z))
    assert_exact(decode(vae, Z), expected)
    vae.decoder.conv_out.bias[...] += 0.125
    assert_exact(decode(vae, Z), np.minimum(expected + 0.125, 1))


def test_split_holds_every_weight_and_merges_under_jit(vae, expected):
    graph, params = nnx.split(vae, nnx.Param)
    theirs = reference.tiny("wan2.1")[0].parameters()
    assert sum(p.size for p in jax.tree.leaves(params)) == sum(p.numel() for p in theirs)
    decode = jax.jit(lambda graph, params, z: nnx.merge(graph, params).decode(z), static_argnums=0)
    assert_exact(decode(graph, params, Z), expected)


def test_optax_trains_the_decoder_alone(vae, expected):
    decoder = nnx.All(nnx.Param, nnx.PathContains("decoder"))
    optimizer = nnx.Optimizer(vae, optax.sgd(0.02), wrt=decoder)
    before = jax.tree.map(np.array, nnx.state(vae))

    @nnx.jit
    def step(vae, optimizer):
        def loss(vae):
            return jnp.square(vae.decode(Z) - 0.5).mean()

        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, decoder))(vae)
        optimizer.update(vae, gradients)
        return value

    losses = [float(step(vae, optimizer)) for _ in range(10)]
    assert losses[0] == pytest.approx(np.square(expected - 0.5).mean(), rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]
    pairs = zip(nnx.to_flat_state(before), jax.tree.leaves(nnx.state(vae)), strict=True)
    for (path, old), new in pairs:
        # A clip's first frame bypasses the upsampling of time.
        assert (old[...] != new).any() == (path[0] == "decoder" and "time" not in path), path


def test_orbax_round_trip(vae, expected, tmp_path):
    graph, abstract = nnx.split(nnx.eval_shape(lambda: jaxvae.models.build(vae.config, rngs=nnx.Rngs(0))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(vae))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(restored), nnx.state(vae))
    assert_exact(restored.decode(Z), expected)


class Generator(linen.Module):
    """A Linen model that ends in a VAE's decoder, whose weights are among its own parameters."""

    vae: jaxvae.VAE

    @linen.compact
    def __call__(self, z):
        graph, weights = nnx.split(self.vae)
        weights = self.param("vae", lambda _: weights)
        z = linen.Dense(z.shape[-1], kernel_init=lambda _, shape, dtype: jnp.eye(*shape))(z)
        return nnx.merge(graph, weights).decode(z)


def test_a_linen_model_calls_it_and_owns_its_weights(vae, expected):
    model = Generator(vae)
    variables = jax.jit(model.init)(jax.random.key(0), Z)
    apply = jax.jit(model.apply)
    assert_exact(apply(variables, Z), expected)
    variables["params"]["vae"]["decoder"]["conv_out"]["bias"][...] += 0.125
    assert_exact(apply(variables, Z), np.minimum(expected + 0.125, 1))


def test_the_linen_bridge_wraps_a_layer():
    model = nnx.bridge.to_linen(jaxvae.nn.CausalConv, 4, 3)
    x = reference.random(2, 3, 4, 5, 4)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    kernel = variables["params"]["kernel"]
    wanted = jax.lax.conv_general_dilated(
        x, kernel, (1, 1, 1), ((2, 0), (1, 1), (1, 1)), dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
    )
    assert_exact(jax.jit(model.apply)(variables, x), wanted)
