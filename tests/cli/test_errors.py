"""Every refusal is one line, a non-zero status, and no change to any file; the `refusal` fixture checks all three."""

import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxvae
from jaxvae.cli import _runner, _setup
from jaxvae.cli._options import LoadOptions, RunOptions
from jaxvae.cli._setup import load_model
from jaxvae.compilation.target import Target
from jaxvae.video import write_video
from tests import reference
from tests.planning.models import random_model
from tests.video.clips import moving_pattern
from tests.video.test_latents import VERSION_1, edited
from tests.video.test_write import room_for


@pytest.mark.parametrize("command", ["roundtrip", "encode", "decode"])
def test_bad_files_are_refused_before_any_model_is_loaded(refusal, clip, command):
    Path("empty").touch()
    Path("text").write_text("Some words.\n" * 100)
    Path("cut").write_bytes((VERSION_1 if command == "decode" else clip).read_bytes()[:-100])
    for name, reason in [
        ("empty", "is empty"),
        ("text", "is not a"),
        ("cut", "is truncated"),
        ("gone", "No such file"),
    ]:
        line = refusal(command, name, "out", "--model", "./no-model")
        assert line.startswith(f"jaxvae: {name}") and reason in line


@pytest.mark.parametrize("command", ["roundtrip", "encode", "decode"])
def test_writing_over_the_input_is_refused(refusal, clip, model, command):
    shutil.copy(VERSION_1 if command == "decode" else clip, "in.mp4")
    os.symlink("in.mp4", "link.mp4")
    for target in ("in.mp4", "./link.mp4"):
        assert "would overwrite the input" in refusal(command, "in.mp4", target, "--model", model)


def test_writing_over_the_model_is_refused(refusal, clip, model, monkeypatch):
    shutil.copytree(model, "pipeline/vae")
    weights = "pipeline/vae/diffusion_pytorch_model.safetensors"
    assert "would overwrite the input" in refusal("encode", clip, "pipeline/vae/config.json", "--model", "pipeline")
    for source in ("pipeline", "pipeline/vae", weights):
        assert "would overwrite the input" in refusal("encode", clip, weights, "--model", source)
        assert "would overwrite the input" in refusal("convert", source, "pipeline/vae", "--overwrite")
    monkeypatch.setenv("HOME", os.getcwd())
    assert "would overwrite the input" in refusal("convert", "pipeline", "~/pipeline/vae", "--overwrite")


def test_no_command_writes_over_a_file_that_it_reads_under_another_name(refusal, clip, model):
    shutil.copytree(model, "m")
    Path("settings").mkdir()
    os.rename("m/config.json", "settings/config.json")
    os.rename("m/diffusion_pytorch_model.safetensors", "m/vae.safetensors")
    os.symlink("m/vae.safetensors", "link.mp4")
    write_video("frames", moving_pattern(1, 13, 22))
    for arguments in [
        ("encode", clip, "m/vae.safetensors", "--model", "m"),
        ("encode", clip, "settings/config.json", "--model", "m", "--config", "settings/config.json"),
        ("roundtrip", clip, "link.mp4", "--model", "m"),
        ("roundtrip", "frames", "frames/000000.png", "--model", "m"),
        ("decode", VERSION_1, "link.mp4", "--model", "m"),
        ("convert", "m", "settings", "--config", "settings/config.json", "--overwrite"),
    ]:
        assert "would overwrite the input" in refusal(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.png"], "only one frame"),
        (["out.txt"], "end the name with one of"),
        (["missing/out.mp4"], "No such folder"),
        (["out.mp4", "--mesh", "rows=2"], "--mesh rows=2 is not valid"),
        (["out.mp4", "--mesh", "height=0"], "is not valid"),
        (["out.mp4", "--mesh", "height=2,height=2"], "each once"),
        (["out.mp4", "--mesh", "height=1000"], "needs 1000 devices"),
        (["out.mp4", "--mesh", "batch=2"], "cannot split batch"),
        (["out.mp4", "--mesh", "height=2", "--devices", "3"], "takes 2 devices, not 3"),
        (["out.mp4", "--dtype", "int8"], "dtype='int8'"),
        (["out.mp4", "--memory", "plenty"], "not an amount of memory"),
        (["out.mp4", "--rate", "1/0"], "not a frame rate"),
        (["out.mp4", "--fps", "0"], "--fps 0 is not a frame rate"),
        (["out.mp4", "--size", "480p"], "--size 480p is not a size"),
        (["out.mp4", "--size", "8x20000"], "over the limit"),
        (["out.mp4", "--start", "9"], "no frame from 9 s on"),
        (["out.mp4", "--start", "inf"], "start=inf"),
        (["out.mp4", "--rate", "nan"], "not a frame rate"),
        (["out.mp4", "--implementation", "mosaic_gpu"], "mosaic_gpu"),
        (["out.mp4", "--timestep", "0.05"], "takes none"),
    ],
)
def test_bad_options_are_named(refusal, clip, model, arguments, message):
    assert message in refusal("roundtrip", clip, *arguments, "--model", model)


