"""MiniMax-H3 against diffusers with its tiles on, as it is by default. Here a tile is 4 x 4 latents."""

import copy
import functools
import re

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import jaxvae
from jaxvae.checkpoints import state_dict
from jaxvae.compilation.target import Target
from jaxvae.diffusers import PipelineVAE
from jaxvae.models import Tiles
from tests import reference
from tests.families import checks
from tests.parallel.helpers import collectives
from tests.reference import assert_exact, mesh, random, relative_error, tiny

NAME = "minimax-h3"
slow = pytest.mark.slow


@functools.cache
def tiled():
    model, vae = map(copy.deepcopy, tiny(NAME))
    model.enable_tiling(16, 16, 4, 4)
    vae = reference.with_tiles(vae, Tiles(16, 12))
    return model, vae


def test_one_device():
    checks.check_both_ways(*tiled(), (2, 12, 8, 5))


@slow
def test_tiles_and_clips_are_dealt_over_a_mesh():
    checks.check_decode(*tiled(), (1, 12, 5, 4), mesh=mesh(height=3))


def test_spare_devices_share_a_tile():
    """Two tiles on 2 x 3 devices: neither the 117 tokens nor the 2 heads divide by 3."""
    options = {"mesh": mesh(time=3, width=2)}
    checks.check_decode(*tiled(), (1, 7, 4, 6), **options)
    assert jaxvae.plan(tiled()[1], (1, 22, 16, 24, 3), **options).exchanged_bytes > 0


@slow
def test_spare_devices_trade_tokens_for_heads():
    vae, devices = tiled()[1], mesh(height=2, width=2)
    assert collectives(checks.compiled_decode(vae, (1, 7, 4, 6), mesh=devices), "all-to-all")
    assert not collectives(checks.compiled_decode(vae, (1, 12, 4, 6), mesh=devices), "all-to-all")


@slow
@pytest.mark.parametrize(("latents", "axes"), [((1, 7, 5, 4), {"height": 3, "width": 2}), ((2, 2, 3, 4), {"time": 3})])
def test_encoding_on_an_uneven_mesh(latents, axes):
    checks.check_encode(*tiled(), latents, mesh=mesh(**axes))


@slow
def test_one_tile_on_an_uneven_mesh():
    checks.check_decode(*tiled(), (3, 7, 3, 4), mesh=mesh(batch=2, time=2, height=2))


@slow
def test_tiles_matter_and_can_be_turned_off():
    (model, vae), latents = tiled(), (1, 12, 5, 3)
    untiled, z = copy.deepcopy(model), checks.inputs(vae, latents)[0]
    untiled.disable_tiling()
    checks.check_both_ways(untiled, vae, latents, tiles=False)
    assert relative_error(checks.decoded(model, z), checks.decoded(untiled, z)) > 1e-2


@slow
@pytest.mark.parametrize("frames", [3, 6, 10])
def test_latents_that_end_within_a_clip(frames):
    checks.check_decode(*tiled(), (2, frames, 8, 5))


@slow
def test_a_picture_and_the_shortest_video():
    """diffusers cannot decode these, so it is given the latents with their last repeated."""
    model, vae = tiled()
    for frames, pixels in ((1, 1), (2, 5)):
        checks.check_encode(model, vae, (2, frames, 8, 5))
        z = random(2, frames, 8, 5, 4)
        assert_exact(vae.decode(z), checks.decoded(model, z.take(range(7), 1, mode="clip"))[:, :pixels])


@pytest.mark.parametrize(
    ("lengths", "given"), [([7, 5, 0], [17, 17, 5]), pytest.param([1, 3, 9], [0, 0, 43], marks=slow)]
)
def test_decoding_stream(lengths, given):
    model, vae = tiled()
    z = 2 * random(2, sum(lengths), 8, 5, 4)
    frames = reference.stream(vae.decode_step, z, lengths)
    assert [y.shape[1] for y in frames] == given
    assert_exact(np.concatenate(frames, 1), checks.decoded(model, z))


