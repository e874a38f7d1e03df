"""`jaxvae cache` replaces and deletes only its own earlier output for a source, and never mixes encoders unawares."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxvae
from jaxvae.files import atomic_write
from jaxvae.video import LatentDataset, LatentReader, write_latents, write_video
from tests.cli.test_cache import ONE_SIZE, tree
from tests.planning.models import random_model
from tests.video.clips import moving_pattern


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    jaxvae.save(jax.tree.map(lambda weight: 1.05 * weight, random_model("wan2.1")), folder)
    return folder


@pytest.fixture
def cache(run, model):
    """Runs the command into `out`, and gives its status, its facts and its messages."""

    def cache(folder, *options, model=model):
        outcome = run("cache", folder, "out", "--model", model, *ONE_SIZE, "--json", *options)
        return outcome.status, json.loads(outcome.out or "{}"), outcome.err

    return cache


def add(*names, frames=5, shift=0):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_video(name, np.roll(moving_pattern(frames, 16, 24), shift, axis=2), overwrite=True)


def test_a_second_folder_neither_replaces_nor_prunes_the_first_one_s_files(cache):
    add("cats/1.mkv", "cats/2.mkv")
    add("dogs/1.mkv", "dogs/3.mkv", shift=1)
    cache("cats")
    before = tree("out")
    shutil.rmtree("cats")
    status, facts, _ = cache("dogs", "--prune")
    assert (status, facts["written"], facts["pruned"], facts["kept"]) == (1, 1, 0, 2)
    assert "made from another folder" in facts["failed"]["1.mkv"] and tree("out").items() > before.items()
    status, facts, _ = cache("dogs", "--prune", "--adopt")
    assert (status, sorted(tree("out"))) == (0, ["1.mkv.safetensors", "3.mkv.safetensors"])


def test_another_file_of_the_same_name_size_and_time_is_not_taken_for_the_source(cache):
    for folder, level in [("cats", b"\0"), ("dogs", b"\1")]:
        Path(folder).mkdir()
        Path(folder, "1.pgm").write_bytes(b"P5 2 2 255\n" + 4 * level)
        os.utime(f"{folder}/1.pgm", (0, 0))
    assert (cache("cats")[0], cache("dogs")[0]) == (0, 1)


def test_a_folder_that_has_moved_keeps_its_files(cache):
    add("in/1.mkv", "in/2.mkv")
    cache("in")
    latents = load_file("out/1.mkv.safetensors")
    os.rename("in", "moved")
    assert cache("moved")[1]["current"] == 2
    np.testing.assert_equal(load_file("out/1.mkv.safetensors"), latents)
    add("moved/1.mkv", shift=1)
    os.remove("moved/2.mkv")
    status, facts, _ = cache("moved", "--prune")
    assert (status, facts["written"], facts["pruned"]) == (0, 1, 1)


def test_a_tile_size_that_is_now_read_otherwise_leaves_files_current(cache, saved):
    """Version 0.1.0 gave every bare AutoencoderKL a `sample_size` of 32, and the config is part of a stamp."""
    add("in/1.png", frames=1)
    for size, written in [(32, 1), (1024, 0)]:
        Path("config.json").write_text(json.dumps({"sample_size": size}))
        assert cache("in", "--config", "config.json", model=saved("sdxl"))[1]["written"] == written


def test_prune_deletes_only_the_files_of_sources_that_are_known_to_be_gone(cache):
    add(*(f"in/{name}.mkv" for name in ("good", "caption", "cut", "short", "mount/a", "gone", "folder/gone")))
    add("disk/a.mkv")
    os.symlink("../disk", "in/linked")
    cache("in")
    cache("in", "--format", "comfyui")
    shutil.copytree("out", "out/backup")
    shutil.copy("out/gone.mkv.safetensors", "out/gone.mkv.copy.safetensors")
    before = tree("out")
    Path("in/caption.txt").write_bytes("café".encode("cp1252"))
    os.truncate("in/cut.mkv", 900)
    add("in/short.mkv", frames=3)
    os.rename("disk", "unmounted")
    os.remove("in/mount/a.mkv")
    os.remove("in/gone.mkv")
    shutil.rmtree("in/folder")
    assert cache("in", "--prune")[1]["kept"] == 5
    assert {name for name, _ in before.items() ^ tree("out").items()} == {
        "gone.mkv.safetensors",
        "folder/gone.mkv.safetensors",
    }


def test_files_that_cache_did_not_write_and_drafts_in_use_are_left_alone(cache):
    add("in/1.mkv", "in/2.mkv", "in/3.mkv")
    Path("out").mkdir()
    Path("out/1.mkv.safetensors").write_text("notes under an odd name")
    write_latents("out/2.mkv.safetensors", np.zeros((1, 1, 2, 2, 4), "f4"), random_model("wan2.1"))
    before = tree("out")
    with atomic_write("out/other.mp4") as draft:
        status, facts, _ = cache("in", "--prune", "--adopt")
        assert draft.exists()
    assert (status, sorted(facts["failed"])) == (1, ["1.mkv", "2.mkv"]) and tree("out").items() > before.items()


def test_a_folder_is_not_left_with_two_encoders_unawares(cache, tuned):
    add("in/1.mkv", frames=10)
    add("more/2.mkv")
    cache("in", "--clips", "all")
    before = tree("out")
    status, _, message = cache("more", model=tuned)
    assert (status, tree("out")) == (1, before) and "another encoder" in message
    status, facts, message = cache("in", model=tuned)
    assert (status, facts["mixed"]) == (1, ["out/1.mkv.0001.safetensors"]) and "not one data set" in message
    with pytest.raises(ValueError, match="different encoders"):
        LatentDataset("out")
    assert (cache("in", "--prune", model=tuned)[0], len(LatentDataset("out"))) == (0, 1)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_random_sequences_of_runs_lose_nothing_and_mix_no_encoders(cache, model, tuned, seed):
    """The test keeps its own record of which source and which model each file came from."""
    random, names = np.random.default_rng(seed), ["a.mkv", "b.mkv", "sub/a.mkv"]
    sources, made = {}, {}  # A source's whole clips, or None if it is unreadable; a file's source and model.
    Path("out").mkdir()

    def pick(choices):
        return choices[random.integers(len(choices))]

    def change_a_source(step):
        path, action = Path(pick(["cats", "dogs"]), pick(names)), pick(["write"] * 4 + ["short", "spoil", "remove"])
        if action == "remove" and path in sources:
            path.unlink()
            del sources[path]
        elif action == "spoil" and path in sources:
            os.truncate(path, 500)
            sources[path] = None
        else:
            sources[path] = 0 if action == "short" else pick([1, 2])
            add(path, frames=5 * sources[path] + 2)
            path.with_suffix(".txt").write_text(f"{path} {step}")

    def add_another_file(step):
        name = pick(["b.mkv.0001.safetensors", f"{step}.safetensors", f"{step}.latent", f".jaxvae-{step}.partial/a"])
        if not Path("out", name).exists():
            Path("out", name).parent.mkdir(exist_ok=True)
            save_file({"weights": np.full(3, step)}, Path("out", name))

    def run_and_check():
        folder, encoder = pick(["cats", "dogs"]), pick([model] * 3 + [tuned])
        most, prune = pick([1, 2]), pick([[], ["--prune"]])
        before = tree("out")
        status, facts, _ = cache(folder, "--clips", most, *prune, model=encoder)
        after = tree("out")
        for name in before.keys() - after.keys():
            source, _ = made.pop(name)
            assert prune and source.parts[0] == folder
            assert source not in sources or (sources[source] and ".0001" in name and min(sources[source], most) == 1)
        for name in (name for name in after if after[name] != before.get(name)):
            source = Path(LatentReader(Path("out", name)).header.caption.split()[0])
            assert source.parts[0] == folder and (name not in before or made[name][0] == source)
            made[name] = source, encoder
        if status == 0:
            assert {encoder for _, encoder in made.values()} == {encoder}
            for path in (path for path in sources if path.parts[0] == folder and sources[path]):
                header = LatentReader(f"out/{path.relative_to(folder)}.safetensors").header
                assert header.caption == path.with_suffix(".txt").read_text()
        if len({encoder for _, encoder in made.values()}) > 1:
            with pytest.raises(ValueError, match="different encoders"):
                LatentDataset("out")
        elif made:
            assert len(list(LatentDataset("out"))) == len(made)
        return facts.get("written", 0)

    written = 0
    for step in range(0, 90 if seed else 45, 3):
        change_a_source(step)
        pick([change_a_source, change_a_source, add_another_file])(step + 1)
        written += run_and_check()
    assert written >= 3
