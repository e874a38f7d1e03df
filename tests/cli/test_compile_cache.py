"""The commands' compilation cache, in a cache folder of the test's own."""

import os
import sys

import jax
import pytest

from jaxvae.cli import _main
from jaxvae.cli._report import timed
from jaxvae.compilation import persistent_cache
from jaxvae.runtime import executable, step_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache folder on Linux")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Its folder. In place of `convert` stands a command that compiles one program."""

    def convert():
        jax.jit(lambda x: x * 3 + 11)(1.0)

    monkeypatch.setattr(_main, "convert", convert)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAXVAE_COMPILE_CACHE")
    return tmp_path / "jaxvae" / "programs"


def test_a_second_run_finds_the_program_and_the_settings_come_back(run, cache):
    before = dict(jax.config.values)
    for hits in (0, 1):
        with timed() as timing:
            assert run("convert") == (0, "", "")
        assert (timing.compilations, timing.cache_hits, len(list(cache.glob("*-cache")))) == (1, hits, 1)
    assert dict(jax.config.values) == before


def test_the_time_of_lowering_and_of_compiling_is_each_counted():
    """`timed` goes by the names of JAX's events. The test above checks the name of the one for a cache hit."""
    traced = jax.jit(lambda x: x * 5 + 13).trace(1.0)
    with timed() as lowering:
        lowered = traced.lower()
    with timed() as compiling:
        lowered.compile()
    assert (lowering.compilations, compiling.compilations) == (0, 1)
    assert lowering.compile_seconds > 0 and compiling.compile_seconds > 0


def test_a_damaged_entry_is_made_again_without_a_word(run, cache):
    run("convert")
    os.truncate(*cache.glob("*-cache"), 100)
    for hits in (0, 1):
        with timed() as timing:
            assert run("convert") == (0, "", "")
        assert timing.cache_hits == hits


def test_it_can_be_turned_off(run, cache, monkeypatch):
    assert run("--no-compile-cache", "convert").status == 0
    monkeypatch.setenv("JAXVAE_COMPILE_CACHE", "0")
    assert run("convert").status == 0
    assert not cache.exists()


def test_its_size_is_bounded(run, cache, monkeypatch):
    (cache / "jaxvae").mkdir(parents=True)
    for age, name in enumerate(["new", "old", "older"]):
        (cache / "jaxvae" / name).write_bytes(bytes(100))
        os.utime(cache / "jaxvae" / name, (0, 1000 - age))
    monkeypatch.setattr(persistent_cache, "EXPORT_BYTES", 150)
    monkeypatch.setattr(persistent_cache, "PROGRAM_BYTES", 10)
    assert run("convert").status == 0
    assert os.listdir(cache / "jaxvae") == ["new"] and not list(cache.glob("*-cache"))


def test_a_folder_that_cannot_be_made_does_not_stop_a_command(run, cache):
    cache.parent.write_text("a file")
    outcome = run("convert")
    assert outcome.status == 0 and outcome.err.count("\n") == 1 and "will not be kept" in outcome.err


def test_a_stream_runs_the_steps_that_were_compiled_before_its_weights_were_read(
    facts, cache, clip, model, monkeypatch
):
    made, make = [], step_programs.StepPrograms
    executable.executable_for.cache_clear()
    monkeypatch.setattr(step_programs, "_in_use", {})
    monkeypatch.setattr(step_programs, "StepPrograms", lambda *key: made.append(key[-2:]) or make(*key))
    facts("encode", clip, "z", "--model", model)
    assert made == [(True, False), (False, False)]