def test_encoding_stream():
    model, vae = tiled()
    x = random(2, 39, 32, 20, 3)
    means = reference.stream(vae.encode_step, x, [3, 20, 16])
    assert [mean.shape[1] for mean in means] == [0, 5, 7]
    assert_exact(np.concatenate(means, 1), checks.encoded(model, x)[0])
    with pytest.raises(ValueError, match=r"17k\+5 frames. Repeat the last frame 2 more times"):
        reference.stream(vae.encode_step, x, [3, 17])


@slow
def test_stream_of_levels_under_jit_on_a_mesh():
    model, vae = tiled()
    z = 2 * random(1, 13, 5, 4, 4)

    @jax.jit
    def levels(vae, z):
        options = {"mesh": mesh(time=2), "as_uint8": True}
        first, state = vae.decode_step(z[:, :8], **options)
        return first, vae.decode_step(z[:, 8:], state, last=True, **options)[0]

    expected = (np.clip(checks.decoded(model, z), -1, 1) + 1) * 127.5
    assert np.abs(np.concatenate(levels(vae, z), 1) - expected).max() < 0.51


@slow
def test_gradient_of_the_latents_where_devices_share_a_tile():
    (model, vae), z, cotangent = tiled(), random(1, 7, 5, 2, 4), random(1, 22, 20, 8, 3, seed=1)
    leaf = reference.to_torch(z).requires_grad_()
    checks.torch_decode(model, leaf).backward(reference.to_torch(cotangent))
    gradient = jax.grad(lambda z: (vae.decode(z, mesh=mesh(height=3), remat=True) * cotangent).sum())
    assert_exact(jax.jit(gradient)(z), reference.from_torch(leaf.grad))


@slow
def test_gradients_of_every_weight():
    checks.check_gradients(*tiled(), (1, 7, 5, 2), mesh=mesh(height=3), remat=True)


@slow
def test_bfloat16():
    checks.check_bfloat16(NAME, (1, 7, 3, 4), decoder_num_attention_heads=8, decoder_num_layers=6)


@slow
def test_pipelines_keep_diffusers_pixels_tiles_and_lengths():
    model, adapter = tiled()[0], PipelineVAE(tiny(NAME)[1])
    adapter.enable_tiling(16, 16, 4, 4)
    for frames in (19, 30):
        x = reference.to_torch(random(2, frames, 32, 20, 3))
        z = model.encode(x).latent_dist.mean
        assert_exact(adapter.encode(x).latent_dist.mean, z)
    assert_exact(adapter.decode(z).sample, model.decode(z).sample)


@slow
def test_compare():
    model, vae = tiny(NAME)
    jaxvae.testing.assert_parity(vae, model, every_block=True)


def test_other_tiles_on_a_live_module_are_refused():
    with pytest.raises(ValueError, match=r"tile_sample_min_height is 16, not 256.*tiles="):
        jaxvae.from_torch(tiled()[0])


def test_sizes():
    vae = checks.abstract(NAME, published=True, decoder_num_layers=1, layers_per_block=1)
    for frames, latents in ((1, 1), (5, 2), (22, 7), (209, 62)):
        assert vae.latent_shape((1, frames, 32, 48, 3)) == (1, latents, 2, 3, 24)
        assert vae.pixel_shape((1, latents, 2, 3, 24)) == (1, frames, 32, 48, 3)
    assert vae.padded_shape((1, 23, 30, 48, 3)) == (1, 39, 32, 48, 3)
    with pytest.raises(ValueError, match=r"17k\+5 frames, such as 73 or 90"):
        vae.latent_shape((1, 81, 32, 48, 3))


