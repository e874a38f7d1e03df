"""A user's own encoder and decoder as a VAE, against calling them directly."""

import copy
import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.models import Tiles
from tests.reference import assert_exact, mesh, random, random_model, stream


class Encoder(nnx.Module):
    def __init__(self, moments=4):
        self.conv = nn.CausalConv(3, moments, rngs=nnx.Rngs(0))
        self.pool = nn.AvgPool((2, 2, 2))

    def __call__(self, x):
        return self.pool(jnp.tanh(self.conv(x)))


class Decoder(nnx.Module):
    def __init__(self, conv=nn.CausalConv, norm=None):
        self.conv, self.norm = conv(2, 24, (3, 3, 3), rngs=nnx.Rngs(1)), norm
        self.shuffle = nn.PixelShuffle((2, 2, 2))

    def __call__(self, z):
        y = self.conv(z)
        return self.shuffle(y if self.norm is None else self.norm(y))


def directly(network, x):
    return jax.jit(lambda network, x: network(x))(network, x)


X, Z = random(2, 12, 6, 4, 3), random(2, 6, 3, 2, 2)


@pytest.fixture(scope="module")
def vae():
    return jaxvae.VAE(Encoder(), Decoder(), latent_channels=2, shift=[1, -1], scale=2)


def test_sizes_are_found(vae):
    assert (vae.time_ratio, vae.space_ratio, vae.streaming_refusal("encode")) == (2, 2, None)
    assert (vae.latent_shape(X.shape), vae.pixel_shape(Z.shape)) == (Z.shape, X.shape)
    assert vae.padded_shape((1, 5, 3, 4, 3)) == (1, 6, 4, 4, 3)
    with pytest.raises(ValueError, match=r"takes 2k frames, such as 4 or 6"):
        vae.encode(X[:, :5])
    assert_exact(vae.normalize(Z), (Z - np.float32([1, -1])) * 2)


def test_calls_chunks_and_steps(vae):
    moments, pixels = directly(vae.encoder, X), directly(vae.decoder, Z)
    posterior = vae.encode(X, chunk=2)
    assert_exact(np.concatenate([posterior.mean, posterior.logvar], -1), moments)
    assert_exact(vae.decode(Z), pixels)
    assert_exact(np.concatenate(stream(vae.decode_step, Z, [1, 2, 3]), 1), pixels)
    assert_exact(np.concatenate(stream(vae.encode_step, X, [4, 8], chunk=2), 1), posterior.mean)


@pytest.mark.slow
def test_a_mesh_a_plan_and_gradients(vae):
    assert_exact(vae.decode(Z, mesh=mesh(time=2, height=2)), directly(vae.decoder, Z))
    short, long = (jaxvae.plan(vae, (1, frames, 8, 8, 3), mesh=mesh(height=2)) for frames in (8, 800))
    assert short.working_bytes == long.working_bytes and 0 < 50 * short.exchanged_bytes < long.exchanged_bytes
    ours = jax.jit(jax.grad(lambda vae: (vae.decode(Z) ** 2).sum()))(vae).decoder
    theirs = jax.jit(jax.grad(lambda decoder: (decoder(Z) ** 2).sum()))(vae.decoder)
    assert_exact(ours.conv.kernel[...], theirs.conv.kernel[...])


@pytest.mark.slow
def test_a_decoder_that_looks_ahead_lags_and_is_flushed():
    vae = jaxvae.VAE(None, Decoder(nn.Conv), latent_channels=2)
    expected, chunks = directly(vae.decoder, Z), stream(vae.decode_step, Z, [1, 1, 4])
    assert [chunk.shape[1] for chunk in chunks] == [0, 2, 10]
    assert_exact(np.concatenate(chunks, 1), expected)
    assert_exact(vae.decode(Z), expected)


def test_a_decoder_that_cannot_stream_runs_whole_and_says_why():
    vae = jaxvae.VAE(None, Decoder(norm=nn.GroupNorm(24, 2)), latent_channels=2)
    assert_exact(vae.decode(Z), directly(vae.decoder, Z))
    with pytest.raises(ValueError, match=r"cannot decode a stream: .*GroupNorm"):
        vae.decode_step(Z)
    with pytest.raises(ValueError, match="has no encoder"):
        vae.encode(X)


def test_an_image_encoder_with_no_distribution():
    encoder = nnx.Conv(3, 2, (2, 2), strides=2, rngs=nnx.Rngs(0))
    vae = jaxvae.VAE(encoder, None, latent_channels=2, is_video=False)
    posterior = vae.encode(X[:, 0], tiles=Tiles(4, 2))  # Its windows do not overlap, so tiles change nothing.
    assert_exact(posterior.mean, directly(encoder, X[:, 0]))
    np.testing.assert_array_equal(posterior.sample(jax.random.key(0)), posterior.mean)
    with pytest.raises(ValueError, match="has no decoder"):
        jaxvae.plan(vae, (1, 8, 8, 3))


