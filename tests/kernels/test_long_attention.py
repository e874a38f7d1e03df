"""The kernels for attention over many keys, against the dense formula."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.diagnosis import diagnose
from jaxvae.kernels.long_attention import api, long_attention
from jaxvae.parallel.collectives import frame_attention
from jaxvae.parallel.mesh import using
from tests.kernels import interpreter
from tests.kernels.cases import H100, assert_close, needs_mosaic_gpu, skip_without_hopper
from tests.kernels.interpreter import A100
from tests.kernels.test_attention import dense

pytestmark = [needs_mosaic_gpu, pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(api, "_KEYS", range(2**16))
    monkeypatch.setattr(api, "_LEAST_RESULTS", 0)


def check(target, dtype, batch, queries, channels, tolerance):
    """Scores range from flat to so steep that whole tiles underflow, and the first queries see one tile only."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((batch, count, channels), np.float32) for count in (queries, 300, 300))
    q, k, v = (x.astype(dtype) for x in (q * np.geomspace(0.01, 300, queries)[::-1, None], k, v))
    frames = np.arange(queries, dtype=np.int32) // 260 * 3, np.arange(300, dtype=np.int32) // 90
    factors = np.float32([1, 0.25])[:batch]
    attend = jax.jit(functools.partial(long_attention, target=target, implementation="mosaic_gpu"))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(dense)(np.float32(q) * factors[:, None, None], np.float32(k), np.float32(v), *frames)
    assert_close(attend(q, k, v, *frames, factors), expected, tolerance)


@pytest.mark.parametrize(("target", "batch", "queries"), [(Target("gpu", (9, 0), 1), 1, 270), (H100, 2, 20)])
def test_matches_the_formula(in_triton, at_any_size, target, batch, queries):
    check(target, "float16", batch, queries, 128, 5e-4)


def test_has_the_references_gradients(in_triton, at_any_size):
    arrays = np.random.default_rng(0).standard_normal((3, 1, 9, 128)).astype(np.float16)

    def results(fn, arrays):
        y, backward = jax.vjp(fn, *arrays)
        return y, backward(y)

    ours = jax.jit(lambda x: results(functools.partial(long_attention, target=H100, implementation=None), x))(arrays)
    expected = jax.jit(lambda x: results(lambda *x: dense(*x, None, None), x))(np.float32(arrays))
    jax.tree.map(lambda a, b: assert_close(a, b, 5e-3), ours, expected)


@pytest.mark.parametrize(
    ("settings", "dtype", "side", "is_chosen"),
    [
        ({"target": H100}, "bfloat16", 128, True),
        ({"target": H100, "scales_to_float16": True}, "float32", 128, True),
        ({"target": H100}, "bfloat16", 64, False),
        ({"target": H100}, "float32", 128, False),
        ({"target": H100, "implementation": "triton"}, "bfloat16", 128, False),
        ({"target": A100}, "float16", 128, False),
    ],
)
def test_where_the_kernels_are_chosen(settings, dtype, side, is_chosen):
    x = jax.ShapeDtypeStruct((1, 1, side, side, 512), dtype)
    with using(**settings):
        assert ("weigh_keys" in str(jax.make_jaxpr(frame_attention)(x, x, x))) == is_chosen


@pytest.mark.parametrize(("target", "is_checked"), [(H100, True), (Target("gpu", (12, 0), 84), False)])
def test_the_doctor_checks_them_only_where_they_are_used(no_known_faults, target, is_checked):
    diagnose(target, "bfloat16")
    assert (("long attention", target) in self_check._checks) == is_checked


def compile_kernels():
    x = jax.ShapeDtypeStruct((1, 2**14, 384), "bfloat16")
    fn = functools.partial(long_attention, target=H100, implementation=None)
    assert jax.jit(fn).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel") == 2


@pytest.mark.slow
def test_compiles():
    script = f"from {__name__} import compile_kernels; compile_kernels()"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=os.environ | {"TRITON_INTERPRET": "0"})


@pytest.mark.gpu
def test_on_a_gpu(at_any_size):
    skip_without_hopper()
    check(default_target(), "bfloat16", 2, 600, 384, 4e-3)
