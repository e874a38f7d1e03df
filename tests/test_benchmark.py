"""The speed benchmark, on a tiny model: it reports, and it fails where the error rule is broken."""

import argparse

import pytest

from benchmarks import speed
from benchmarks.bench import Bench
from benchmarks.works import Work
from tests import reference


@pytest.mark.parametrize(("error", "fails"), [(0.009, False), (0.011, True), (float("nan"), True)])
def test_an_error_above_diffusers_is_a_failure(error, fails):
    assert ("failure" in speed.judged({"error": error, "diffusers_error": 0.01}, "bfloat16")) == fails


@pytest.mark.slow
def test_measures_a_call_and_a_step(monkeypatch):
    config = reference.config("wan2.1")
    monkeypatch.setattr(reference, "config", lambda *_, **__: config)
    variants = {"default": {}, "step": {"step": True}}
    bench = Bench(Work("wan2.1", "decode", (9, 8, 12), 2, variants, dtype="float32"))
    for variant in variants:
        bench.compile(variant)
    arguments = argparse.Namespace(skip_diffusers_times=True, profile=False)
    whole, step = speed.measure("tiny", list(variants), bench, arguments)
    assert whole["error"] < 1e-4 and "error" not in step
    assert whole["working_gib"] > 0 and step["working_gib"] > 0
