"""The parity helper passes equal models, and names the block at which unequal ones part."""

import copy
import math
import os
import types

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import load_state_dict
from jaxvae.testing import assert_parity, compare
from jaxvae.testing._arrays import error_of
from jaxvae.testing._autoencoders import autoencoder_cases
from jaxvae.testing._layers import measure
from jaxvae.testing._pairs import pair_autoencoder_modules
from jaxvae.testing._torch_reference import TorchModel
from tests import reference
from tests.testing.test_compare import randomised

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


@pytest.mark.slow
def test_a_wrong_norm_of_dc_ae_is_traced_to_the_block_that_it_ends():
    model, vae = reference.tiny("dc-ae")
    with model.decoder.up_blocks[1][0].attn.norm_out.register_forward_hook(lambda _module, _inputs, y: y * 1.1):
        assert compare(vae, model).first_difference == "decoder.up_blocks.1.0.attn"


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
    _, decoding = autoencoder_cases(
        vae, TorchModel(model), None, {"timestep": [0.05, 0.5]} if name == "ltx-video" else {}
    )
    layers = measure(vae, TorchModel(model), decoding, pair_autoencoder_modules(vae, dict(model.named_modules())), 1e-4)
    assert_all_blocks_match({layer.name: layer.error for layer in layers}, model, "decoder")


@pytest.mark.slow
def test_the_gradients_of_both_halves_are_compared():
    model, vae = reference.tiny("sdxl")
    report = compare(vae, model, gradients=True)
    assert report.ok and report.gradients.keys() == {*model.state_dict(), "encode.input", "decode.input"}
    assert min(report.gradients[f"{half}.conv_in.weight"] for half in ("encoder", "decoder")) > 0


@pytest.mark.slow
def test_a_model_that_takes_each_frame_alone_is_tried_on_one():
    model, vae = reference.tiny("qwen-image-2.1")
    assert_parity(vae, model)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("sdxl", "bfloat16"), ("minimax-h3", "float16")])
def test_half_precision_passes_and_does_not_hide_an_error_of_a_few_percent(name, dtype):
    model = reference.cast(copy.deepcopy(reference.tiny(name)[0]), getattr(torch, dtype))
    vae = jaxvae.from_torch(model, dtype=dtype)
    assert_parity(vae, model)
    model.encoder.conv_out.register_forward_hook(lambda _, inputs, y: y * (1.07 if dtype == "bfloat16" else 1.015))
    assert compare(vae, model).first_difference.startswith("encode")


