"""Wan on a mesh against diffusers: values, streams and gradients."""

import copy
import functools

import jax
import numpy as np
import pytest
from flax import nnx

from jaxvae.checkpoints import export_tensors
from tests.parallel.helpers import AUTO, make_mesh
from tests.reference import assert_exact, from_torch, mesh, random, tiny, to_torch, torch_decode, torch_encode

torch = pytest.importorskip("torch")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("axes", "latents"),
    [
        pytest.param({"time": 4}, (1, 3, 2, 3), id="fewer frames than devices"),
        slow({"time": 4}, (1, 1, 2, 3)),
        slow({"time": 2, "height": 2, "width": 2}, (2, 5, 3, 5)),
        slow({"batch": 2, "time": 3}, (3, 4, 2, 3)),
    ],
    ids=str,
)
def test_decode_split_in_time(axes, latents):
    model, vae = tiny("wan2.1")
    z = 2 * random(*latents, vae.latent_channels)
    assert_exact(vae.decode(z, mesh=mesh(**axes)), torch_decode(model, z))


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "frames"), [({"time": 4}, 9), ({"batch": 2, "time": 3}, 25)], ids=str)
def test_encode_split_in_time(axes, frames):
    model, vae = tiny("wan2.1")
    x = random(3, frames, 8, 12, 3)
    posterior, (mean, logvar) = vae.encode(x, mesh=mesh(**axes)), torch_encode(model, x)
    assert_exact(posterior.mean, mean)
    assert_exact(posterior.logvar, logvar)


@pytest.mark.parametrize(
    ("latents", "devices", "options"),
    [
        pytest.param((1, 1, 1, 4), 2, {"implementation": "reference"}, id="an empty shard"),
        slow((1, 2, 12, 4), 8, {"implementation": "xla"}, id="thin shards"),
        slow((1, 1, 60, 2), 8, {}, id="60 rows"),
        slow((1, 1, 90, 2), 8, {}, id="90 rows"),
        slow((1, 3, 4, 2), 3, {"chunk": 2}, id="a longer chunk"),
    ],
)
def test_any_height_on_any_mesh(latents, devices, options):
    model, vae = tiny("wan2.1")
    z = 2 * random(*latents, vae.latent_channels)
    assert_exact(vae.decode(z, mesh=mesh(height=devices), **options), torch_decode(model, z))


def test_streamed_decode():
    (model, vae), devices = tiny("wan2.1"), mesh(time=2, height=3)
    z, state, results = 2 * random(1, 5, 2, 3, 4), None, []
    for chunk in np.split(z, [1, 3], 1):
        frames, state = vae.decode_step(chunk, state, mesh=devices)
        results.append(frames)
    assert_exact(np.concatenate(results, 1), torch_decode(model, z))
    assert frames.addressable_shards[0].data.shape[1] == 4


@pytest.mark.slow
def test_streamed_encode():
    (model, vae), devices = tiny("wan2.1"), mesh(time=2, width=4)
    x, state, results = random(1, 17, 8, 12, 3), None, []
    for chunk in np.split(x, [1, 9], 1):
        posterior, state = vae.encode_step(chunk, state, mesh=devices)
        results.append(posterior.mean)
    assert_exact(np.concatenate(results, 1), torch_encode(model, x)[0])


def test_other_axis_names_on_a_sub_mesh_inside_the_callers_jit_and_vmap():
    model, vae = tiny("wan2.1")
    z, theirs = 2 * random(2, 1, 3, 2, 4), make_mesh(AUTO, first=2, dp=2, tp=3)

    @nnx.jit
    def decode(vae, z):
        return jax.vmap(lambda z: vae.decode(z[None], mesh=theirs, split={"height": ("tp", "dp")})[0])(z)

    assert_exact(decode(copy.deepcopy(vae), z), torch_decode(model, z))


@functools.cache
def autograd(direction, shape):
    """An input, a cotangent, and PyTorch's gradients for the input and, by name, the weights."""
    model = copy.deepcopy(tiny("wan2.1")[0]).requires_grad_(True)
    x = random(*shape)
    leaf = to_torch(x).requires_grad_(True)
    y = model.decode(leaf).sample if direction == "decode" else model.encode(leaf).latent_dist.mean
    cotangent = random(*from_torch(y).shape, seed=1)
    y.backward(to_torch(cotangent))
    weights = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}
    return x, cotangent, from_torch(leaf.grad), weights


@pytest.mark.parametrize(
    ("direction", "shape", "axes", "remat"),
    [
        ("decode", (1, 3, 3, 4, 4), {"height": 4}, True),
        ("decode", (1, 3, 3, 4, 4), {"time": 2, "width": 2}, False),
        ("decode", (1, 11, 2, 2, 4), None, True),  # Two levels of checkpoints, the last not full.
        ("encode", (1, 5, 12, 8, 3), {"height": 2}, False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_gradients_match_autograd(direction, shape, axes, remat):
    x, cotangent, x_expected, weights_expected = autograd(direction, shape)

    def loss(vae, x):
        y = getattr(vae, direction)(x, mesh=axes and mesh(**axes), remat=remat)
        return ((y if direction == "decode" else y.mean) * cotangent).sum()

    weights, x_gradient = jax.jit(jax.grad(loss, (0, 1)))(tiny("wan2.1")[1], x)
    assert_exact(x_gradient, x_expected)
    for name, gradient in export_tensors(weights):
        if name in weights_expected:
            assert_exact(gradient, weights_expected[name])
        else:
            assert not gradient.any()
