"""A model keeps the split that its input arrives with, whatever the mesh's axes are called."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jaxvae
from jaxvae import nn
from jaxvae.models import Posterior
from tests.parallel.helpers import collectives
from tests.reference import assert_exact, random, random_model

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
X = random(8, 3, 8, 4, 3)


@pytest.fixture(scope="module")
def vae():
    rngs = nnx.Rngs(0)
    encoder, decoder = nn.CausalConv(3, 4, rngs=rngs), nn.CausalConv(2, 3, rngs=rngs)
    return jaxvae.VAE(encoder, decoder, latent_channels=2, shift=1, scale=2)


def put(x, kind, *spec):
    return jax.device_put(x, NamedSharding(jax.make_mesh((4, 2), ("data", "fsdp"), (kind, kind)), jax.P(*spec)))


def every_method(vae, x):
    posterior = vae.encode(vae.pad(x))
    z = vae.denormalize(vae.normalize(posterior.sample(jax.random.key(0))))
    first, state = vae.encode_step(x[:, :1])
    frames, later = vae.decode_step(z[:, :1])
    streamed = first.mean, vae.encode_step(x[:, 1:], state)[0].mean, frames, vae.decode_step(z[:, 1:], later)[0]
    return posterior.mode(), posterior.std, z, vae.decode(z), vae.decode(z, as_uint8=True) / 1e4, *streamed


@KINDS
@pytest.mark.parametrize("spec", [("data",), (("fsdp", "data"),), ("data", None, "fsdp"), (None, None, "data")])
def test_outside_jit_every_result_lies_as_the_input_did(vae, kind, spec):
    x = put(X, kind, *spec)
    for y, expected in zip(every_method(vae, x), every_method(vae, X), strict=True):
        assert y.sharding.is_equivalent_to(x.sharding, 5)
        np.testing.assert_allclose(y, expected, atol=2e-4)


@KINDS
@pytest.mark.parametrize("spec", [("data",), (("data", "fsdp"),)])
def test_inside_jit_no_device_takes_more_than_its_samples_and_nothing_is_exchanged(vae, kind, spec):
    x = put(X, kind, *spec)
    compiled = jax.jit(every_method).lower(vae, x).compile()
    assert not collectives(compiled)
    for y, expected in zip(compiled(vae, x), every_method(vae, X), strict=True):
        assert len(y.addressable_shards[0].data) <= len(x.addressable_shards[0].data)
        np.testing.assert_allclose(y, expected, atol=2e-4)


@KINDS
def test_inside_jit_a_lone_sample_stays_split_by_height(vae, kind):
    x = put(X[:1], kind, None, None, ("data", "fsdp"))
    compiled = jax.jit(lambda vae, x: vae.encode(x).mean).lower(vae, x).compile()
    assert {one.kind for one in collectives(compiled)} == {"collective-permute"}
    assert compiled(vae, x).sharding.is_equivalent_to(x.sharding, 5)
    assert_exact(compiled(vae, x), vae.encode(X[:1]).mean)


@KINDS
@pytest.mark.parametrize(
    "wrap", [lambda layer: layer, jaxvae.shard, lambda layer: lambda x: jaxvae.stream(layer)(x)[0]]
)
def test_layers_and_shard_and_stream_keep_it_too(vae, kind, wrap):
    x = put(X, kind, "data", None, "fsdp")
    y = wrap(vae.encoder)(x)
    assert y.sharding.is_equivalent_to(x.sharding, 5)
    assert_exact(y, vae.encoder(X))


def test_a_split_by_name_is_added_to_it_unless_it_says_otherwise(vae):
    x = put(X, AxisType.Auto, "data")
    for split, block in (({"height": "fsdp"}, (2, 3, 4)), ({"batch": None}, (8, 3, 8))):
        assert vae.encode(x, split=split).mean.addressable_shards[0].data.shape[:3] == block


@KINDS
@pytest.mark.parametrize("name", ["wan2.1", pytest.param("flux.2", marks=pytest.mark.slow)])
def test_a_frozen_vae_adds_no_collective_to_a_data_parallel_step(kind, name):
    """The manual's recipe: only the gradients and the loss are summed over the devices."""
    vae = jax.tree.map(lambda weight: put(weight, kind), random_model(name))
    x = put(random(8, *[5] * vae.is_video, 8, 8, 3), kind, ("data", "fsdp"))

    def latents(vae, x):
        return vae.normalize(vae.encode(x).sample(jax.random.key(0)))

    def step(weight, z):
        return jax.value_and_grad(lambda weight: optax.l2_loss(z * weight, z).mean())(weight)

    with jax.set_mesh(x.sharding.mesh):
        whole = jax.jit(lambda weight, vae, x: step(weight, latents(vae, x))).lower(0.5, vae, x).compile()
        alone = jax.jit(step).lower(0.5, jax.jit(latents)(vae, x)).compile()
    assert collectives(whole) == collectives(alone) and {one.kind for one in collectives(whole)} == {"all-reduce"}


def test_a_posterior_has_a_mode_and_a_deviation():
    posterior = Posterior(np.float32([1, 2]), np.float32([2 * np.log(3), -np.inf]))
    np.testing.assert_array_equal(posterior.mode(), [1, 2])
    np.testing.assert_allclose(posterior.std, [3, 0], rtol=1e-6)


@KINDS
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_padding_takes_an_input_that_is_split(kind, wrap):
    vae, x = random_model("wan2.1"), X[:, :, :6, :3]
    y = wrap(lambda x: vae.pad(x))(put(x, kind, "data", None, "fsdp"))
    np.testing.assert_array_equal(y, np.pad(x, ((0, 0), (0, 2), (0, 2), (0, 1), (0, 0)), mode="edge"))
    assert len(y.addressable_shards[0].data) == 2


def test_inside_jit_an_axis_that_the_batch_cannot_use_replicates(vae):
    assert not collectives(jax.jit(every_method).lower(vae, put(X[:4], AxisType.Auto, "data")).compile())


@KINDS
def test_tiles_leave_each_sample_on_its_device(vae, kind):
    x, tiles = put(X, kind, ("data", "fsdp")), jaxvae.models.Tiles(4, 2)
    compiled = jax.jit(lambda vae, x: vae.encode(x, tiles=tiles).mean).lower(vae, x).compile()
    options = {"mesh": x.sharding.mesh, "split": {"batch": ("data", "fsdp")}, "tiles": tiles}
    assert not collectives(compiled) and not jaxvae.plan(vae, X.shape, direction="encode", **options).exchanged_bytes
    for y in (compiled(vae, x), vae.encode(x, tiles=tiles).mean):
        assert y.sharding.is_equivalent_to(x.sharding, 5)
        assert_exact(y, vae.encode(X, tiles=tiles).mean)
