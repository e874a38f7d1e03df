"""The speed benchmark, on a tiny model: it reports, and it fails where the error rule is broken."""

import argparse

import pytest

from benchmarks import speed
from benchmarks.bench import Bench
from benchmarks.publish import publish
from benchmarks.works import MODELS, WORKS, Work
from tests import reference


@pytest.mark.parametrize(("error", "fails"), [(0.009, False), (0.011, True), (float("nan"), True)])
def test_an_error_above_diffusers_is_a_failure(error, fails):
    assert ("failure" in speed.judged({"error": error, "diffusers_error": 0.01}, "bfloat16")) == fails


def test_every_model_is_timed_in_both_directions():
    expected = {(name, direction) for name in MODELS for direction in ("encode", "decode")}
    assert {(work.config, work.direction) for work in WORKS.values() if work.is_published} == expected


def test_a_network_that_diffusers_keeps_in_float32_is_timed_in_float32():
    """In bfloat16 its error would be the larger, and nothing would be published."""
    diffusers, dtypes = pytest.importorskip("diffusers"), {}
    for name, work in WORKS.items():
        if work.compare:
            kept = getattr(diffusers, reference.config(work.config, True)["_class_name"])._keep_in_fp32_modules
            dtypes |= {name: work.dtype} if f"{work.direction}r" in (kept or ()) else {}
    assert dtypes == {"minimax-h3-encode": "float32"}


def test_a_run_replaces_the_first_table_and_draws_its_default_calls(tmp_path):
    (tmp_path / "images").mkdir()
    (page := tmp_path / "performance.md").write_text("Before\n\n| old |\n|---|\n| 1 |\n\nAfter\n\n| other |\n")
    flux = {"work": "flux.1:default", "seconds": 0.02, "compiled_seconds": 0.05, "ratio": 2.5}
    publish([flux, flux | {"work": "flux.1:xla", "ratio": 1.3}, {"work": "taehv:default", "seconds": 0.5}], tmp_path)
    text, chart = page.read_text(), (tmp_path / "images" / "speed.svg").read_text()
    assert text.startswith("Before\n\n| workload |") and text.endswith("|\n\nAfter\n\n| other |\n")
    assert "| FLUX.1 decode, 1024x1024 | `flux.1` | 0.0200 s | 0.0500 s |" in text and "`taehv`" in text
    assert "2.5x" in chart and "1.3x" not in chart and "TAEHV" not in chart


@pytest.mark.slow
def test_measures_a_call_and_a_step(monkeypatch):
    config = reference.config("wan2.1")
    monkeypatch.setattr(reference, "config", lambda *_, **__: config)
    variants = {"default": {}, "step": {"step": True}}
    bench = Bench(Work("wan2.1", "decode", (9, 8, 12), 2, variants, dtype="float32"))
    for variant in variants:
        bench.compile(variant)
    arguments = argparse.Namespace(peer="none", profile=False)
    whole, step = speed.measure("tiny", list(variants), bench, arguments)
    assert whole["error"] < 1e-4 and "error" not in step
    assert whole["working_gib"] > 0 and step["working_gib"] > 0