def test_latents_are_not_written_over_a_video(refusal, clip, model):
    assert "use .safetensors" in refusal("encode", clip, "out.mp4", "--model", model)


@pytest.mark.parametrize(
    ("name", "format"),
    [("z.pt", None), ("z.npy", None), ("z.latent", "jaxvae"), ("z.latent", "musubi"), ("z.safetensors", "comfyui")],
)
def test_a_latent_file_s_suffix_and_contents_agree(refusal, clip, model, name, format):
    line = refusal("encode", clip, name, "--model", model, *(["--format", format] if format else []))
    assert ("end the name with .latent" if format == "comfyui" else "use .safetensors") in line


def test_encode_does_not_replace_weights_or_another_tool_s_latents(refusal, clip, model):
    shutil.copy(model / "diffusion_pytorch_model.safetensors", "tuned.safetensors")
    save_file({"latent_tensor": np.zeros((1, 4, 2, 2), np.float32)}, "theirs.latent")
    for name in ("tuned.safetensors", "theirs.latent"):
        assert f"{name} exists, and is not an earlier output" in refusal("encode", clip, name, "--model", model)


@pytest.mark.parametrize(
    ("command", "target"), [("encode", "z"), ("encode", "z.latent"), ("roundtrip", "out.mp4"), ("decode", "out.mp4")]
)
def test_an_output_is_replaced_only_from_the_same_input_or_on_request(facts, refusal, clip, model, command, target):
    if command == "decode":
        facts("encode", clip, "first", "--model", model)
    else:
        shutil.copy(clip, "first")
    shutil.copy("first", "second")
    facts(command, "first", target, "--model", model)
    facts(command, Path("first").resolve(), target, "--model", model)
    assert "--overwrite" in refusal(command, "second", target, "--model", model)
    facts(command, "second", target, "--model", model, "--overwrite")
    assert "--overwrite" in refusal(command, "first", target, "--model", model)


def test_the_demo_does_not_replace_a_video(refusal, clip):
    shutil.copy(clip, "jaxvae-demo.mp4")
    assert "--overwrite" in refusal("demo")


def test_an_option_that_would_have_no_effect_is_refused(refusal, clip, saved):
    Path("in").mkdir()
    shutil.copy(clip, "in")
    for name, arguments in [
        ("ltx-video", ["encode", clip, "z", "--timestep", 0.05]),
        ("ltx-video", ["plan", "9x16x16", "--only", "encode", "--timestep", 0.05]),
        ("cogvideox", ["roundtrip", clip, "out.mp4", "--chunk", 2]),
        ("cogvideox", ["cache", "in", "out", "--chunk", 2]),
        ("hunyuan-video", ["encode", clip, "z", "--chunk", 2]),
        ("qwen-image", ["cache", "in", "out", "--chunk", 2]),
        ("wan2.1", ["roundtrip", clip, "frames", "--rate", 5]),
        ("wan2.1", ["decode", VERSION_1, "frames", "--rate", 5]),
    ]:
        line = refusal(*arguments, "--model", saved(name))
        assert line.startswith(f"jaxvae: {arguments[-2]} ") and "no effect" in line


def test_latents_of_another_model_are_refused(refusal, saved):
    assert "holds wan2.1 latents" in refusal("decode", VERSION_1, "out.mp4", "--model", saved("qwen-image"))
    assert "of shape (1, 3, 2, 3, 16)" in refusal("decode", VERSION_1, "out.mp4", "--model", saved("wan2.1"))


