"""What version 0.1.0 promised still holds. `released.py` wrote the data with that version; never write it anew."""

import inspect
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxvae
import jaxvae.cli
import jaxvae.video
from jaxvae.video import fingerprint
from tests import released
from tests.reference import assert_exact
from tests.released import DATA

INTERFACE, FLAGS, VARIABLES = (
    json.loads((DATA / f"{name}.json").read_text()) for name in ("interface", "flags", "variables")
)


def breaks(then, now):
    """How a call that was valid for the parameters `then` could fail, or mean something else, with those of `now`."""
    by_position = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (then, now)]
    if by_position[1][: len(by_position[0])] != by_position[0]:
        yield f"the positional arguments were {by_position[0]}"
    defaults = [{name: default for name, kind, default in each if not kind.startswith("VAR")} for each in (then, now)]
    for name, default in defaults[0].items():
        if name not in defaults[1] or default not in ("required", defaults[1][name]):
            yield f"{name} was {default}"
    kinds = [{kind for _, kind, _ in each} for each in (then, now)]
    passed_on = {"rngs"} if "VAR_KEYWORD" in kinds[0] else set()  # It was required then too, among `**options`.
    new = defaults[1].keys() - defaults[0].keys() - passed_on
    yield from (f"{name} is new and required" for name in new if defaults[1][name] == "required")
    if "VAR_POSITIONAL" in kinds[0] - kinds[1]:
        yield "it took any number of arguments"


def test_public_names_and_their_arguments():
    found = {name: released.resolve(name) for name in INTERFACE}
    faults = {name: list(breaks(then, released.parameters(found[name]))) for name, then in INTERFACE.items() if then}
    assert {name: fault for name, fault in faults.items() if fault} == {}


@pytest.mark.parametrize("now", [lambda b, a, c=1: 0, lambda a, b, c=2: 0, lambda a, b: 0, lambda a, b, c=1, *, d: 0])
def test_breaks_are_found(now):
    then = released.parameters(lambda a, b, *, c=1: 0)
    assert list(breaks(then, released.parameters(now)))
    assert not list(breaks(then, released.parameters(lambda a, b=0, c=1, d=None: 0)))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    assert set(FLAGS[command]) - set(released.flags(command)) == set()


@pytest.mark.parametrize("name", VARIABLES)
def test_parameter_paths(name):
    config, variables = VARIABLES[name]
    assert released.variables(config) == variables


def test_a_saved_model_and_its_latent_file():
    expected, vae = np.load(DATA / "expected.npz"), jaxvae.load(DATA / "model")
    latents = np.stack(list(jaxvae.video.LatentReader(DATA / "clip.latent")))
    np.testing.assert_array_equal(latents, expected["latents"])
    options = dict.fromkeys(("mesh", "split", "chunk", "implementation", "precision", "timestep", "max_frames"))
    for method in (vae.encode, vae.encode_step, vae.decode_step):
        inspect.signature(method).bind(latents, remat=False, **options)
    assert_exact(vae.decode(latents[None], remat=False, **options), expected["pixels"])
    assert_exact(vae.normalize(latents[None]), expected["normalized"])
    facts = (vae.family, vae.config.z_dim, vae.dtype, vae.precision, vae.is_video, vae.time_ratio, vae.space_ratio)
    assert (*facts, vae.latent_channels, vae.pixel_channels) == ("wan2.1", 2, np.float32, None, True, 2, 2, 2, 3)


def test_the_command_decodes_that_latent_file(tmp_path):
    arguments = ["decode", DATA / "clip.latent", tmp_path / "frames", "--model", DATA / "model"]
    assert jaxvae.cli.main(list(map(str, arguments))) == 0
    frames, _ = jaxvae.video.read_video(tmp_path / "frames")
    np.testing.assert_allclose(frames, np.load(DATA / "expected.npz")["pixels"][0, :4], atol=1.01 / 255)


@pytest.fixture
def old_cache(tmp_path, monkeypatch, capfd):
    """Runs `cache` again on the folders that version 0.1.0 wrote with these options, from sources of this time."""
    shutil.copytree(DATA, tmp_path / "data")
    monkeypatch.chdir(tmp_path / "data" / "cache")
    for path in Path("videos").iterdir():
        os.utime(path, (1e9, 1e9))

    def cache(format, *more):
        command = f"cache videos {format} --model ../model --dtype float32 --devices 1 --format {format} --json"
        status = jaxvae.cli.main([*command.split(), *more])
        facts = json.loads(capfd.readouterr().out)
        return status, facts["written"], facts["current"], list(facts["failed"])

    return cache


@pytest.mark.parametrize(("format", "suffix"), [("jaxvae", "safetensors"), ("comfyui", "latent")])
def test_a_cache_opens_and_is_recognised(old_cache, format, suffix):
    """That version missed the caption `b.png.txt`, and read `clear.png` as black, so those two are made again."""
    assert [example["caption"] for example in jaxvae.video.LatentDataset("jaxvae")] == ["noise", "", ""]
    tensors = load_file(f"{format}/a.mkv.{suffix}")
    assert old_cache(format) == (0, 2, 1, [])
    np.testing.assert_equal(load_file(f"{format}/a.mkv.{suffix}"), tensors)
    assert old_cache(format) == (0, 0, 3, [])
    os.utime("videos/a.mkv")
    assert old_cache(format) == (0, 1, 2, [])


def test_an_old_file_that_matches_no_source_is_replaced_only_on_request(old_cache):
    os.utime("videos/a.mkv")
    assert old_cache("jaxvae", "--prune") == (1, 2, 0, ["a.mkv"])
    assert len(jaxvae.video.LatentDataset("jaxvae")) == 3
    assert old_cache("jaxvae", "--adopt") == (0, 1, 2, [])


def test_the_fingerprint_that_latent_files_store_stays_the_same():
    assert fingerprint(jaxvae.load(DATA / "model")) == (
        "12d75fe2198006d61802ac0cda169326 RPuE/Ff90/vr+/L9NvrS+kX77P74/vj+/f7+/v7+Av8P/xb/F/8x+0X7mPrq+t37hfr"
        "M+979C/7g++P78fv1+6350Pty+8v7e/rh+uX6//o="
    )
