import functools
import os
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxvae
from jaxvae.cli._options import LoadOptions, RunOptions
from jaxvae.cli._setup import load_model, make_runner
from jaxvae.video import Clip, VideoReader, read_video, write_video
from tests.planning.models import random_model
from tests.reference import assert_exact
from tests.video.clips import add_tones, largest_difference, make_video, moving_pattern, pitches


def read(path):
    return np.stack(list(VideoReader(path)))


@functools.cache
def in_one_call(name, path):
    """The latents and 8-bit frames that the Python interface gives for a whole clip."""
    vae, x = random_model(name), read(path) / np.float32(127.5) - 1
    batch = x[:, None] if name == "qwen-image" else x[None] if vae.is_video else x
    z = vae.encode(vae.pad(batch)).mean
    y = np.asarray(vae.decode(z))
    y = y.reshape(-1, *y.shape[-3:])[: len(x), : x.shape[1], : x.shape[2]]
    assert (np.abs(y) >= 1).mean() < 0.5 and np.abs(np.diff(y, axis=0)).max() > 0.05
    return z, (y.clip(-1, 1) + 1) * 127.5


def assert_rounded(frames, levels):
    assert largest_difference(frames, levels) < 0.53


def test_roundtrip_keeps_size_length_and_rate(run, clip, model):
    outcome = run("roundtrip", clip, "ü 1:2 %d.mp4", "--model", model)
    assert (outcome.status, outcome.err) == (0, "")
    assert "PSNR: " in outcome.out and "Time: " in outcome.out
    assert VideoReader("ü 1:2 %d.mp4").clip == Clip(13, 22, Fraction(30000, 1001))
    assert read("ü 1:2 %d.mp4").shape == (11, 13, 22, 3)


def test_roundtrip_gives_the_model_s_frames_and_their_psnr(facts, clip, model):
    result = facts("roundtrip", clip, "out.mkv", "--model", model)
    assert_rounded(read("out.mkv"), in_one_call("wan2.1", clip)[1])
    error = np.mean((read("out.mkv") - read(clip).astype(float)) ** 2)
    assert result["psnr"] == pytest.approx(10 * np.log10(255**2 / error))
    assert (result["frames"], result["rate"], result["dtype"]) == (11, "30000/1001", "float32")
    assert result["mode"] == {"encode": "streamed", "decode": "streamed"}


def test_encode_then_decode_restores_the_clip(facts, clip, model):
    z, frames = in_one_call("wan2.1", clip)
    assert facts("encode", clip, "z.safetensors", "--model", model)["latent_shape"] == list(z.shape)
    assert_exact(load_file("z.safetensors")["latents"], z)
    facts("decode", "z.safetensors", "out.mkv")
    assert_rounded(read("out.mkv"), frames)
    assert VideoReader("out.mkv").clip == VideoReader(clip).clip


@pytest.mark.parametrize("name", ["z.safetensors", "z.latent"])
def test_latents_are_decoded_only_by_a_model_with_their_encoder(run, facts, refusal, clip, model, name):
    facts("encode", clip, name, "--model", model)
    for half in ("decoder", "encoder"):
        vae = jaxvae.load(model, dtype="bfloat16")
        getattr(vae, half).conv_in.kernel[...] *= 2
        jaxvae.save(vae, half)
    outcome = run("decode", name, "out.mkv", "--model", "decoder")
    assert (outcome.status, outcome.err) == (0, "")
    assert "--any-encoder" in refusal("decode", name, "out.mkv", "--model", "encoder")
    facts("decode", name, "out.mkv", "--model", "encoder", "--any-encoder")


def test_folders_and_images_go_in_and_come_out(facts, clip, model):
    frames = in_one_call("wan2.1", clip)[1]
    write_video("in", read(clip))
    assert facts("encode", "in", "z", "--model", model, "--rate", "12.5")["rate"] == "25/2"
    assert facts("decode", "z", "out")["rate"] == "25/2"
    assert_rounded(read("out"), frames)
    facts("roundtrip", "in/000000.png", "one.png", "--model", model)
    assert_rounded(read("one.png"), frames[:1])


@pytest.mark.parametrize("frames", [2, 4, 5, 6, 9])
def test_every_length_comes_back_with_nothing_new_to_compile(facts, clip, model, frames):
    facts("roundtrip", clip, "out.mkv", "--model", model)
    write_video("in.mkv", moving_pattern(frames**2, 13, 22))
    result = facts("roundtrip", "in.mkv", "out.mkv", "--model", model, "--overwrite")
    assert (result["frames"], len(read("out.mkv")), result["compilations"]) == (frames**2, frames**2, 0)


def test_a_stream_reads_only_a_little_ahead_of_what_it_writes(model):
    loaded = load_model(str(model), LoadOptions(), RunOptions())
    runner, taken = make_runner(loaded, RunOptions(), 201, Clip(13, 22)), []
    source = (taken.append(None) or frame for frame in moving_pattern(201, 13, 22))
    leads = [len(taken) - index for index, _ in enumerate(runner.decode(runner.encode(source)))]
    assert len(leads) == 201
    assert max(leads) <= 20


