"""Lowered kernels that are kept beside JAX's persistent cache."""

import functools
import os
import queue
import re
import signal
import threading

import jax
import numpy as np
import pytest

from jaxvae.compilation import export_cache, kernel_export, workers
from jaxvae.compilation.target import default_target
from jaxvae.kernels.conv import choose
from jaxvae.kernels.conv.triton import TRITON
from tests.compilation.stand_in import add_process_id
from tests.kernels import cases, suite
from tests.kernels.cases import CASES, H100, needs_mosaic_gpu, solve


@pytest.fixture
def cache(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def traces():
    return []


def lowered(traces, factor=2.0, size=3, wrap=lambda fn: fn):
    """A small stand-in for a kernel, lowered as a new process would."""

    def scale(factor, x, absent):
        traces.append(factor)
        return x * factor, absent

    fn = jax.jit(wrap(lambda x: kernel_export.exported_kernel(scale)(factor, x, None)))
    return fn.trace(np.ones(size, np.float32)).lower(lowering_platforms=("cuda",)).as_text()


def test_a_kernel_is_traced_once_for_each_setting_and_shape(cache, traces):
    assert lowered(traces) == lowered(traces)
    assert "5.0" in lowered(traces, factor=5.0) and "7xf32" in lowered(traces, size=7)
    assert traces == [2.0, 5.0, 2.0]


def test_the_first_export_to_be_stored_is_the_one_that_every_program_holds(cache):
    def traced(offset):
        """The offset stands for the source locations in which two processes' exports differ."""
        fn = jax.jit(lambda x: kernel_export.exported_kernel(lambda _, x: x + offset)(None, x))
        return fn.trace(np.ones(3, np.float32))

    racing = traced(5.0), traced(7.0)
    first, second, later = (one.lower(lowering_platforms=("cuda",)).as_text() for one in (*racing, traced(9.0)))
    assert first == second == later and "5.0" in first


def test_other_source_or_another_jax_does_not_reuse_it(cache, traces, monkeypatch):
    lowered(traces)
    monkeypatch.setattr(export_cache, "_environment", lambda: ("other",))
    lowered(traces)
    assert len(traces) == 2


def test_a_damaged_file_is_made_again(cache, traces):
    program = lowered(traces)
    (path,) = (cache / "jaxvae").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert lowered(traces) == lowered(traces) == program
    assert len(traces) == 2


def test_a_folder_that_cannot_be_written_only_warns(cache, traces):
    (cache / "jaxvae").touch()
    with pytest.warns(UserWarning, match="lowered again"):
        assert "multiply" in lowered(traces)


def test_nothing_is_kept_without_a_cache(cache, traces):
    jax.config.update("jax_compilation_cache_dir", None)
    assert lowered(traces) == lowered(traces)
    assert len(traces) == 2


@pytest.mark.parametrize(("check_vma", "kept"), [(False, True), (True, False)])
def test_a_mesh_shares_one_devices_kernel_unless_it_tracks_what_varies(cache, traces, check_vma, kept):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "rows")
    split = jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"), check_vma=check_vma)
    assert "3xf32" in lowered(traces, size=6, wrap=split)
    lowered(traces)
    assert len(traces) == (1 if kept else 2)


@pytest.fixture
def compiled(monkeypatch):
    """The shapes that are compiled ahead, as on a GPU."""
    started = queue.Queue()
    monkeypatch.setattr(kernel_export, "_has_gpu", lambda: True)
    monkeypatch.setattr(kernel_export, "_precompile", lambda _, types: started.put(types[0].shape))

    def shapes():
        for thread in threading.enumerate():
            if thread.name == "jaxvae-compile":
                thread.join()
        return sorted(started.queue)

    return shapes


def test_on_a_gpu_only_new_kernels_are_compiled_ahead(cache, traces, compiled):
    for size in 3, 7, 3:
        lowered(traces, size=size)
    assert compiled() == [(3,), (7,)]


def test_a_worker_lowers_a_kernel_and_leaves_to_us_what_it_cannot(compiled, monkeypatch):
    monkeypatch.setenv("JAXVAE_WORKERS", "1")
    offers, submit = [], workers.submit
    monkeypatch.setattr(workers, "submit", lambda *task: offers.append(submit(*task)) or offers[-1])
    with kernel_export.lowering_soon(["tests.compilation.stand_in"]):
        theirs, ours = (
            jax.jit(functools.partial(add_process_id, only)).trace(np.ones(3, np.int32)) for only in (None, os.getpid())
        )
    assert [type(offer.exception(60)) for offer in offers] == [type(None), AssertionError]
    texts = [traced.lower(lowering_platforms=("cuda",)).as_text() for traced in (theirs, ours)]
    (worker,), (this,) = (map(int, re.findall(r"constant dense<(\d+)>", text)) for text in texts)
    assert this == os.getpid() != worker and compiled() == [(3,), (3,)]

    os.kill(worker, signal.SIGKILL)
    pids = [future.exception(60) or future.result() for future in (workers.submit(os.getpid) for _ in range(3))]
    assert worker not in pids and isinstance(pids[-1], int)  # A worker that has died is replaced.


def test_shapes_alone_neither_lower_nor_compile(cache, compiled, monkeypatch):
    monkeypatch.setenv("JAXVAE_WORKERS", "1")
    monkeypatch.delattr(workers, "submit")
    y = jax.eval_shape(
        lambda x: kernel_export.exported_kernel(lambda factor, x: x * factor)(2.0, x), np.ones(3, np.float32)
    )
    assert y.shape == (3,) and compiled() == [] and not list(cache.iterdir())


def test_a_kernel_that_cannot_be_exported_is_lowered_in_place(cache, traces, monkeypatch):
    monkeypatch.delattr(jax.export, "DisabledSafetyCheck")
    assert "multiply" in lowered(traces) and not list(cache.iterdir())


@pytest.mark.gpu
def test_tritons_kernels_are_kept(cache):
    suite.choice_of(TRITON, CASES["thin halos"], "bfloat16")
    fn = solve(choose(CASES["thin halos"].problem("bfloat16", H100), "triton"))
    text = fn.trace(*CASES["thin halos"].arrays("bfloat16")).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@triton_kernel_call") == len(list((cache / "jaxvae").iterdir())) == 2


@needs_mosaic_gpu
def test_the_convolutions_kernels_are_kept(cache):
    jax.clear_caches()
    fn = solve(choose(CASES["winograd of two"].problem("bfloat16", H100)))
    text = fn.trace(*CASES["winograd of two"].arrays("bfloat16")).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("mosaic_gpu_v2") == len(list((cache / "jaxvae").iterdir())) == 3


@pytest.mark.gpu
def test_kept_kernels_give_the_right_values(tmp_path, monkeypatch):
    cases.skip_without_hopper()
    monkeypatch.setattr(export_cache, "folder", lambda: tmp_path)
    for _ in range(2):
        jax.clear_caches()
        cases.check(CASES["winograd"], choose(CASES["winograd"].problem("bfloat16", default_target())), "bfloat16")
    assert len(list(tmp_path.iterdir())) == 3