def test_a_recorded_model_that_has_moved_asks_for_its_new_place(refusal):
    edited(Path("z"), model="./moved")
    assert "z was encoded by ./moved, which is not here; name it with --model" in refusal("decode", "z", "out.mp4")


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_nan_is_an_error_and_not_a_black_video(refusal, clip, half):
    vae = jax.tree.map(np.array, random_model("wan2.1"))
    jax.tree.leaves(getattr(vae, half))[0][...] = np.nan
    jaxvae.save(vae, "broken")
    assert f"{half} gave NaN" in refusal("roundtrip", clip, "out.mp4", "--model", "broken")


def test_a_budget_that_is_too_small_says_what_is_needed(refusal, clip, model):
    line = refusal("encode", clip, "z", "--model", model, "--memory", "1KiB")
    assert "KiB on each device, and there is room for 1.0 KiB" in line and "--tiles" in line


def test_work_that_would_exhaust_the_host_is_refused_first(refusal, model, monkeypatch):
    write_video("a.png", moving_pattern(1, 13, 22))
    monkeypatch.setattr(_setup, "capacity", lambda devices: 2048)
    assert "there is room for 2.0 KiB" in refusal("roundtrip", "a.png", "b.png", "--model", model)


def fail_after_some_frames(monkeypatch, fail):
    convert, calls = _runner._checked_uint8, iter(range(100))
    monkeypatch.setattr(_runner, "_checked_uint8", lambda x: fail() if next(calls) == 3 else convert(x))


def test_running_out_of_memory_says_what_to_change(refusal, clip, model, monkeypatch):
    fail_after_some_frames(monkeypatch, lambda: jax.numpy.zeros((2**25, 2**25), "uint8").block_until_ready())
    assert "out of memory. To take less memory, try --chunk 1" in refusal(
        "roundtrip", clip, "out.mp4", "--model", model
    )


@pytest.mark.parametrize("command", ["roundtrip", "encode"])
def test_a_full_disk_keeps_the_old_output(run, clip, model, command):
    target = Path("out.mp4" if command == "roundtrip" else "z")
    target.write_text("precious")
    with room_for(1000):
        outcome = run(command, clip, target, "--model", model, "--overwrite")
    assert outcome == (1, "", f"jaxvae: {target}: File too large\n")
    assert (os.listdir(), target.read_text()) == ([target.name], "precious")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_old_output(run, clip, model, monkeypatch, number):
    Path("out.mp4").write_text("precious")
    fail_after_some_frames(monkeypatch, lambda: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        outcome = run("roundtrip", clip, "out.mp4", "--model", model, "--overwrite")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (outcome.status, outcome.out, outcome.err.strip()) == (128 + number, "", "")
    assert (os.listdir(), Path("out.mp4").read_text()) == (["out.mp4"], "precious")


def test_a_mistake_in_the_arguments_has_its_own_status(run):
    assert run("roundtrip", "only-one.mp4").status == 2
    assert run("--help").status == 0


@pytest.mark.parametrize(
    ("target", "name", "dtype", "precision"),
    [
        (Target("cpu"), "wan2.1", "float32", None),
        (Target("tpu"), "wan2.1", "bfloat16", None),
        (Target("gpu", (9, 0)), "wan2.1", "float16", None),
        (Target("gpu", (7, 5)), "wan2.1", "float16", None),
        (Target("gpu", (9, 0)), "sdxl", "float16", None),
        (Target("gpu", (7, 5)), "flux.1", "float16", None),
        (Target("gpu", (9, 0)), "minimax-h3", "bfloat16", None),
        (Target("tpu"), "sdxl", "float32", "high"),
    ],
)
def test_the_default_precision_is_the_fastest_that_the_model_is_right_in(
    monkeypatch, tmp_path, target, name, dtype, precision
):
    jaxvae.save(reference.random_model(name), tmp_path / "model")
    monkeypatch.setattr("jaxvae.runtime.options.default_target", lambda: target)
    vae = load_model(str(tmp_path / "model"), LoadOptions(), RunOptions()).vae
    assert (vae.dtype, vae.precision) == (dtype, precision)
