"""The parity helper passes equal models, and names the block at which unequal ones part."""

import copy
import math
import os

import jax
import numpy as np
import pytest

import jaxvae
from jaxvae.testing import assert_parity, compare
from jaxvae.testing._arrays import error_of
from jaxvae.testing._layers import measure
from jaxvae.testing._pairs import of_autoencoder
from jaxvae.testing._trials import autoencoder_trials
from tests import reference

# The real weights: over 10 GB to download, and FLUX.1's are gated.
HUB_IDS = [
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "Qwen/Qwen-Image",
    "hunyuanvideo-community/HunyuanVideo",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
    "Lightricks/LTX-Video-0.9.5",
    "Lightricks/LTX-2",
    "zai-org/CogVideoX-5b",
    "black-forest-labs/FLUX.1-schnell",
    "stabilityai/stable-diffusion-xl-base-1.0",
]


@pytest.fixture
def pair():
    """A diffusers model that a test may change, and the jaxvae model that equals it so far."""
    model, vae = reference.tiny("wan2.1")
    return copy.deepcopy(model), vae


def test_equal_models_agree_with_tiling_and_training_on(pair):
    model, vae = pair
    model.train().enable_tiling(4, 4, 4, 4)
    report = compare(vae, model)
    assert report.ok and report.first_difference is None and not report.weights and not report.blocks
    assert report.outputs.keys() == {"encode.mean", "encode.logvar", "decode"}
    assert str(report).startswith("The models agree")
    assert model.use_tiling and model.decoder.training


def test_a_wrong_weight_is_traced_to_its_convolution(pair):
    model, vae = pair
    model.decoder.up_blocks[1].resnets[0].conv2.bias += 0.01
    with pytest.raises(AssertionError) as error:
        assert_parity(vae, model)
    assert "The first block that differs is decoder.up_blocks.1.resnets.0.conv2," in str(error.value)
    assert "Their weights differ: decoder.up_blocks.1.resnets.0.conv2.bias." in str(error.value)
    assert "conv2.bias differs. The Flax model's values are PyTorch's minus 0.01." in " ".join(str(error.value).split())
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.slow
def test_wrong_arithmetic_is_traced_to_its_block_from_a_mesh(pair):
    model, mesh = pair[0], reference.mesh(height=2)
    vae = jaxvae.from_torch(model, mesh=mesh)
    model.encoder.mid_block.attentions[0].register_forward_hook(lambda _module, _inputs, y: y * 1.01)
    with jax.set_mesh(mesh):
        report = compare(vae, model, reference.random(1, 1, 8, 4, 3), mesh=mesh)
    assert (report.first_difference, report.weights) == ("encoder.mid_block.attentions.0", ())


def assert_all_blocks_match(errors, model, half=""):
    residual_blocks = {name for name, module in model.named_modules() if hasattr(module, "conv2")}
    assert {name for name in residual_blocks if name.startswith(half)} <= errors.keys()
    assert {name: error for name, error in errors.items() if error > 1e-4} == {}


@pytest.mark.slow
def test_every_block_of_an_image_model_is_matched():
    model, vae = reference.tiny("sdxl")
    assert_all_blocks_match(compare(vae, model, every_block=True).blocks, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hunyuan-video", "hunyuan-video-1.5", "ltx-video", "cogvideox"])
def test_every_block_of_the_other_video_decoders_is_matched(name):
    model, vae = reference.tiny(name)
    _, decoding = autoencoder_trials(vae, model, None, {"timestep": [0.05, 0.5]} if name == "ltx-video" else {})
    layers = measure(vae, model, decoding, of_autoencoder(vae, dict(model.named_modules())), 1e-4)
    assert_all_blocks_match({layer.name: layer.error for layer in layers}, model, "decoder")


@pytest.mark.slow
def test_the_gradients_of_both_halves_are_compared():
    model, vae = reference.tiny("sdxl")
    report = compare(vae, model, gradients=True)
    assert report.ok and report.gradients.keys() == {*model.state_dict(), "encode.input", "decode.input"}
    assert min(report.gradients[f"{half}.conv_in.weight"] for half in ("encoder", "decoder")) > 0


def test_a_difference_after_the_last_block_names_the_output():
    report = jaxvae.testing.Report({"encode.mean": 0.0, "decode": 0.5}, {"decoder.conv_out": 1e-7}, (), 1e-4)
    assert report.first_difference == "decode"
    assert "All blocks agree" in str(report)


def test_errors_are_relative_and_nothing_non_finite_passes():
    assert error_of(np.array([1.0, -3.0]), np.array([1.0, -4.0])) == 0.25
    assert error_of(np.array([np.nan]), np.array([np.nan])) == math.inf
    assert error_of(np.ones((1, 2)), np.ones(2)) == math.inf


def test_mistakes_of_the_caller(pair):
    model, vae = pair
    with pytest.raises(ValueError, match="jaxvae model comes first"):
        compare(model, vae)
    with pytest.raises(ValueError, match="do not fit"):
        compare(vae, reference.tiny("wan2.2")[0])
    with pytest.raises(ValueError, match="channels"):
        compare(vae, model, reference.random(1, 3, 5, 8, 8))


@pytest.mark.skipif(os.environ.get("JAXVAE_TEST_HUB") != "1", reason="set JAXVAE_TEST_HUB=1 to download real weights")
@pytest.mark.parametrize("repo", HUB_IDS)
def test_real_weights(repo):
    import diffusers

    vae = jaxvae.load(repo)
    assert_parity(vae, getattr(diffusers, vae.config["_class_name"]).from_pretrained(repo, subfolder="vae").float())
