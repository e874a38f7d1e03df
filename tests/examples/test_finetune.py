"""The fine-tuning example."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxvae
from jaxvae.video import write_video
from tests.reference import assert_exact
from tests.video.clips import moving_pattern

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 4,
    "dim_mult": [1],
    "temperal_downsample": [],
    "num_res_blocks": 1,
}

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("finetune")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Videos, a tiny model, and random weights for LPIPS under the names of the real ones."""
    torch = pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("finetune")
    (folder / "videos" / "more").mkdir(parents=True)
    for index, name in enumerate(["a.mp4", "b.MKV", "more/é c.webm"]):
        write_video(folder / "videos" / name, moving_pattern(6 + index, 20 + 4 * index, 30))
    (folder / "videos" / "broken.mp4").write_text("not a video")
    jaxvae.save(jaxvae.models.build(TINY, rngs=nnx.Rngs(0)), folder / "model")
    vgg = {f"features.{name}": tensor.numpy() for name, tensor in torch_vgg().state_dict().items()}
    save_file(vgg | {"head.fc.bias": np.zeros(3, np.float32)}, folder / "vgg.safetensors")
    widths = enumerate((64, 128, 256, 512, 512))
    torch.save({f"lin{i}.model.1.weight": torch.rand(1, width, 1, 1) for i, width in widths}, folder / "heads.pth")
    return folder


def torch_vgg():
    import torch

    torch.manual_seed(0)
    layers, before = [], 3
    for width, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(depth):
            layers += [torch.nn.Conv2d(before, width, 3, padding=1), torch.nn.ReLU()]
            torch.nn.init.kaiming_normal_(layers[-2].weight)
            before = width
        layers.append(torch.nn.MaxPool2d(2))
    return torch.nn.Sequential(*layers).requires_grad_(False)


def test_lpips_follows_its_definition(example, folder):
    import torch

    pairs = np.random.default_rng(0).uniform(-1, 1, (2, 2, 18, 21, 3)).astype(np.float32)
    unit = torch.from_numpy((pairs + 1) / 2).flatten(0, 1)
    x = ((unit - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
    vgg, expected = torch_vgg(), 0
    for end, head in zip((4, 9, 16, 23, 30), torch.load(folder / "heads.pth").values(), strict=True):
        a, b = torch.nn.functional.normalize(vgg[:end](x)).chunk(2)
        expected += (head * (a - b) ** 2).sum(1).mean((1, 2)).numpy()
    lpips = example.perceptual.load(folder / "vgg.safetensors", folder / "heads.pth")
    assert_exact(jax.jit(type(lpips).__call__)(lpips, *pairs), expected)


def arguments(folder, out, *more):
    common = ["--frames=1", "--size=16x16", "--held-out=1", "--learning-rate=1e-2", f"--model={folder / 'model'}"]
    return [str(folder / "videos"), str(out), *common, *more]


def weights(model):
    return load_file(model / "diffusion_pytorch_model.safetensors")


def changed_halves(before, after):
    before, after = weights(before), weights(after)
    return {name.split(".")[0] for name in before if not np.array_equal(before[name], after[name])}


def test_a_killed_run_resumes_to_the_same_decoder(example, folder, tmp_path, capsys):
    options = ["--steps=60", "--save-every=20", "--lpips-weight=0"]
    example.main(arguments(folder, tmp_path / "whole", *options))
    assert "broken.mp4" in capsys.readouterr().err
    assert changed_halves(folder / "model", tmp_path / "whole" / "model") == {"decoder", "post_quant_conv"}
    scores = json.loads((tmp_path / "whole" / "scores.json").read_text())
    assert scores["after"]["psnr"] > scores["before"]["psnr"] + 2 and scores["after"]["ssim"] > scores["before"]["ssim"]

    command = [sys.executable, EXAMPLES / "finetune.py", *arguments(folder, tmp_path / "killed", *options)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}  # As here: the number of threads decides the last bit.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout.readline().startswith("step     20")
        process.kill()
    example.main(arguments(folder, tmp_path / "killed", *options))
    assert "Resumed after step" in capsys.readouterr().out
    resumed = weights(tmp_path / "killed" / "model")
    for name, tensor in weights(tmp_path / "whole" / "model").items():
        np.testing.assert_array_equal(resumed[name], tensor)
    with pytest.raises(SystemExit, match="holds a run with other seed"):
        example.main(arguments(folder, tmp_path / "killed", *options, "--seed=1"))


def test_both_halves_train_alike_on_a_mesh_with_the_perceptual_loss(example, folder, tmp_path, capsys, monkeypatch):
    """VGG has its first two stages only, since the later ones take a minute on pictures this small."""
    import torch

    monkeypatch.setattr(example.perceptual, "STAGES", example.perceptual.STAGES[:2])
    vgg = {f"features.{name}": tensor.numpy() for name, tensor in torch_vgg()[:9].state_dict().items()}
    save_file(vgg, tmp_path / "vgg.safetensors")
    heads = list(torch.load(folder / "heads.pth").items())[:2]
    torch.save({name: 2.5 * head for name, head in heads}, tmp_path / "heads.pth")  # They weigh as much as all five.
    options = ["--train=both", "--steps=3", "--save-every=1", "--frames=2", "--size=18x16"]
    options += [f"--vgg={tmp_path / 'vgg.safetensors'}", f"--lpips-heads={tmp_path / 'heads.pth'}"]
    losses = []
    for name, more in {"one": [], "mesh": ["--mesh=batch=2,height=4", "--remat"]}.items():
        example.main(arguments(folder, tmp_path / name, *options, *more))
        losses.append([float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "loss" in line])
    assert len(losses[0]) == 3 and min(losses[0]) > 1  # The pixels' term alone is less.
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-3)
    assert changed_halves(folder / "model", tmp_path / "mesh" / "model") >= {"encoder", "decoder"}
