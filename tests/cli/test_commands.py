"""`plan`, `convert` and `demo`."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxvae
from jaxvae.__main__ import takes_default_device
from jaxvae.video import read_video
from tests.planning.models import random_model
from tests.video.test_latents import VERSION_1

COMMAND = [sys.executable, "-m", "jaxvae"]


def test_devices_start_early_only_where_no_option_can_change_them():
    assert takes_default_device(["encode", "a.mp4", "a.safetensors", "--model", "demo"])
    for line in ("decode a b --mesh=height=2", "roundtrip a b --devices 2", "encode a b -h", "cache a b", "demo", ""):
        assert not takes_default_device(line.split()), line


def test_plan_pads_the_size_and_agrees_with_the_function(facts, model):
    result = facts("plan", "13x22", "--model", model, "--only", "decode", "--mesh", "auto", "--devices", 2)
    plan = jaxvae.plan(random_model("wan2.1"), (1, 1, 16, 24, 3), devices=jax.devices()[:2], stream=True)
    assert (result["mesh"], "encode" in result) == ({"width": 2}, False)
    assert result["decode"]["output_shape"] == [1, 1, 16, 24, 3]
    assert result["decode"]["memory_bytes"] == plan.memory_bytes
    assert result["decode"]["exchanged_bytes"] == plan.exchanged_bytes > 0


def test_plan_takes_its_size_from_a_clip(run, refusal, clip, model):
    outcome = run("plan", clip, "--model", model, "--only", "encode", "--whole")
    assert "encode (1, 13, 16, 24, 3) -> (1, 4, 4, 6, 4), whole" in outcome.out
    assert "neither a file nor a size" in refusal("plan", "720p", "--model", model)
    assert "over the limit" in refusal("plan", "9x20000x8", "--model", model)


def test_convert_writes_a_folder_that_loads(facts, refusal, model):
    weights = jax.tree.leaves(random_model("wan2.1"))
    assert facts("convert", model, "a: 100%")["parameters"] == sum(weight.size for weight in weights)
    for actual, expected in zip(jax.tree.leaves(jaxvae.load("a: 100%")), weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert "--overwrite" in refusal("convert", model, "a: 100%")
    facts("convert", model, "a: 100%", "--overwrite", "--dtype", "bfloat16")
    assert b'"BF16"' in Path("a: 100%/diffusion_pytorch_model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_version_1_latent_file_decodes_with_the_model_that_it_names(facts):
    result = facts("decode", VERSION_1, "out.mp4")
    assert (result["model"], result["rate"]) == ("demo", "30000/1001")
    assert read_video("out.mp4")[0].shape == (7, 15, 21, 3)


@pytest.mark.slow
def test_demo_makes_its_own_devices_and_writes_the_runs_side_by_side(tmp_path):
    output = subprocess.run([*COMMAND, "demo", "--json"], cwd=tmp_path, check=True, stdout=subprocess.PIPE, timeout=900)
    result = json.loads(output.stdout)
    assert result["mesh"] == {"height": 2, "width": 2}
    assert result["difference"] < 1e-4
    original, single, sharded = np.split(read_video(tmp_path / "jaxvae-demo.mp4")[0], 3, axis=2)
    assert np.abs(original[0] - original[-1]).mean() > 0.02
    assert np.abs(single - sharded).mean() < 0.03
    assert 10 * np.log10(4 / np.mean((original - single) ** 2)) == pytest.approx(result["psnr"], abs=1.5)
