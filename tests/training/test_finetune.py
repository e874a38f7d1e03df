"""Whole runs of `finetune`, as a function and as a command."""

import dataclasses
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import typing
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

import jaxvae
from jaxvae.cli import main
from jaxvae.cli._finetune import RecipeOptions
from jaxvae.training import Recipe, finetune
from jaxvae.training._folder import RunFolder
from tests.training.test_step import flat, small_model
from tests.video.clips import moving_pattern

ROOT = Path(__file__).parents[2]
QUICK = {"size": (16, 16), "lpips_weight": 0, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for index, frame in enumerate(moving_pattern(5, 24, 40)):
        Image.fromarray(frame[:, 4 * index :]).save(folder / f"{index}.png")
    return folder


def logged(run):
    """Returns the steps of each tag in TensorBoard's files, whose records are a length, a sum, an event and a sum."""
    steps = {}
    for file in sorted((run / "logs").iterdir()):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return steps


def test_a_run_on_pictures_continues_to_the_weights_of_a_longer_one(pictures, tmp_path):
    vae, settings, seen = small_model(), QUICK | {"schedule": "constant", "warmup": 2}, []
    start = flat(vae)

    def loss(batch):
        return {"mine": jnp.abs(batch.decoded - batch.original).mean(), "constant": 1.0}

    whole = finetune(vae, pictures, tmp_path / "whole", loss=loss, steps=20, watch=seen.append, **settings)
    assert [row["step"] for row in whole.history] == [0, 10, 20]
    assert whole.history[-1]["psnr"] > whole.history[0]["psnr"] + 3
    assert [progress.step for progress in seen if progress.logs] == list(range(1, 21))
    assert seen[1].logs["loss"] == pytest.approx(seen[1].logs["mine"] + 1)
    np.testing.assert_array_equal(flat(vae), start)
    np.testing.assert_array_equal(flat(whole.model.encoder), flat(vae.encoder))
    steps = logged(tmp_path / "whole")
    assert (steps["train/mine"], steps["held_out/samples"]) == (list(range(1, 21)), [0, 10, 20])
    assert Image.open(tmp_path / "whole/samples/000020.png").size == (16, 32)

    run = tmp_path / "parts [ é #1? 50%20*"
    slow_starter = RunFolder(run)
    finetune(vae, pictures, run, loss=loss, steps=7, **settings)
    continued = finetune(vae, pictures, run, loss=loss, steps=20)
    np.testing.assert_array_equal(flat(continued.model), flat(whole.model))
    assert [row["step"] for row in continued.history] == [0, 7, 10, 20]
    assert json.loads((run / "scores.json").read_text())["after"] == whole.history[-1]

    recipe = (run / "recipe.json").read_text()
    for message, changes in {
        "holds a run with seed=0": {"seed": 1},
        "has done 20 steps": {"steps": 19},
        "another loss": {"loss": None},
        "other weights": {"vae": continued.model},
        "lacks 5 of the files": {"data": tmp_path / "whole/samples"},
    }.items():
        with pytest.raises(ValueError, match=message):
            finetune(**{"vae": vae, "data": pictures, "run": run, "loss": loss} | changes)
    with filelock.FileLock(run / ".lock"), pytest.raises(ValueError, match="another run is using"):
        finetune(vae, pictures, run, loss=loss, steps=30)
    with pytest.raises(ValueError, match="another run wrote"), slow_starter.opened({}):
        pass
    assert (run / "recipe.json").read_text() == recipe

    for file in (run / "checkpoints/20").rglob("d/*"):
        os.truncate(file, 10)
    with pytest.raises(ValueError, match=r"20 is damaged.*move it away to go on from step 10"):
        finetune(vae, pictures, run, loss=loss)
    (run / "checkpoints/20").rename(tmp_path / "damaged")
    np.testing.assert_array_equal(flat(finetune(vae, pictures, run, loss=loss).model), flat(whole.model))


@pytest.mark.parametrize("parent", ["photos [2024]", "a**", "a\\b", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_folder_whose_checkpoints_orbax_would_lose_is_refused(pictures, tmp_path, parent):
    with pytest.raises(ValueError, match="could not read its checkpoints back"):
        finetune(small_model(), pictures, tmp_path / parent / "run", **QUICK, steps=1)
    assert not any(tmp_path.iterdir())


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(pictures, tmp_path):
    vae, seen = small_model(), []

    def loss(batch):  # It falls until its logarithm is that of a negative number.
        return jnp.log(batch.decoded.mean() + 1.5)

    options = {"loss": loss, "save_every": 2, "ema": 0, "schedule": "constant", **QUICK}
    with pytest.raises(FloatingPointError, match="the loss was not finite") as caught:
        finetune(vae, pictures, tmp_path, steps=200, warmup=0, watch=seen.append, **options)
    failed, kept = map(int, re.findall(r"step (\d+)", str(caught.value)))
    assert 0 < kept == (failed - 1) // 2 * 2 and seen[-1].step == failed - 1
    assert max(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == kept
    tuned = flat(finetune(vae, pictures, tmp_path, loss=loss, steps=kept).model)
    assert np.isfinite(tuned).all() and not np.array_equal(tuned, flat(vae))


def test_a_tilde_is_the_home_folder_so_a_model_there_is_not_replaced(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="neither an empty folder nor a run's"):
        finetune(jaxvae.load("~/model"), folder / "videos", "~", frames=1, steps=1, **QUICK)
    with pytest.raises(ValueError, match="would be taken for data"):
        finetune(small_model(), "~/videos", "~/videos/run", **QUICK)
    assert not any(tmp_path.iterdir())


def test_a_model_that_is_broken_from_the_start_is_not_blamed_on_the_learning_rate(pictures, tmp_path):
    with pytest.raises(FloatingPointError, match=r"step 0\. No weight has changed yet"):
        finetune(jax.tree.map(lambda x: np.asarray(x) * np.nan, small_model()), pictures, tmp_path, **QUICK)


@pytest.mark.parametrize("command", ["finetune", "cache"])
def test_distributed_says_what_to_do_without_a_job_and_joins_only_once(folder, tmp_path, capsys, monkeypatch, command):
    def no_cluster(**_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", no_cluster)
    words = [command, str(folder / "videos"), str(tmp_path / "out"), "--model=./gone", "--distributed"]
    assert main(words) == 1 and "On one machine, drop it" in capsys.readouterr().err
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert main(words) == 1 and "gone does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ema=1", "ema=1.0 must be at least 0 and below 1"),
        ("--learning-rate=nan", "learning_rate=nan must be a number above 0"),
        ("--batch=0", "batch=0 must be a whole number"),
        ("--size=8x16", "at least 16 pixels"),
        ("--frames=2 --held-out=3", "3 usable files, too few to hold out 3"),
        ("--frames=2 --kl-weight=1", "kl_weight has no effect"),
        ("--frames=2 --adversarial-start=1", "no effect without a discriminator"),
        ("--frames=2 --vgg=./gone", "LPIPS needs VGG-16"),
        ("", "none of the 3 files"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(folder, tmp_path, capsys, flags, message):
    command = ["finetune", str(folder / "videos"), str(tmp_path / "run"), f"--model={folder / 'model'}"]
    assert main([*command, *flags.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "run").exists()


def test_other_folders_and_narrow_weights_are_refused(folder, pictures):
    for message, (vae, run) in {
        "neither an empty folder nor a run's": (small_model(), folder / "model"),
        "would be taken for data": (small_model(), pictures / "run"),
        "param_dtype='float32'": (jaxvae.load(folder / "model", dtype="bfloat16"), folder / "run"),
        "underflow": (jaxvae.load(folder / "model", dtype="float16", param_dtype="float32"), folder / "run"),
        "has no encoder": (jaxvae.VAE(None, nnx.Linear(4, 3, rngs=nnx.Rngs(0)), latent_channels=4), folder / "run"),
    }.items():
        with pytest.raises(ValueError, match=message):
            finetune(vae, pictures, run, **QUICK)


def test_the_flags_are_the_recipes_fields_and_show_its_defaults():
    flags = typing.get_type_hints(RecipeOptions, include_extras=True)
    assert flags.keys() == {field.name for field in dataclasses.fields(Recipe)}
    for name, default in (vars(Recipe()) | {"size": "256x256"}).items():
        assert default is None or flags[name].__metadata__[0].show_default == str(default)


def weights(model):
    return load_file(model / "diffusion_pytorch_model.safetensors")


@pytest.mark.slow
def test_a_run_that_the_released_script_left_unfinished_reaches_that_scripts_weights(tmp_path, monkeypatch, capsys):
    """`examples/finetune.py` of 2d6433b wrote the run, which is cut back to step 30, and the finished weights."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/released/finetune", tmp_path / "copy"))
    assert main(["finetune", "videos", "run", "--model=demo"]) == 1
    flags = "--frames=2 --size=16x16 --held-out=1 --learning-rate=1e-3 --steps=40 --save-every=30 --lpips-weight=0"
    assert main(["finetune", "videos", "run", "--model=model", *flags.split()]) == 0
    assert re.search("other weights.*resumed after step 30", capsys.readouterr().err, re.S)
    resumed = weights(Path("run/model"))
    for name, tensor in load_file("finished.safetensors").items():
        keys = range(4, 8) if name.endswith("qkv.bias") else []  # Softmax ignores them, so Adam gets only rounding.
        np.testing.assert_allclose(np.delete(resumed[name], keys), np.delete(tensor, keys), atol=2e-6, rtol=0)


def arguments(folder, run, *more):
    common = ["--frames=2", "--size=16x16", "--learning-rate=1e-2", "--lpips-weight=0", f"--model={folder / 'model'}"]
    return ["finetune", str(folder / "videos"), str(run), *common, *more]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(folder, tmp_path, capsys):
    options = ["--steps=12", "--save-every=3", "--adversarial-weight=0.1", "--adversarial-start=2", "--batch=1"]
    assert main([*arguments(folder, tmp_path / "whole", *options), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["after"]["psnr"] > result["before"]["psnr"]
    before, after = weights(folder / "model"), weights(tmp_path / "whole/model")
    changed = {name.split(".")[0] for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"decoder", "post_quant_conv"}

    command = [sys.executable, "-m", "jaxvae", *arguments(folder, tmp_path / "killed", *options)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}  # As here: the number of threads decides the last bit.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert any("step 6," in line for line in process.stderr)  # That step's checkpoint is being written.
        process.kill()
    assert not (tmp_path / "killed/model").exists()
    assert main(arguments(folder, tmp_path / "killed", *options)) == 0
    assert re.search("resumed after step [369]", capsys.readouterr().err)
    np.testing.assert_equal(weights(tmp_path / "killed/model"), after)


JOIN = """
import functools, sys, jax
from jax._src.lib import _jax
jax.config.update("jax_num_cpu_devices", 2)
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
address, index, *arguments = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from jaxvae.cli import main
sys.exit(main([*arguments, "--steps=3"]) or main([*arguments, "--steps=5"]))
"""


@pytest.mark.slow
def test_two_processes_train_and_resume_as_one_does(folder, tmp_path, capsys):
    options = ["--train=both", "--schedule=constant", "--learning-rate=1e-3", "--json"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = arguments(folder, tmp_path / "two", *options, "--mesh=batch=2,height=2")
    processes = [
        subprocess.Popen([sys.executable, "-c", JOIN, address, index, *command], stdout=subprocess.PIPE)
        for index in "01"
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert main(arguments(folder, tmp_path / "one", *options, "--steps=5")) == 0
    expected = json.loads(capsys.readouterr().out)
    assert expected["after"]["psnr"] > expected["before"]["psnr"] + 0.1
    for index, output in enumerate(outputs):
        result = json.loads(output.splitlines()[-1])
        assert (result["process"], result["after"]) == (index, pytest.approx(expected["after"], abs=1e-4))
    one, two = (weights(tmp_path / name / "model")["decoder.conv_out.weight"] for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-5)
    assert logged(tmp_path / "two")["train/loss"] == [1, 2, 3, 4, 5]