def test_tiles_lie_where_diffusers_puts_them():
    spec = checks.abstract(NAME).spec
    spans = spec.adapt_tiles(spec.config, "decode", Tiles(256, 192)).spans
    for length in range(1, 130):
        starts, sizes, _ = tiny(NAME)[0]._split_tiles(4 * length, 64, 16)
        assert spans(length, 16, 12) == [(a // 4, (a + size) // 4) for a, size in zip(starts, sizes, strict=True)]


def as_its_authors_save_it(model):
    rules = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        "conv_shortcut": "nin_shortcut",
        "proj_in": "x_embedder",
        r"to_q\.": "to_qkv.",
        r"to_out\.0": "to_out",
        r"net\.0\.proj": "w1",
        r"net\.2": "w2",
    }
    theirs, heads = model.state_dict(), model.config.decoder_num_attention_heads
    tensors = {"decoder.mask_token": torch.zeros(1, 1, 128)}
    for name, tensor in theirs.items():
        if ".to_q." in name:
            by_head = [theirs[name.replace("to_q", f"to_{role}")].unflatten(0, (heads, -1)) for role in "qkv"]
            tensor = torch.cat(by_head, 1).flatten(0, 1)
        elif ".net.0." in name:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        if not re.search(r"\.to_[kv]\.", name):
            tensors[functools.reduce(lambda name, rule: re.sub(*rule, name), rules.items(), name)] = tensor
    return tensors


@pytest.mark.parametrize("layout", [as_its_authors_save_it, lambda model: model.state_dict()])
def test_a_single_file_needs_no_config(tmp_path, layout):
    narrow = {"block_out_channels": [32] * 5 + [64], "layers_per_block": 1}
    config = (
        reference.config(NAME, published=True) | narrow | {"decoder_num_layers": 1, "decoder_num_attention_heads": 2}
    )
    model = reference.torch_model(config)
    save_file(layout(model), tmp_path / "vae.safetensors")
    vae = jaxvae.load(tmp_path / "vae.safetensors", family=NAME)  # Its encoder is narrower than the published one.
    assert vae.config == checks.abstract_model(config).config
    np.testing.assert_equal(state_dict(vae), {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    z = random(1, 2, 2, 2, 24)
    assert_exact(vae.normalize(z), (z - config["latents_mean"]) / config["latents_std"])

    # A rounded copy of the published statistics stands for them. A fine-tune's own are taken as they are.
    stored = {"latents_mean": torch.tensor(config["latents_mean"]).half(), "latents_std": torch.full((24,), 2.0)}
    save_file(layout(model) | stored, tmp_path / "vae.safetensors")
    assert_exact(jaxvae.load(tmp_path / "vae.safetensors").normalize(z), (z - config["latents_mean"]) / 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [("clip_length", 16), ("token_drop", 0), ("decoder_rope_dim_ratio", 0.5), ("spatial_downsample_factors", [2, 4])],
)
def test_unsupported_value_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        checks.abstract(NAME, **{field: value})


@slow
@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_published_config():
    """Two tiles of the published height. The decoder's two clips are faded; the encoder's one is short."""
    model = reference.torch_model(reference.config(NAME, published=True), device="cuda")
    vae = jaxvae.from_torch(model, precision="highest")
    z, x = 2 * random(1, 12, 17, 2, 24), random(1, 5, 272, 32, 3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pixels, (mean, logvar) = checks.decoded(model, z), checks.encoded(model, x)
    assert_exact(vae.decode(z), pixels)
    posterior = vae.encode(x)
    assert_exact(posterior.mean, mean)
    assert_exact(posterior.logvar, logvar)


def test_auto_keeps_the_encoder_in_float32_as_diffusers_does(monkeypatch, tmp_path):
    model, exact = tiny(NAME)
    monkeypatch.setattr(Target, "fast_dtype", "bfloat16")
    vae, x = jaxvae.from_torch(model, dtype="auto"), reference.random(1, 1, 8, 12, 3).astype("bfloat16")
    assert vae.dtype == "bfloat16" and {weight.dtype.name for weight in jax.tree.leaves(vae.encoder)} == {"float32"}
    np.testing.assert_allclose(np.float32(vae.encode(x).mean), exact.encode(x).mean, rtol=2**-8, atol=1e-6)
    jaxvae.save(vae, tmp_path / "model")