def test_an_encoder_alone_shows_whether_its_first_frame_stands_alone():
    strided = jaxvae.VAE(nn.CausalConv(3, 2, 3, 2, padding=1, rngs=nnx.Rngs(0)), None, latent_channels=2)
    assert strided.latent_shape((1, 5, 4, 4, 3)) == (1, 3, 2, 2, 2)
    assert jaxvae.VAE(Encoder(), None, latent_channels=2).latent_shape((1, 6, 4, 4, 3)) == (1, 3, 2, 2, 2)


@pytest.mark.parametrize(
    ("networks", "options", "message"),
    [
        (lambda: (None, None), {}, "needs an encoder"),
        (lambda: (Encoder, None), {}, "is not a network"),
        (lambda: (Encoder(5), None), {}, "gives 5 channels"),
        (lambda: (Encoder(), lambda z: z), {}, "undo the other's ratios"),
        (lambda: (None, lambda z: z[:, :, 1:]), {}, r"makes \(8, 7, 8\)"),
        (lambda: (None, Decoder()), {"latent_channels": 3}, "check latent_channels"),
        (lambda: (None, Decoder()), {"scale": [1, 2, 3]}, "or 2 of them"),
        (lambda: (None, Decoder(norm=nnx.BatchNorm(24, rngs=nnx.Rngs(0)))), {}, r"eval\(\)"),
        (lambda: (None, nnx.Dropout(0.5, rngs=nnx.Rngs(0))), {"is_video": False}, r"eval\(\)"),
    ],
)
def test_mistakes_are_named(networks, options, message):
    with pytest.raises(ValueError, match=message):
        jaxvae.VAE(*networks(), **{"latent_channels": 2, **options})


def test_what_was_inferred_follows_a_change_of_layers():
    vae = jaxvae.VAE(None, Decoder(), latent_channels=2)
    vae.decode(Z)
    vae.decoder.conv = Decoder(nn.Conv).conv  # It looks one frame ahead.
    assert_exact(vae.decode(Z), directly(vae.decoder, Z))
    vae.decoder.shuffle, vae.decoder.norm = nn.PixelShuffle((8, 1, 1)), nnx.data(nn.GroupNorm(24, 2))
    assert (vae.time_ratio, vae.space_ratio) == (8, 1) and "GroupNorm" in vae.streaming_refusal("decode")
    assert_exact(vae.decode(Z), directly(vae.decoder, Z))


@pytest.mark.parametrize("call", [lambda vae, z: vae.decode(z), jax.jit(lambda vae, z: vae.decode(z))])
def test_a_network_that_breaks_its_ratios_at_another_size_is_refused(call):
    vae = jaxvae.VAE(None, lambda z: z.repeat(2, 1).repeat(2, 2)[:, :16], latent_channels=2, is_video=False)
    assert call(vae, random(1, 4, 3, 2)).shape == (1, 8, 6, 2)
    with pytest.raises(ValueError, match=r"makes \(1, 16, 6, 2\) .* should make \(1, 18, 6, 2\)"):
        call(vae, random(1, 9, 3, 2))


def test_a_familys_model_whose_layers_now_look_ahead_is_refused():
    vae, z = nnx.clone(random_model("wan2.1")), random(1, 3, 1, 1, 4)
    vae.decoder.post_quant_conv = nn.Conv(4, 4, (3, 1, 1), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"no further ahead|first chunk"):
        vae.decode(z)


@pytest.mark.parametrize("layer", [lambda rngs: nnx.LayerNorm(8, rngs=rngs), lambda rngs: nnx.Linear(8, 8, rngs=rngs)])
def test_the_dtype_holds_through_flaxs_layers(layer):
    rngs, seen = nnx.Rngs(0), set()

    def spy(x):
        seen.add(x.dtype.name)
        return x

    decoder = nn.Chain(nn.Conv(4, 8, (3, 3), rngs=rngs), layer(rngs), spy, nnx.Conv(8, 3, (3, 3), rngs=rngs), spy)
    vae = jaxvae.VAE(None, decoder, latent_channels=4, is_video=False, dtype="bfloat16")
    assert vae.decode(random(1, 4, 4, 4)).dtype == "bfloat16" and seen == {"bfloat16"}
    assert all(weight.dtype == "float32" for weight in jax.tree.leaves(vae)) and vae.decoder.layers[0].dtype is None


