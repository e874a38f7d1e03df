"""Chains, and what norms make of their input."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.nn import Adapter
from tests.parallel.helpers import collectives, make_mesh, noise
from tests.reference import assert_exact


def conv(**options):
    return nn.Conv(3, 3, (3, 3), **options, rngs=nnx.Rngs(0))


def test_functions_see_the_rank_that_they_would_outside():
    def centre(x):
        return x - x.mean((1, 2), keepdims=True)

    def pool(x):
        return x.max((1, 2))

    layer, image = conv(), noise(2, 6, 4, 3)
    chain = nn.Chain(centre, nn.Residual(layer, centre), pool)
    y = centre(image)
    assert_exact(jaxvae.shard(chain, make_mesh(height=4))(image), pool(y + centre(layer(y))))
    frames = nn.Chain(lambda x: x.reshape(-1, *x.shape[2:]), layer, centre)
    assert_exact(frames(image[None]), centre(layer(image)))


@pytest.mark.parametrize("method", ["__call__", "advance"])
def test_a_subclass_is_not_bypassed(method):
    doubled = type("Doubled", (nn.Conv,), {method: lambda self, x, *rest: getattr(nn.Conv, method)(self, 2 * x, *rest)})
    norm, x = nn.RMSNorm(3), noise(1, 4, 4, 3)
    assert_exact(nn.Chain(norm, doubled(3, 3, (3, 3), rngs=nnx.Rngs(0)))(x), 2 * conv()(norm(x)))


def test_a_layer_round_a_relu_is_not_bypassed():
    class Doubled(Adapter):
        def advance(self, x, state, step):
            return super().advance(2 * x, state, step)

    x = noise(1, 4, 4, 3)
    assert_exact(nn.Chain(conv(), Doubled(jax.nn.relu))(x), 2 * jax.nn.relu(conv()(x)))


def test_a_shortcut_of_another_size_is_refused():
    with pytest.raises(ValueError, match="its shortcut gives"):
        nn.Residual(conv(padding=2))(noise(1, 4, 4, 3))


def test_weights_in_a_partial_are_seen_and_those_in_a_closure_refused():
    layer, x = conv(), noise(1, 4, 4, 3)
    chain = nn.Chain(functools.partial(layer), functools.partial(lambda m, x, k: k * m(x), conv(), k=2))
    assert len(jax.tree.leaves(nnx.state(chain, nnx.Param))) == 4
    assert_exact(chain(x), 2 * layer(layer(x)))
    for hidden in (lambda x: layer(x), lambda x: x @ layer.kernel[0, 0]):
        with pytest.raises(ValueError, match="neither trained nor saved"):
            nn.Chain(hidden)(x)
    assert_exact(nn.Chain(lambda x: x * layer.in_features)(x), 3 * x)


@pytest.mark.parametrize("dtype", ["u1", ">i2", ">f4", "?"])
def test_integers_and_swapped_bytes_give_what_floats_give(dtype):
    pixels = np.random.default_rng(0).integers(0, 4, (1, 6, 4, 3)).astype(dtype)
    for layer in (nn.RMSNorm(3), nn.GroupNorm(3, 1), nn.Residual(nn.RMSNorm(3), conv())):
        assert_exact(layer(pixels), layer(pixels.astype(np.float32)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 1e-2)])
def test_group_norm_for_each_frame(dtype, tolerance):
    norm, mesh = nn.GroupNorm(6, 3, per_frame=True), make_mesh(time=2, height=4)
    norm.scale[...], norm.bias[...] = noise(6, seed=1), noise(6, seed=2)
    x = (noise(2, 4, 8, 3, 6) + 10 * noise(2, 4, 1, 1, 1)).astype(dtype)
    groups = x.astype(np.float64).reshape(2, 4, 24, 3, 2)
    expected = (groups - groups.mean((2, 4), keepdims=True)) / groups.std((2, 4), keepdims=True)
    expected = expected.reshape(x.shape) * norm.scale[...] + norm.bias[...]
    compiled = jax.jit(jaxvae.shard(norm, mesh)).lower(x).compile()
    assert_exact(np.float32(compiled(x)), expected, tolerance)
    assert max(moved.size for moved in collectives(compiled)) <= 2 * 2 * 6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrower_convolution_does_not_round_the_shortcut(dtype):
    conv, x = nn.Conv(4, 4, (3, 3), dtype=dtype, rngs=nnx.Rngs(0)), 100 + noise(1, 3, 5, 4)
    y = nn.Residual(conv)(x)
    assert y.dtype == "float32"
    np.testing.assert_array_equal(y, conv(x) + x)