class TorchNetworks(torch.nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.encoder = torch.nn.Sequential(torch.nn.Conv3d(3, channels, (1, 2, 2), (1, 2, 2)))
        causal = torch.nn.ReplicationPad3d((0, 0, 0, 0, 2, 0)), torch.nn.Conv3d(2, 4, 3, padding=(0, 1, 1))
        self.decoder = torch.nn.Sequential(*causal, torch.nn.ConvTranspose3d(4, 3, (1, 2, 2), (1, 2, 2)))
        randomised(self)


def own_vae(channels=4, padding_mode="zeros"):
    """A port of `TorchNetworks`, in which an identity keeps the place of PyTorch's padding."""
    rngs = nnx.Rngs(0)
    causal = nn.CausalConv(2, 4, 3, padding_mode=padding_mode, time_padding_mode="replicate", rngs=rngs)
    decoder = nn.Chain(jax.nn.identity, causal, nn.ConvTranspose(4, 3, (2, 2), 2, rngs=rngs))
    vae = jaxvae.VAE(nn.Chain(nn.Conv(3, channels, (2, 2), 2, padding=0, rngs=rngs)), decoder, latent_channels=2)
    load_state_dict(vae, TorchNetworks(channels))
    return vae


class WithTuple(TorchNetworks):
    def encode(self, x):
        return self.encoder(x).chunk(2, 1)

    def decode(self, z):
        return self.decoder(z)


class WithDistribution(TorchNetworks):
    def encode(self, x):
        mean, logvar = self.encoder(x).chunk(2, 1)
        return types.SimpleNamespace(std=(logvar / 2).exp(), logvar=logvar, mean=mean)


class WithoutVariance(TorchNetworks):
    def encode(self, x):
        return self.encoder(x)[:, :2]


class WithLoss(TorchNetworks):
    def decode(self, z):
        return {"sample": self.decoder(z), "loss": z.square().mean()}


def test_a_vae_of_ones_own_networks_is_compared_however_pytorch_offers_them():
    vae, module = own_vae(), TorchNetworks()
    for theirs in (module, (module.encoder, module.decoder), WithTuple(), WithDistribution()):
        report = compare(vae, theirs)
        assert report.ok and not report.hints and list(report.outputs) == ["encode.mean", "encode.logvar", "decode"]
    assert compare(vae, WithoutVariance()).first_difference == "encode.logvar"
    assert compare(vae, WithLoss()).first_difference == "decode.loss"


def test_a_mistake_in_ones_own_vae_is_located_and_explained():
    report = compare(own_vae(padding_mode="replicate"), TorchNetworks(), chunk=1)
    assert report.first_difference == "decoder.1" and report.outputs["encode.mean"] < 1e-6
    assert "padding" in report.hints[0]


@pytest.mark.slow
@pytest.mark.parametrize("channels", [2, 3, 4], ids=["no variance", "one variance", "variances"])
def test_the_gradients_of_ones_own_vae_are_compared_on_a_mesh(channels):
    module = TorchNetworks(channels)
    report = compare(own_vae(channels), module, gradients=True, mesh=reference.mesh(width=2))
    assert report.ok and report.gradients.keys() == {*module.state_dict(), "encode.input", "decode.input"}


def test_a_log_variance_beyond_the_clamp_is_no_difference():
    vae, module = own_vae(), TorchNetworks()
    module.encoder[0].bias.data[2] = -50
    load_state_dict(vae, module)
    assert_parity(vae, module)


@pytest.mark.parametrize(("half", "outputs"), [("encoder", ["encode.mean", "encode.logvar"]), ("decoder", ["decode"])])
def test_a_vae_of_one_network_is_compared_with_that_network(half, outputs):
    networks = {"encoder": None, "decoder": None, half: getattr(own_vae(), half)}
    report = compare(jaxvae.VAE(**networks, latent_channels=2), getattr(TorchNetworks(), half))
    assert report.ok and not report.hints and list(report.outputs) == outputs


def test_a_difference_after_the_last_block_names_the_output():
    report = jaxvae.testing.Report({"encode.mean": 0.0, "decode": 0.5}, {"decoder.conv_out": 1e-7}, (), 1e-4)
    assert report.first_difference == "decode"
    assert "All blocks agree" in str(report)


def test_errors_are_relative_and_no_nan_passes():
    assert error_of(np.array([1.0, -3.0]), np.array([1.0, -4.0])) == 0.25
    assert error_of(np.array([np.nan]), np.array([np.nan])) == math.inf
    assert error_of(np.array([np.inf, 1.0]), np.array([1.0, 1.0])) == math.inf
    assert error_of(np.array([-np.inf, 1.0]), np.array([-np.inf, 2.0])) == 0.5
    assert error_of(np.ones((1, 2)), np.ones(2)) == math.inf


def test_mistakes_of_the_caller(pair):
    model, vae = pair
    with pytest.raises(ValueError, match="jaxvae model comes first"):
        compare(model, vae)
    with pytest.raises(ValueError, match="do not fit"):
        compare(vae, reference.tiny("wan2.2")[0])
    with pytest.raises(ValueError, match="torch_x does not apply to a VAE"):
        compare(vae, model, torch_x=reference.random(1, 3, 5, 8, 8))
    with pytest.raises(ValueError, match=r"Got a Tanh .* the pair of modules \(encoder, decoder\)"):
        compare(own_vae(), torch.nn.Tanh())
    with pytest.raises(ValueError, match="channels"):
        compare(vae, model, reference.random(1, 3, 5, 8, 8))


@pytest.mark.skipif(os.environ.get("JAXVAE_TEST_HUB") != "1", reason="set JAXVAE_TEST_HUB=1 to download real weights")
@pytest.mark.parametrize("repo", HUB_IDS)
def test_real_weights(repo):
    import diffusers

    vae = jaxvae.load(repo)
    assert_parity(vae, getattr(diffusers, vae.config["_class_name"]).from_pretrained(repo, subfolder="vae").float())