@pytest.mark.parametrize("make", [nnx.Conv, functools.partial(nnx.Conv, feature_group_count=4), nnx.ConvTranspose])
def test_a_gradient_on_a_mesh_of_two_axes_is_right_or_refused(make):
    vae = jaxvae.VAE(None, make(4, 4, (3, 3), rngs=nnx.Rngs(0)), latent_channels=4, is_video=False)

    def gradient(mesh):
        return nnx.grad(lambda vae: (vae.decode(random(2, 8, 8, 4), mesh=mesh) ** 2).sum())(vae).decoder.kernel[...]

    if make is nnx.ConvTranspose and jax.__version_info__ < (0, 12, 1):
        with pytest.raises(ValueError, match=r"jaxvae\.nn\.ConvTranspose"):
            gradient(mesh(batch=2, height=2))
    else:
        assert_exact(gradient(mesh(batch=2, height=2)), gradient(None))


def test_weights_that_would_be_frozen_are_refused():
    hidden, decoder = Decoder(), Decoder()
    decoder.norm = lambda y: y * hidden.conv.bias[0]
    for network in (decoder, lambda z: hidden(z)):
        with pytest.raises(ValueError, match="uses weights that Flax cannot see"):
            jaxvae.VAE(None, network, latent_channels=2)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_networks_are_inferred_under_a_mesh_and_inside_jit(kind):
    decoder = Decoder(norm=nnx.LayerNorm(24, epsilon=1e-4 * kind.value, rngs=nnx.Rngs(0)))
    expected = directly(decoder, Z)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "height"), (kind, kind), devices=jax.devices()[:4])):
        vae = jaxvae.VAE(None, decoder, latent_channels=2)
        assert vae.streaming_refusal("decode") is None
        assert_exact(vae.decode(Z), expected)
        decoder.label = "changed"
        assert_exact(jax.jit(lambda vae, z: vae.decode(z))(vae, Z), expected)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_named_back_end_that_cannot_run_raises_though_no_layer_uses_it(wrap):
    vae = jaxvae.VAE(None, jnp.tanh, latent_channels=2, is_video=False)
    with pytest.raises(ValueError, match="'mosaic_tpu' is unknown"):
        wrap(lambda z: vae.decode(z, implementation="mosaic_tpu"))(Z[:, 0])


def test_a_spec_survives_pickling_and_copying(vae):
    for model, z in ((vae, Z), (random_model("ltx-video"), random(1, 1, 1, 1, 4))):
        assert copy.deepcopy(model).spec == pickle.loads(pickle.dumps(model.spec)) == model.spec
        np.testing.assert_array_equal(copy.deepcopy(model).normalize(z), model.normalize(z))


class Configured(nnx.Module):
    def __init__(self, settings):
        self.conv, self.settings = nn.Conv(2, 3, (1, 1), rngs=nnx.Rngs(0)), settings

    def __call__(self, z):
        return self.conv(z) * fields(self.settings)["gains"][0]


def fields(settings):
    return settings if isinstance(settings, dict) else vars(settings)


@pytest.mark.parametrize("kind", [dict, types.SimpleNamespace])
@pytest.mark.parametrize(
    "wrap", [jaxvae.shard, lambda m: jaxvae.VAE(None, m, latent_channels=2, is_video=False).decode]
)
def test_a_setting_that_is_changed_in_place_takes_effect(kind, wrap):
    (first, second), z = (Configured(kind(gains=[1.0])) for _ in range(2)), Z[:, 0]
    runs = wrap(first), wrap(second)
    before = runs[0](z)
    fields(first.settings)["gains"][0] = 2.0
    for run in (runs[0], wrap(first)):
        assert_exact(run(z), 2 * before)
    assert_exact(runs[1](z[:1]), before[:1])


def test_a_layer_that_writes_its_parameters_back_is_not_taken_for_training():
    class Rematerialised(nnx.Linear):
        def __call__(self, x):
            return nnx.remat(nnx.Linear.__call__)(self, x)

    decoder = Rematerialised(2, 3, rngs=nnx.Rngs(0))
    assert_exact(jaxvae.VAE(None, decoder, latent_channels=2).decode(Z), decoder(Z))


def test_a_familys_layers_may_be_replaced_by_any_that_stream():
    original, z = random_model("wan2.1"), random(1, 3, 1, 1, 4)
    vae = nnx.clone(original)
    vae.decoder.conv_out = nnx.Sequential(vae.decoder.conv_out, lambda y: jnp.concatenate([y, y[..., :1]], -1))
    assert_exact(vae.decode(z), original.decode(z)[..., [0, 1, 2, 0]])
    vae.decoder.norm_out = nn.GroupNorm(vae.decoder.norm_out.num_features, 1)
    with pytest.raises(ValueError, match=r"norm_out \(GroupNorm\) cannot be streamed"):
        vae.decode(z)
