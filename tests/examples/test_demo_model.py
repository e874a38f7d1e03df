"""The bundled model, and the example that trained it."""

import importlib
import subprocess
import sys
from importlib import resources
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from tests.reference import assert_exact

EXAMPLES = Path(__file__).parents[2] / "examples"
FOLDER = resources.files("jaxvae") / "data" / "demo"


@pytest.fixture
def clips(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("clips")


def test_it_is_a_small_wan():
    vae = jaxvae.load("demo")
    assert (vae.family, vae.time_ratio, vae.space_ratio) == ("wan2.1", 4, 8)
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) <= 5_000_000


def test_every_picture_is_credited_and_has_one_use(clips):
    readme = (FOLDER / "README.md").read_text()
    assert not set(clips.TRAINING) & set(clips.HELD_OUT)
    for use, names in (("training", clips.TRAINING), ("held out", clips.HELD_OUT)):
        assert [name for name in names if f"| `{name}` | {use} |" not in readme] == []


@pytest.mark.slow
def test_it_reaches_25_db_on_pictures_that_it_was_not_trained_on(clips):
    decibels = importlib.import_module("train_demo").held_out_psnr(jaxvae.load("demo"))
    assert set(decibels) == set(clips.HELD_OUT) and min(decibels.values()) >= 25


def train_demo(*arguments):
    return subprocess.run([sys.executable, EXAMPLES / "train_demo.py", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_example_fine_tunes_a_checkpoint(tmp_path):
    config = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "dim_mult": [1], "temperal_downsample": []}
    vae = jaxvae.models.build({**config, "num_res_blocks": 1, "z_dim": 16}, rngs=nnx.Rngs(0))
    jaxvae.save(vae, tmp_path / "before")
    options = ["--model", tmp_path / "before", "--steps=40", "--learning-rate=1e-2", "--frames=1", "--size=8"]
    result = train_demo(tmp_path / "after", *options, "--no-report")
    assert result.returncode == 0, result.stderr

    tuned = jaxvae.load(tmp_path / "after")
    assert tuned.config == vae.config
    x = np.linspace(-0.6, 0.6, 8 * 8 * 3, dtype=np.float32).reshape(1, 1, 8, 8, 3)
    before, after = (np.square(model.decode(model.encode(x).mean) - x).mean() for model in (vae, tuned))
    assert after < before / 2

    again = train_demo(tmp_path / "after", *options)
    assert again.returncode == 2 and "not an empty folder" in again.stderr


@pytest.mark.slow
def test_the_example_starts_from_the_bundled_architecture(clips):
    untrained = importlib.import_module("demo_model").untrained("float32", seed=0)
    shapes = [[p.shape for p in jax.tree.leaves(nnx.state(vae))] for vae in (untrained, jaxvae.load("demo"))]
    assert shapes[0] == shapes[1]


@pytest.mark.slow
def test_a_framewise_copy_is_grafted_back_exactly(clips):
    demo_model = importlib.import_module("demo_model")
    vae, other = (demo_model.untrained("float32", seed) for seed in (0, 1))
    for p in jax.tree.leaves(demo_model.framewise(vae)):
        p.delete()  # as training does, by donating them
    part = demo_model.framewise(other)
    demo_model.graft(vae, part)
    z = np.random.default_rng(0).standard_normal((1, 3, 3, 4, 16), np.float32)
    assert_exact(vae.decode(z, chunk=2), part.decode(z, chunk=2))
