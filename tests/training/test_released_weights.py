"""Both commands on Stable Diffusion's released autoencoder and real pictures. The weights come from the Hub."""

import json

import diffusers
import numpy as np
import pytest
import skimage
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

import jaxvae
from jaxvae.cli import main
from jaxvae.metrics import VGG
from tests import reference
from tests.metrics import references

SD = "stabilityai/sd-vae-ft-mse"

pytestmark = pytest.mark.slow


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "data").mkdir()
    crops = {name: getattr(skimage.data, name)()[100:148, 180:244] for name in ("astronaut", "chelsea")}
    for name, crop in crops.items():
        Image.fromarray(crop).save(tmp_path / "data" / f"{name}.png")
    return np.stack(list(crops.values())) / np.float32(127.5) - 1


@torch.no_grad()
def their_round_trip(source, x):
    model = diffusers.AutoencoderKL.from_pretrained(source)
    return reference.from_torch(model(reference.to_torch(x)).sample)


def test_the_scores_are_those_of_diffusers_with_scikit_image_and_pytorch(pictures, tmp_path, capsys):
    assert main(["evaluate", str(tmp_path / "data"), f"--model={SD}", "--json"]) == 0
    files = json.loads(capsys.readouterr().out)["models"][0]["files"]
    copies = their_round_trip(SD, pictures).clip(-1, 1)
    distances = references.torch_lpips(hf_hub_download(VGG, "model.safetensors"))(
        *map(torch.tensor, (pictures, copies))
    )
    for file, x, y, distance in zip(files, pictures, copies, distances.tolist(), strict=True):
        expected = [references.psnr(x, y), references.ssim(x, y), distance]
        assert [file["psnr"], file["ssim"], file["lpips"]] == pytest.approx(expected, rel=1e-4)


def test_a_tuned_decoder_gives_the_same_result_in_diffusers(pictures, tmp_path):
    options = [f"--model={SD}", "--size=16x16", "--steps=3", "--batch=1", "--lpips-weight=0", "--held-out=0", "--ema=0"]
    assert main(["finetune", str(tmp_path / "data"), str(tmp_path / "run"), *options]) == 0
    vae, expected = jaxvae.load(tmp_path / "run/model"), their_round_trip(tmp_path / "run/model", pictures)
    reference.assert_exact(vae.decode(vae.encode(pictures).mean), expected)
    assert np.abs(expected - their_round_trip(SD, pictures)).max() > 0.01
