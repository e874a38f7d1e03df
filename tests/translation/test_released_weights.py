"""Translations of trained models, on a photograph. The first run downloads 770 MB."""

import numpy as np
import pytest
import torch

import jaxvae
from jaxvae.translation import source_of
from tests import reference
from tests.test_trained_weights import SD, SDXL, in_diffusers, photograph
from tests.translation import manual
from tests.translation.autoencoders import torch_decode, torch_encode

pytestmark = pytest.mark.slow


def assert_agrees(what, actual, expected):
    print(f"{what}: {np.abs(actual - expected).max() / np.abs(expected).max():.1e}")
    reference.assert_exact(actual, expected)


def test_stable_diffusions_autoencoder_as_if_it_had_no_family(tmp_path):
    module, x = in_diffusers(SD), photograph(56, 72)
    vae = jaxvae.from_torch(module, example=reference.random(1, 16, 24, 3), source=tmp_path / "vae.py")
    mean, logvar = np.split(torch_encode(module, x), 2, -1)
    posterior = vae.encode(x)
    assert vae.family == "translated AutoencoderKL"
    assert_agrees("mean", posterior.mean, mean)
    assert_agrees("logvar", posterior.logvar, logvar.clip(-30, 20))
    assert_agrees("pixels", vae.decode(mean), torch_decode(module, mean))
    reference.assert_exact(vae.normalize(mean), 0.18215 * mean)


def test_sdxls_autoencoder_does_not_overflow_in_float16(tmp_path):
    module, x = in_diffusers(SDXL), photograph(56, 72)
    vae = jaxvae.from_torch(module, example=reference.random(1, 16, 24, 3), dtype="float16", source=tmp_path / "vae.py")
    mean, _ = np.split(torch_encode(module, x), 2, -1)
    latents = reference.relative_error(vae.encode(x).mean, mean)
    pixels = reference.relative_error(vae.decode(mean), torch_decode(module, mean))
    print(f"latents {latents:.1e}, pixels {pixels:.1e}")
    assert latents <= 2e-2 and pixels <= 3e-3


def test_the_manual_shows_the_source_of_its_decoder():
    source = source_of(jaxvae.translate(in_diffusers(SD).decoder, reference.random(1, 2, 3, 4)))
    assert source == manual.decoder_source()


def test_resnet_50():
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    model = jaxvae.translate(module, reference.random(1, 64, 64, 3))
    x = np.float32((photograph(199, 251) / 2 + 0.5 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    with torch.no_grad():
        expected = module(reference.to_torch(x)).logits.numpy()
    assert_agrees("logits", jaxvae.shard(model)(x)["logits"], expected)
