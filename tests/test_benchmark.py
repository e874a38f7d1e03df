"""The speed benchmark, on a tiny model: it reports, and it fails where the error rule is broken."""

import argparse
import re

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


def test_a_run_replaces_the_first_table_and_draws_its_default_calls_beside_their_fastest_peers(tmp_path):
    (tmp_path / "images").mkdir()
    peers = [
        "| FLUX.1 decode, 1024x1024 | Slower 1.0 | 0.06 s |",
        "| Wan 2.2 decode, 121x704x1280 | Slower 1.0 | 3.0 s |",
        "| Wan 2.2 decode, 121x704x1280 | Faster 2.0, tuned | 2.2 s |",
    ]
    rest = "\nAfter\n\n" + "\n".join(peers)
    (page := tmp_path / "performance.md").write_text("Before\n\n| old |\n|---|\n| 1 |\n" + rest)
    flux = {"work": "flux.1:default", "seconds": 0.02, "compiled_seconds": 0.05, "diffusers_seconds": 0.09}
    wan = {"work": "wan2.2:default", "seconds": 2.0, "compiled_seconds": 4.0}
    no_peer = {"work": "taehv:default", "seconds": 0.5}
    for _ in range(2):  # The first run's rows are no peers of the second's.
        publish([flux, flux | {"work": "flux.1:xla", "seconds": 0.04}, wan, no_peer], tmp_path)
    text, chart = page.read_text(), (tmp_path / "images" / "speed.svg").read_text()
    assert text.startswith("Before\n\n| workload |") and text.endswith("|\n" + rest)
    assert "| FLUX.1 decode, 1024x1024 | `flux.1` | 0.0200 s | 0.0500 s |" in text and "`taehv`" in text
    assert re.findall(r">(\d\.\dx[^<]*?) ?<", chart) == ["2.5x", "1.1x Faster"]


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
