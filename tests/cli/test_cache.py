"""`jaxvae cache`."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import jaxvae
from jaxvae.video import Clip, LatentDataset, LatentReader, VideoReader, read_video, write_video
from jaxvae.video._read import Excerpt
from jaxvae.video.caching import _encoding
from jaxvae.video.caching._jobs import nearest_size
from tests import taehv_samples
from tests.planning.models import random_model
from tests.reference import assert_exact
from tests.video.clips import make_video, moving_pattern
from tests.video.test_write import room_for

ROOT = Path(__file__).parents[2]
ONE_SIZE = ["--size", "16x24", "--frames", 5, "--devices", 1]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def videos(count, frames=5):
    Path("in").mkdir()
    for index in range(count):
        write_video(f"in/{index}.mkv", np.roll(moving_pattern(frames, 16, 24), index, axis=2))


def assert_encodes(example, name, folder="in", **reading):
    """An example holds what the model gives for the clip that it names."""
    vae = random_model(name)
    x, _ = read_video(Path(folder, example["source"]), start=example["start"], frames=example["frames"], **reading)
    posterior = vae.encode(vae.pad(x[:, None] if vae.is_framewise else x[None]))
    for part in ("mean", "logvar"):
        assert_exact(example[part], getattr(posterior, part).reshape(example[part].shape))


def test_a_folder_as_people_have_it(run, model):
    for folder in ("in/été 2024/day 1", "in/.thumbnails", "in/empty"):
        Path(folder).mkdir(parents=True)
    make_video("in/Wide.MP4", moving_pattern(22, 30, 50), rate=20)
    make_video("in/été 2024/day 1/tall clip.v2.mov", moving_pattern(7, 44, 26), rate=10)
    make_video("in/short.mp4", moving_pattern(6, 16, 24), rate=30)
    write_video("in/Wide.JPG", moving_pattern(1, 33, 47))
    Path("in/Wide.txt").write_bytes("\ufeffun café\r\nsur deux lignes\r\n".encode())
    Path("in/été 2024/day 1/tall clip.v2.TXT").write_text("tall")
    for stray in ("._Wide.MP4", ".DS_Store", ".thumbnails/a.jpg", "Thumbs.db", "labels.json"):
        Path("in", stray).write_text("not a video")
    os.symlink("..", "in/empty/loop")

    options = ["--size", "16x24", "--size", "24x16", "--frames", 5, "--fps", 10, "--clips", "all", "--devices", 1]
    outcome = run("cache", "in", "out", "--model", model, *options)
    assert (outcome.status, outcome.err) == (0, "jaxvae: skipped: in/short.mp4 has 2 frames at 10 fps, of 5 needed\n")
    assert (
        "4 files written" in outcome.out and "1 too short and 0 failed" in outcome.out and "Ignored: 2" in outcome.out
    )
    examples = {
        str(path.relative_to("out")): x
        for path, x in zip(LatentDataset("out").paths, LatentDataset("out"), strict=True)
    }
    caption = "un café\nsur deux lignes"
    assert {name: (x["caption"], x["start"], x["frames"], x["height"]) for name, x in examples.items()} == {
        "Wide.JPG.safetensors": (caption, 0, 1, 16),
        "Wide.MP4.safetensors": (caption, 0, 5, 16),
        "Wide.MP4.0001.safetensors": (caption, 0.5, 5, 16),
        "été 2024/day 1/tall clip.v2.mov.safetensors": ("tall", 0, 5, 24),
    }
    for example in examples.values():
        assert_encodes(example, "wan2.1", size=(example["height"], example["width"]), fps=10)


def test_batches_over_devices_change_nothing_and_whole_videos_are_padded(facts, model):
    Path("in").mkdir()
    for index, frames in enumerate([11, 12, 13]):
        write_video(f"in/{index}.mkv", moving_pattern(frames, 13, 22)[::-1])
    result = facts("cache", "in", "out", "--model", model, "--mesh", "batch=2", "--save-dtype", "float32")
    assert (result["written"], result["mesh"]) == (3, {"batch": 2})
    for example in LatentDataset("out"):
        assert_encodes(example, "wan2.1")
    facts("decode", "out/0.mkv.safetensors", "again.mkv")
    assert np.shape(list(VideoReader("again.mkv"))) == (11, 13, 22, 3)


def test_a_model_for_pictures_takes_each_frame(facts, saved):
    videos(2, frames=3)
    facts("cache", "in", "out", "--model", saved("qwen-image"), "--frames", 2, "--devices", 1, "--batch", 2)
    for example in LatentDataset("out"):
        assert example["mean"].shape[0] == 2
        assert_encodes(example, "qwen-image")


@pytest.mark.parametrize("flags", [["--start", 0.04], ["--fps", 50], ["--clips", "all", "--frames", 1]])
def test_flags_for_videos_are_refused_if_there_are_only_pictures(refusal, facts, saved, flags):
    Path("in").mkdir()
    frames = [Image.fromarray(frame) for frame in moving_pattern(3, 16, 24)]
    for name in ("a.png", "b.jpg", "c.gif"):
        frames[0].save(f"in/{name}")
    Path("in/damaged.png").write_text("not a picture")
    command = ["cache", "in", "out", "--model", saved("flux.1"), "--devices", 1, *flags]
    assert f"{flags[0]} is for videos, and has no effect on in" in refusal(*command)
    Path("in/damaged.png").unlink()
    frames[0].save("in/animated.webp", save_all=True, append_images=frames[1:], duration=40, lossless=True)
    facts(*command)
    lengths = [example["frames"] for example in LatentDataset("out") if example["source"] == "animated.webp"]
    assert lengths == {"--start": [2], "--fps": [6], "--clips": [1, 1, 1]}[flags[0]]


@pytest.fixture
def short_segments(monkeypatch):
    """Cuts clips into the shortest segments, and lists the lengths that the model is given."""
    monkeypatch.setattr(_encoding, "_SEGMENT_FRAMES", 2)
    monkeypatch.setattr(_encoding, "_SHORT_FRAMES", 2)
    lengths, encode = [], _encoding.BatchEncoder.encode
    monkeypatch.setattr(
        _encoding.BatchEncoder, "encode", lambda self, s: lengths.append(s.stop - s.start) or encode(self, s)
    )
    return lengths


@pytest.mark.parametrize(
    ("name", "frames", "options", "lengths"),
    [
        ("wan2.1", 19, ["--chunk", 2, "--mesh", "batch=2"], [9, 8, 4]),
        ("qwen-image", 5, [], [2, 2, 1]),
        pytest.param("wan2.1", 19, ["--chunk", 1, "--mesh", "time=2,height=2"], [9, 8, 4], marks=pytest.mark.slow),
        pytest.param("cogvideox", 35, [], [17, 16, 8], marks=pytest.mark.slow),
        pytest.param("hunyuan-video-1.5", 20, [], [9, 8, 4], marks=pytest.mark.slow),
        pytest.param("ltx-video", 35, [], [17, 16, 4], marks=pytest.mark.slow),
        pytest.param("minimax-h3", 50, [], [22, 17, 17], marks=pytest.mark.slow),
        pytest.param("hunyuan-video", 35, [], [37], marks=pytest.mark.slow),
    ],
)
def test_a_long_clip_is_encoded_in_segments_to_the_same_latents(
    facts, saved, short_segments, name, frames, options, lengths
):
    videos(2 if "batch=2" in options else 1, frames)
    facts("cache", "in", "out", "--model", saved(name), *(options or ["--devices", 1]))
    assert short_segments == lengths
    for example in LatentDataset("out"):
        assert_encodes(example, name)


@pytest.mark.slow
def test_an_encoder_that_lags_behind_its_frames_is_flushed(facts, short_segments):
    videos(1, 35)
    vae = taehv_samples.narrow_model()
    jaxvae.save(vae, "tiny")
    facts("cache", "in", "out", "--model", "tiny", "--devices", 1)
    assert short_segments == [17, 16, 4]
    assert_exact(LatentDataset("out")[0]["mean"], vae.encode(vae.pad(read_video("in/0.mkv")[0][None])).mean[0])


@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_long_clip_that_stops_midway_spares_the_rest_of_its_batch(
    run, model, short_segments, monkeypatch, is_damaged
):
    def frames(excerpt, **options):
        yield from itertools.islice(read(excerpt, **options), 10 if excerpt.source.path.stem == "0" else None)
        if is_damaged and excerpt.source.path.stem == "0":
            raise ValueError("0.mkv is damaged")

    videos(2, 19)
    read = Excerpt.read
    monkeypatch.setattr(Excerpt, "read", frames)
    outcome = run("cache", "in", "out", "--model", model, "--chunk", 2, "--mesh", "batch=2")
    assert (outcome.status, outcome.err.count("\n")) == (is_damaged, is_damaged)
    assert [example["frames"] for example in LatentDataset("out")] == [10, 19][is_damaged:]
    assert len(os.listdir("out")) == 2 - is_damaged
    for example in LatentDataset("out"):
        assert_encodes(example, "wan2.1")


def test_a_caption_may_have_the_source_s_whole_name(facts, model):
    videos(3)
    for name in ("0.mkv.txt", "1.mkv.TXT", "1.txt", "2.txt.txt"):
        Path("in", name).write_text(name)
    assert facts("cache", "in", "out", "--model", model, *ONE_SIZE)["ignored"] == 2
    assert [example["caption"] for example in LatentDataset("out")] == ["0.mkv.txt", "1.mkv.TXT", ""]


def test_a_second_run_does_only_what_is_missing_or_changed(facts, run, model):
    def counts(*more, model=model):
        result = facts("cache", "in", "out", "--model", model, *ONE_SIZE, "--clips", 2, *more)
        return result["written"], result["current"]

    videos(4, frames=10)
    assert counts() == (8, 0)
    first = tree("out")
    assert counts(model=shutil.copytree(model, "moved")) == (0, 8)
    os.remove("out/0.mkv.0001.safetensors")
    os.truncate("out/1.mkv.safetensors", 700)
    assert counts() == (2, 6)
    assert tree("out") == first

    Path("in/0.txt").write_text("a new caption")
    write_video("in/1.mkv", moving_pattern(7, 16, 24))
    os.remove("in/2.mkv")
    assert "no source gives 3 of the files" in run("cache", "in", "out", "--model", model, *ONE_SIZE, "--clips", 2).err
    assert (counts("--prune"), len(tree("out"))) == ((0, 5), 5)
    assert LatentReader("out/0.mkv.safetensors").header.caption == "a new caption"

    assert counts("--save-dtype", "bfloat16") == (5, 0)
    tuned = jaxvae.load(model)
    tuned.encoder.conv_in.bias[...] += 1
    jaxvae.save(tuned, "tuned")
    assert counts("--save-dtype", "bfloat16", model="tuned") == (5, 0)


def test_bad_files_are_named_and_skipped(run, model):
    videos(4)
    os.truncate("in/0.mkv", 900)
    Path("in/1.txt").write_text("café", encoding="utf-16")
    Path("in/empty.mp4").touch()
    os.symlink("nowhere", "in/gone.mp4")
    Path("out").mkdir()
    save_file({"weights": np.ones(3)}, "out/2.mkv.safetensors")
    theirs = Path("out/2.mkv.safetensors").read_bytes()
    outcome = run("cache", "in", "out", "--model", model, *ONE_SIZE, "--json", "--prune")
    reasons = {
        "0.mkv": "truncated",
        "1.mkv": "1.txt is not UTF-8",
        "2.mkv": "did not write",
        "empty.mp4": "is empty",
        "gone.mp4": "No such file",
    }
    failed = json.loads(outcome.out)["failed"]
    assert (outcome.status, failed.keys(), outcome.err.count("\n")) == (1, reasons.keys(), 5)
    assert all(reason in failed[name] and failed[name] in outcome.err for name, reason in reasons.items())
    assert (
        tree("out").keys() == {"2.mkv.safetensors", "3.mkv.safetensors"} and tree("out")["2.mkv.safetensors"] == theirs
    )


def test_a_file_that_fails_while_it_is_read_spares_the_rest_of_its_batch(run, model):
    videos(1)
    make_video("in/1.mov", moving_pattern(5, 16, 24), codec="png", pix_fmt="rgb24")
    data = Path("in/1.mov").read_bytes()
    Path("in/1.mov").write_bytes(b"\0PNG".join(data.rsplit(b"\x89PNG", 1)))
    outcome = run("cache", "in", "out", "--model", model, *ONE_SIZE, "--batch", 2)
    assert outcome.status == 1 and "1.mov cannot be decoded" in outcome.err
    (example,) = LatentDataset("out")
    assert_encodes(example, "wan2.1")


def test_a_full_disk_ends_the_run(run, model):
    videos(3)
    with room_for(900):
        outcome = run("cache", "in", "out", "--model", model, *ONE_SIZE)
    assert (outcome.status, outcome.err, tree("out")) == (1, "jaxvae: out/0.mkv.safetensors: File too large\n", {})


def test_a_terminal_gets_a_bar(run, model, monkeypatch):
    videos(2)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/2 [" in run("cache", "in", "out", "--model", model, *ONE_SIZE).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "out", "--frames", 6], "the next is 9"),
        (["in", "out", "--size", "15x24"], "such as 16x24"),
        (["in", "out", "--clips", "all"], "give --frames too"),
        (["in", "out", "--clips", "0"], "--clips 0"),
        (["in", "out", "--save-dtype", "int8"], "'int8'"),
        (["in/0.mkv", "out"], "takes a folder"),
        (["gone", "out"], "No such file"),
        (["in", "in/0.mkv"], "File exists"),
    ],
)
def test_mistakes_are_named(refusal, model, arguments, message):
    videos(1)
    assert message in refusal("cache", *arguments, "--model", model)


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [(2160, 3840, (720, 1280)), (360, 640, (480, 832)), (3840, 2160, (832, 480)), (300, 320, (1024, 1024))],
)
def test_the_nearest_size_has_the_nearest_shape_and_then_area(height, width, expected):
    assert nearest_size(Clip(height, width), ((480, 832), (720, 1280), (832, 480), (1024, 1024))) == expected


def start(script, *arguments):
    """Runs some code and then `jaxvae cache`, in a process of its own."""
    code = f"import sys, jax, jaxvae.cli\n{script}\nsys.exit(jaxvae.cli.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "cache", *map(str, arguments), "--json"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


KILLED_AT_THE_SIXTH_FILE = """
import itertools, os, signal
jax.config.update("jax_num_cpu_devices", 8)  # As in this process: the number of threads decides the last bit.
replace, count = os.replace, itertools.count(1)
os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(count) == 6 else replace(*paths)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_files(facts, model):
    videos(6, frames=10)
    arguments = ["--model", model, *ONE_SIZE, "--clips", "all"]
    with start(KILLED_AT_THE_SIXTH_FILE, "in", "out", *arguments) as process:
        assert process.wait(600) == -9
    assert len(LatentDataset("out")) == 5 and len(tree("out")) == 6
    result = facts("cache", "in", "out", *arguments)
    assert (result["written"], result["current"]) == (7, 5)
    facts("cache", "in", "whole", *arguments)
    assert tree("out") == tree("whole")


@pytest.mark.slow
def test_two_processes_share_the_list(facts, model):
    videos(5)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    join = "jax.config.update('jax_num_cpu_devices', 2); jax.distributed.initialize({!r}, 2, {})"
    processes = [start(join.format(address, index), "in", "out", "--model", model, *ONE_SIZE[:4]) for index in range(2)]
    try:
        results = [json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [(result["written"], result["mesh"]) for result in results] == [(3, {"batch": 2}), (2, {"batch": 2})]
    for example in LatentDataset("out"):
        assert_encodes(example, "wan2.1")
    assert facts("cache", "in", "out", "--model", model, *ONE_SIZE)["current"] == 5
