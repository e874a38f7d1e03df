"""`evaluate`."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxvae
from jaxvae.video import read_video
from tests.metrics import references
from tests.planning.models import random_model
from tests.video.clips import make_video, moving_pattern

MARKUP = '<img src=x onerror="alert(1)"> & $x$.png'


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """No side or length is one that a model takes."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "more").mkdir()
    make_video(folder / "more" / "é.mp4", moving_pattern(4, 17, 22))
    Image.fromarray(255 - moving_pattern(1, 17, 22)[0]).save(folder / MARKUP)
    return folder


def round_trip(name, path, **reading):
    vae, x = random_model(name), read_video(path, **reading)[0]
    z = vae.encode(vae.pad(x[None] if vae.is_video else x)).mean
    y = np.asarray(vae.decode(z))
    return x, y.reshape(-1, *y.shape[-3:])[: len(x), : x.shape[1], : x.shape[2]].clip(-1, 1), z


def test_scores_are_means_over_frames_and_then_files(facts, saved, data):
    names = ["wan2.1", "sdxl"]
    results = facts("evaluate", data, *(f"--model={saved(name)}" for name in names), "--no-lpips")["models"]
    assert [result["model"] for result in results] == [str(saved(name)) for name in names]
    for name, result in zip(names, results, strict=True):
        assert [file["file"] for file in result["files"]] == [MARKUP, "more/é.mp4"]
        for file in result["files"]:
            x, y, z = round_trip(name, data / file["file"])
            assert file["psnr"] == pytest.approx(np.mean([*map(references.psnr, x, y)]), abs=1e-3)
            assert file["ssim"] == pytest.approx(np.mean([*map(references.ssim, x, y)]), abs=1e-4)
            assert file["compression"] == x.size / z.size
        assert result["psnr"] == pytest.approx(np.mean([file["psnr"] for file in result["files"]]))
        assert result["flicker"] == pytest.approx(127.5 * np.abs(np.diff(y - x, axis=0)).mean(), rel=1e-4)
        assert result["lpips"] is None and result["frames_per_second"] > 0


@pytest.mark.slow
def test_one_file_with_lpips(facts, model, data, tmp_path):
    import torch

    vgg = references.save_random_vgg(tmp_path / "vgg.safetensors")
    (result,) = facts("evaluate", data / "more/é.mp4", "--model", model, "--vgg", vgg)["models"]
    x, y, _ = round_trip("wan2.1", data / "more/é.mp4")
    assert result["lpips"] == pytest.approx(float(references.torch_lpips(vgg)(*map(torch.tensor, (x, y))).mean()), 1e-4)


def test_a_mesh_and_a_size(facts, model, data):
    options = ["--model", model, "--no-lpips", "--size=16x24", "--size=24x16", "--mesh=height=2"]
    (result,) = facts("evaluate", data / MARKUP, *options)["models"]
    x, y, _ = round_trip("wan2.1", data / MARKUP, size=(16, 24))
    assert (result["mesh"], result["psnr"]) == ({"height": 2}, pytest.approx(references.psnr(x, y), abs=1e-3))


def test_bad_files_are_named_and_the_rest_are_scored(run, model, data):
    Path("in").mkdir()
    Path("in/good.png").write_bytes((data / MARKUP).read_bytes())
    Path("in/short.mp4").write_bytes((data / "more/é.mp4").read_bytes())
    Path("in/broken.mp4").write_text("not a video")
    Image.new("RGB", (8, 40)).save("in/thin.png")
    options = ["--no-lpips", "--frames=5", "--json", "--report=report.html"]
    outcome = run("evaluate", "in", "--model", model, "--model", model, *options)
    result = json.loads(outcome.out)
    assert (outcome.status, [*result["short"]], [*result["failed"]]) == (1, ["short.mp4"], ["broken.mp4", "thin.png"])
    assert [[file["file"] for file in each["files"]] for each in result["models"]] == [["good.png"]] * 2
    assert outcome.err.count("skipped: ") == 3
    assert {*result["short"].values(), *result["failed"].values()} <= {*Page("report.html").text}


def test_a_file_that_one_model_fails_on_counts_for_none(run, saved, data, monkeypatch):
    from jaxvae.cli._runner import ClipRunner

    encode = ClipRunner.encode

    def failing(runner, frames):
        if runner.vae.is_framewise and runner.frames > 1:
            raise MemoryError
        return encode(runner, frames)

    monkeypatch.setattr(ClipRunner, "encode", failing)
    outcome = run("evaluate", data, "-m", saved("wan2.1"), "-m", saved("sdxl"), "--no-lpips", "--json")
    first = json.loads(outcome.out)["models"][0]
    assert [file["psnr"] for file in first["files"]] == [first["psnr"]]
    assert outcome.status == 1 and "é.mp4: out of memory" in outcome.err


def test_a_model_that_gives_nan_is_an_error(run, data):
    jaxvae.save(jax.tree.map(lambda weight: 1e30 * weight, random_model("sdxl")), "damaged")
    outcome = run("evaluate", data / MARKUP, "--model=damaged", "--no-lpips")
    assert (outcome.status, outcome.out) == (1, "")
    assert re.search("no file could be scored with damaged.*NaN", outcome.err)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text.append(text)


def test_the_report_holds_its_pictures_and_keeps_names_as_text(run, model, data):
    Path("<b>m").symlink_to(model)
    command = ["evaluate", data, "--model=<b>m", "--no-lpips", "--report=report.html"]
    outcome = run(*command)
    assert outcome.status == 0, outcome.err
    assert re.match(r"model +PSNR +SSIM +flicker +compression +frames/s +dtype\n<b>m +\d+\.\d\d dB", outcome.out)
    page = Page("report.html")
    assert {MARKUP, "more/é.mp4", "1. <b>m", "Worst cases, by PSNR", "Typical cases, by PSNR"} <= set(page.text)
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source.split(";")[0] for source in sources] == ["data:image/svg+xml", *["data:image/png"] * 6]

    pictures = [np.int32(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))) for source in sources[1:]]
    original, copy, difference = (
        pictures[:3] if page.text.index(MARKUP) < page.text.index("more/é.mp4") else pictures[3:]
    )
    x, y, _ = round_trip("wan2.1", data / MARKUP)
    np.testing.assert_allclose([original, copy], 127.5 * (np.concatenate([x, y]) + 1), atol=0.51)
    np.testing.assert_array_equal(difference, np.minimum(4 * np.abs(copy - original), 255))
    assert run(*command).status == 0  # It replaces its own page.


def test_refusals_come_before_any_work(refusal, model, data):
    Path("notes.html").write_text("mine")
    common = ["evaluate", data, "--model", model, "--no-lpips"]
    assert "--overwrite" in refusal(*common, "--report=notes.html")
    assert "would overwrite the input" in refusal(*common, "--report", data / MARKUP, "--overwrite")
    assert "gone" in refusal(*common, "--model=./gone")
    assert "--size 8x32 is too small" in refusal(*common, "--size=32x32", "--size=8x32")
    assert "cannot split batch" in refusal(*common, "--mesh=batch=2")
    assert "--vgg has no effect" in refusal(*common, "--vgg=a")
    assert "--fps is for videos" in refusal("evaluate", data / MARKUP, "--model", model, "--fps=8")