def test_a_mesh_and_a_chunk_that_does_not_divide_change_nothing(facts, clip, model):
    z, frames = in_one_call("wan2.1", clip)
    facts("encode", clip, "z", "--model", model, "--chunk", 2)
    assert_exact(load_file("z")["latents"], z)
    result = facts("decode", "z", "out.mkv", "--mesh", "height=2,width=2", "--chunk", 2)
    assert result["mesh"] == {"height": 2, "width": 2}
    assert_rounded(read("out.mkv"), frames)
    write_video("long.mkv", moving_pattern(40, 13, 22))
    facts("encode", "long.mkv", "z", "--model", model, "--chunk", 2, "--overwrite")
    assert facts("decode", "z", "out.mkv", "--mesh", "height=2,width=2", "--chunk", 2)["compilations"] == 0


def test_a_terminal_gets_a_progress_bar(run, clip, model, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    outcome = run("roundtrip", clip, "out.mp4", "--model", model)
    assert "roundtrip (compiling)" in outcome.err and "/11 [" in outcome.err


@pytest.mark.slow
def test_a_budget_chooses_the_chunk_and_a_time_mesh_changes_nothing(facts, clip, model):
    result = facts("encode", clip, "z", "--model", model, "--memory", "1GiB", "--mesh", "time=2")
    assert (result["chunk"], result["mesh"]) == ({"encode": 1}, {"time": 2})
    assert_exact(load_file("z")["latents"], in_one_call("wan2.1", clip)[0])


@pytest.mark.slow
def test_a_decoder_that_looks_ahead_is_flushed(facts, saved, tmp_path):
    needs = random_model("ltx-video").spec.decoding.first
    # A first step, a whole one of 8 latent frames, and a last of 3.
    write_video("in.mkv", moving_pattern(4 * (needs + 8 + 3 - 1), 7, 13))
    facts("roundtrip", "in.mkv", "out.mkv", "--model", saved("ltx-video"))
    assert_rounded(read("out.mkv"), in_one_call("ltx-video", tmp_path / "in.mkv")[1])


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("qwen-image", "frame by frame", ["--chunk", 3]),
        pytest.param("flux.1", "frame by frame", ["--mesh", "batch=2"], marks=pytest.mark.slow),
        pytest.param("hunyuan-video", "whole", [], marks=pytest.mark.slow),
        pytest.param("hunyuan-video-1.5", "streamed", ["--chunk", 2], marks=pytest.mark.slow),
        pytest.param("cogvideox", "streamed", [], marks=pytest.mark.slow),
    ],
)
def test_each_way_through_a_model_matches_one_call(facts, clip, saved, name, mode, options):
    z, frames = in_one_call(name, clip)
    facts("encode", clip, "z", "--model", saved(name), *options)
    assert_exact(load_file("z")["latents"], z)
    assert facts("decode", "z", "out.mkv", *options)["mode"] == {"decode": mode}
    assert_rounded(read("out.mkv"), frames)
    assert sorted(os.listdir()) == ["out.mkv", "z"]


def test_a_part_of_a_clip_comes_back_with_its_sound(run, facts, model):
    make_video("in.mp4", moving_pattern(20, 26, 50), rate=10, prepare=add_tones)
    part = ["--start", 0.7, "--frames", 11, "--fps", 20, "--size", "13x22", "--model", model]
    facts("roundtrip", "in.mp4", "out.mkv", *part)
    write_video("part.mkv", list(VideoReader("in.mp4", start=0.7, frames=11, fps=20, size=(13, 22))))
    assert_rounded(read("out.mkv"), in_one_call("wan2.1", Path("part.mkv").resolve())[1])
    assert (VideoReader("out.mkv").clip.rate, pitches("out.mkv")) == (20, [440] * 3 + [1320] * 2)
    for command, target in [("roundtrip", "out.gif"), ("encode", "z")]:
        assert run(command, "in.mp4", target, *part).err.startswith("jaxvae: note: the audio is dropped")
    assert "ended after 26 of the 99 frames" in run("encode", "in.mp4", "z", *part, "--frames", 99).err


@pytest.mark.slow
def test_a_model_with_four_channels_keeps_alpha(run, facts):
    config = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "dim_mult": [1], "temperal_downsample": []}
    vae = jaxvae.models.build({**config, "num_res_blocks": 1, "in_channels": 4, "out_channels": 4}, rngs=nnx.Rngs(0))
    jaxvae.save(vae, "rgba")
    os.mkdir("in")
    write_video("in/a.png", np.random.default_rng(0).integers(0, 256, (1, 6, 8, 4), np.uint8))
    z = vae.encode(read_video("in/a.png", alpha=True)[0][None]).mean
    expected = (np.asarray(vae.decode(z))[0] + 1) * 127.5
    assert expected[..., 3].std() > 10
    facts("roundtrip", "in/a.png", "out.png", "--model", "rgba")
    facts("cache", "in", "cached", "--model", "rgba", "--devices", 1)
    facts("decode", "cached/a.png.safetensors", "out.mkv")
    for name in ("out.png", "out.mkv"):
        assert_rounded(list(VideoReader(name, alpha=True)), expected)
    assert "alpha is put on white" in run("decode", "cached/a.png.safetensors", "out.jpg").err
