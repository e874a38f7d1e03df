"""A user's own networks in float16, with activations far beyond its range."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.compilation.target import Target
from jaxvae.parallel.mesh import _entry
from tests.reference import mesh, random, relative_error, stream

Z = random(2, 4, 5, 3, 4)


def loud(layer):
    layer.kernel[...] *= 1e3
    return layer


class Decoder(nnx.Module):
    """Each of its first three layers makes the activations a thousand times larger."""

    def __init__(self, norm):
        rngs = nnx.Rngs(0)
        self.conv_in = loud(nn.CausalConv(4, 40, rngs=rngs))
        self.up = loud(nn.ConvTranspose(40, 40, (1, 2, 2), (1, 2, 2), rngs=rngs))
        self.depthwise = loud(nn.Conv(40, 40, (3, 3), feature_group_count=40, rngs=rngs))
        self.block = nn.Residual(norm(), loud(nn.CausalConv(40, 40, rngs=rngs)))
        self.head = nn.Chain(norm(), nn.CausalConv(40, 3, rngs=rngs))

    def __call__(self, z):
        return self.head(self.block(self.depthwise(jax.nn.leaky_relu(self.up(self.conv_in(z))))))


def rms_norm():
    return nn.RMSNorm(40, silu=True)


def group_norm():
    return nn.GroupNorm(40, 4, per_frame=True, silu=True)


def in_both_dtypes(decoder):
    return (jaxvae.VAE(None, decoder, latent_channels=4, dtype=dtype) for dtype in ("float16", "float32"))


@pytest.mark.parametrize("norm", [rms_norm, group_norm])
def test_our_layers_do_not_overflow(norm):
    decoder = Decoder(norm)
    assert np.abs(decoder.up(decoder.conv_in(Z))).max() > np.finfo("float16").max
    half, full = in_both_dtypes(decoder)
    y, expected = half.decode(Z), full.decode(Z)
    assert y.dtype == "float16" and relative_error(y, expected) < 2e-3
    assert relative_error(np.concatenate(stream(half.decode_step, Z, [1, 3]), 1), expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"height": 2, "width": 2}, {"batch": 2, "time": 2}])
def test_on_a_mesh_and_under_grad(axes):
    def result_and_gradients(vae, **options):
        def loss(vae, z):
            y = vae.decode(z, **options).astype(jnp.float32)
            return (y**2).sum(), y

        (weights, latents), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(vae, Z)
        return y, latents, weights.decoder.up.kernel[...]

    half, full = in_both_dtypes(Decoder(rms_norm))
    for actual, expected in zip(result_and_gradients(half, mesh=mesh(**axes)), result_and_gradients(full), strict=True):
        assert relative_error(actual, expected) < 5e-3


def test_small_gradients_cross_chunks_without_underflow():
    rngs = nnx.Rngs(0)
    first, second, third = (nn.CausalConv(4, 4, (3, 1, 1), rngs=rngs) for _ in range(3))
    decoder = nn.Chain(first, nn.RMSNorm(4, silu=True), second, lambda x: 1e-3 * x, third)

    @jax.jit
    @jax.grad
    def gradient(vae):
        return vae.decode(Z, chunk=1).astype("float32").sum() * 2.0**-14

    actual, expected = (gradient(vae).decoder.layers[0].kernel[...] for vae in in_both_dtypes(decoder))
    assert relative_error(actual, expected) < 2e-3


def test_flaxs_layers_and_those_with_a_dtype_keep_to_theirs():
    rngs, seen = nnx.Rngs(0), {}

    def spy(name):
        return lambda x: seen.update({name: x.dtype.name}) or x

    decoder = nn.Chain(
        loud(nn.Conv(4, 40, (3, 3), rngs=rngs)),
        nnx.Linear(40, 40, rngs=rngs),
        spy("Flax's"),
        loud(nn.Conv(40, 40, (3, 3), rngs=rngs)),
        spy("ours"),
        rms_norm(),
        nn.Conv(40, 3, (3, 3), dtype="bfloat16", rngs=rngs),
        spy("with a dtype"),
    )
    half, full = in_both_dtypes(decoder)
    expected, y = full.decode(Z), half.decode(Z)
    assert seen == {"Flax's": "float16", "ours": "float32", "with a dtype": "bfloat16"}
    assert relative_error(y, expected) < 1e-2


def test_a_loops_carry_keeps_its_dtype():
    class Repeated(nnx.Module):
        def __init__(self):
            self.conv = nn.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0))

        def __call__(self, z):
            return jax.lax.fori_loop(0, 2, lambda _, x: x + self.conv(x), z)

    half, full = in_both_dtypes(Repeated())
    assert relative_error(half.decode(Z), full.decode(Z)) < 2e-3


def test_a_shortcut_is_not_narrowed_to_a_float16_layers_range():
    x = 1e6 * random(1, 4, 4, 40)
    norm, conv = rms_norm(), nn.Conv(40, 40, (3, 3), dtype="float16", rngs=nnx.Rngs(0))
    np.testing.assert_allclose(nn.Residual(norm, conv)(x), x + conv(norm(x)), 1e-6, 1e-2)


def test_a_norm_before_a_float16_layer_does_not_truncate_integers():
    x = np.int32(100 * random(1, 4, 4, 40))
    norm, conv = rms_norm(), nn.Conv(40, 40, (3, 3), dtype="float16", rngs=nnx.Rngs(0))
    assert relative_error(nn.Chain(norm, conv)(x), conv(norm(x))) < 2e-3


def test_on_a_t4_every_convolution_takes_float16(monkeypatch):
    monkeypatch.setattr(_entry, "_target", lambda *_: Target("gpu", (7, 5), 40))
    half, _ = in_both_dtypes(Decoder(rms_norm))
    decode = jax.jit(lambda vae, z: vae.decode(z, implementation="xla"))
    lowered = decode.trace(half, Z).lower(lowering_platforms=("cuda",))
    operands = re.findall(r"stablehlo\.convolution.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", lowered.as_text())
    assert set(operands) == {("f16", "f16")}
