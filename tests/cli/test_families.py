"""The commands on models that have four channels, packed latents, or no class in diffusers."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxvae
from jaxvae.video import VideoReader, write_video
from tests import taehv_samples
from tests.checkpoints import layouts
from tests.planning.models import random_model
from tests.reference import random
from tests.video.clips import largest_difference

pytestmark = pytest.mark.slow


def levels(y):
    assert (np.abs(y) >= 1).mean() < 0.5
    return (np.clip(y, -1, 1) + 1) * 127.5


def test_a_picture_keeps_its_alpha(facts, saved):
    write_video("in.png", random(1, 12, 20, 4), 1)
    facts("roundtrip", "in.png", "out.png", "--model", saved("qwen-image-2.1"))
    x, y = (np.stack(list(VideoReader(name, alpha=True))) for name in ("in.png", "out.png"))
    vae = random_model("qwen-image-2.1")
    expected = levels(vae.decode(vae.encode(x[None] / np.float32(127.5) - 1).mean))[0]
    assert x[..., 3].std() > 10 and y[..., 3].std() > 10
    assert largest_difference(y, expected) < 0.53


def test_a_tiny_video_model_takes_a_round_trip_and_previews_a_diffusion_models_latents(facts, clip):
    vae = taehv_samples.narrow_model()
    jaxvae.save(vae, "tiny")
    x = np.stack(list(VideoReader(clip)))[None] / np.float32(127.5) - 1
    z = vae.encode(vae.pad(x)).mean
    expected = levels(vae.decode(z))[0]

    facts("roundtrip", clip, "back.mkv", "--model", "tiny")
    assert largest_difference(np.stack(list(VideoReader("back.mkv"))), expected[:11, :13, :22]) < 0.53
    np.save("latents.npy", z)
    decoder = {name: value for name, value in jaxvae.checkpoints.state_dict(vae).items() if name.startswith("decoder")}
    save_file(decoder, "decoder.safetensors")
    facts("decode", "latents.npy", "preview.mkv", "--model", "decoder.safetensors", "--normalized", "--layout", "bthwc")
    assert largest_difference(np.stack(list(VideoReader("preview.mkv"))), expected) < 0.53
    assert jaxvae.plan(vae, x.shape[:1] + expected.shape).working_bytes > 0


def test_flux_2_is_converted_to_its_authors_file(facts):
    config = layouts.published_config("flux.2") | {"block_out_channels": [32, 64, 96, 96]}
    vae = jax.tree.map(lambda shape: random(*shape.shape), jaxvae.families.abstract_model(config))
    jaxvae.save(vae, "m")
    facts("convert", "m", "ae.safetensors")
    names = load_file("ae.safetensors").keys()
    assert {"encoder.quant_conv.weight", "decoder.up.3.block.0.conv1.weight", "bn.running_var"} < names
    assert all(map(np.array_equal, jax.tree.leaves(jaxvae.load("ae.safetensors")), jax.tree.leaves(vae)))
