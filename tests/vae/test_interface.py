"""Streams, options and bad input, on the tiny Wan."""

import inspect

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from tests import reference
from tests.reference import assert_exact, random, stream, tiny, torch_decode, torch_encode

Z = 2 * random(2, 3, 3, 5, 4)


@pytest.fixture(scope="module")
def vae():
    return tiny("wan2.1")[1]


@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 2], [3]], ids=str)
def test_decoding_a_stream(lengths):
    model, vae = tiny("wan2.1")
    assert_exact(np.concatenate(stream(vae.decode_step, Z, lengths, closes=False), 1), torch_decode(model, Z))


def test_encoding_a_stream():
    model, vae = tiny("wan2.2")
    x = random(2, 9, 8, 16, 3)
    assert_exact(np.concatenate(stream(vae.encode_step, x, [1, 4, 4], closes=False), 1), torch_encode(model, x)[0])


def test_a_steady_stream_does_not_recompile(vae, caplog):
    _, state = vae.decode_step(Z[:, :1])
    _, state = vae.decode_step(Z[:, 1:2], state)
    with jax.log_compiles():
        vae.decode_step(Z[:, 2:], state)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text


def test_a_state_that_does_not_fit_is_refused(vae):
    _, state = vae.decode_step(Z[:, :1])
    with pytest.raises(ValueError, match=r"3, 5, 4\], but this call has float32\[2, :, 3, 4, 4\]"):
        vae.decode_step(Z[:, 1:, :, :4], state)
    with pytest.raises(ValueError, match="direction decode"):
        vae.encode_step(random(2, 4, 12, 20, 3), state)
    with pytest.raises(ValueError, match="another model"):
        tiny("qwen-image")[1].decode_step(Z, state)
    with pytest.raises(ValueError, match="multiples of 4"):
        vae.encode_step(random(2, 5, 12, 20, 3), state)
    _, state = jax.eval_shape(lambda: vae.decode_step(Z[:, :1], last=True))
    with pytest.raises(ValueError, match="ended by last=True"):
        vae.decode_step(Z, state)


def test_the_reference_implementation_agrees():
    model, vae = tiny("wan2.1")
    assert_exact(vae.decode(Z, implementation="reference"), torch_decode(model, Z))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 31, 8, 8, 3), "such as 29 or 33"),
        ((1, 5, 10, 8, 3), "height of 10 .* such as 8 or 12"),
        ((1, 5, 8, 2, 3), "width of 2 .* such as 4"),
        ((5, 8, 8, 3), r"\(batch, time, height, width, 3\), but got \(5, 8, 8, 3\)"),
        ((1, 3, 5, 8, 8), "channels-first"),
        ((1, 0, 8, 8, 3), "may be empty"),
    ],
)
def test_bad_shapes(vae, shape, message):
    with pytest.raises(ValueError, match=message):
        vae.encode(np.zeros(shape, np.float32))


@pytest.mark.parametrize(("name", "height", "nearest"), [("wan2.1", 20, "16 or 24"), ("wan2.2", 24, "16 or 32")])
def test_published_sizes(name, height, nearest):
    vae = jax.eval_shape(lambda: jaxvae.models.build(reference.config(name, published=True), rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=nearest):
        vae.latent_shape((1, 5, height, 32, 3))


def test_padding_on_request(vae):
    x = random(1, 31, 10, 8, 3)
    padded = vae.pad(x)
    assert vae.pixel_shape(vae.latent_shape(padded.shape)) == padded.shape == (1, 33, 12, 8, 3)
    np.testing.assert_array_equal(padded[:, :31, :10], x)
    np.testing.assert_array_equal(padded[:, 32, 11], x[:, 30, 9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 0}, "chunk=0"),
        ({"implementation": "cudnn"}, "'cudnn' is unknown"),
        ({"implementation": "mosaic_gpu"}, "needs a Hopper GPU|not float32"),
        ({"precision": "best"}, "'best' is unknown"),
        ({"timestep": 0.05}, "takes none"),
        ({"split": {"height": "tp"}}, "needs a mesh"),
    ],
)
def test_bad_options(vae, options, message):
    with pytest.raises(ValueError, match=message):
        vae.decode(Z, **options)


@pytest.mark.parametrize("name", ["encode", "decode", "encode_step", "decode_step", "compile"])
def test_options_are_shown_and_a_misspelt_one_is_named(vae, name):
    assert {"mesh", "chunk", "precision", "max_frames"} <= set(inspect.signature(getattr(vae, name)).parameters)
    with pytest.raises(TypeError, match=rf"{name} has no option 'chunks'. Did you mean 'chunk'\?.* mesh, split"):
        getattr(vae, name)(Z, chunks=2)


def test_integer_pixels_are_refused(vae):
    with pytest.raises(ValueError, match=r"x / 127\.5 - 1"):
        vae.encode(np.zeros((1, 1, 8, 8, 3), np.uint8))


def test_an_unknown_config_field_is_refused():
    with pytest.raises(ValueError, match="'padding_mode': 'reflect'"):
        jaxvae.models.build(reference.config("wan2.1") | {"padding_mode": "reflect"}, rngs=nnx.Rngs(0))


def test_highest_precision_reaches_every_product():
    vae = jaxvae.from_torch(tiny("wan2.1")[0], precision="highest")
    text = jax.jit(jax.grad(lambda z: vae.decode(z).sum())).lower(Z[:, :2]).as_text()
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line or "dot_general " in line]
    assert len(products) > 20
    assert all("HIGHEST" in line for line in products)


def test_posterior():
    mean, logvar = random(2, 3, 40, 50, 4), random(2, 3, 40, 50, 4, seed=1)
    posterior = jaxvae.models.Posterior(mean, logvar)
    noise = (posterior.sample(jax.random.key(0)) - mean) / np.exp(logvar / 2)
    assert abs(noise.mean()) < 0.02
    assert abs(noise.std() - 1) < 0.02
    assert_exact(posterior.kl(), 0.5 * (mean**2 + np.exp(logvar) - 1 - logvar).reshape(2, -1).sum(1))
