"""The causal cat+pad on every back end."""

import functools
import importlib.util

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxvae.compilation.target import default_target
from jaxvae.kernels.cat_pad import api, causal_cat_pad
from tests.kernels.cases import H100, needs_mosaic_gpu, skip_without_hopper

# The input's shape, the cache's frames, and the padding.
CASES = [
    ((2, 3, 5, 7, 8), 2, ((2, 0), (1, 1), (1, 1))),
    ((1, 1, 9, 301, 96), None, ((2, 0), (1, 1), (1, 1))),
    ((2, 2, 3, 4, 264), 1, ((3, 1), (0, 2), (3, 0))),
    ((1, 2, 1, 1, 16), 4, ((2, 0), (0, 0), (0, 0))),
    ((1, 2, 4, 3, 8), 2, ((0, 0), (1, 0), (0, 1))),
]


def arrays(shape, cached, dtype="float32"):
    rng = np.random.default_rng(0)
    cache = cached and rng.standard_normal((shape[0], cached, *shape[2:])).astype(dtype)
    return rng.standard_normal(shape).astype(dtype), cache


def expected(x, cache, padding):
    y = np.pad(x, ((0, 0), *padding, (0, 0)))
    (front, _), (top, _), (left, _) = padding
    for back in range(1, 1 + min(front, 0 if cache is None else cache.shape[1])):
        y[:, front - back, top : top + x.shape[2], left : left + x.shape[3]] = cache[:, -back]
    return y


@pytest.fixture(params=["xla", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mosaic_gpu", "triton"))])
def op(request):
    if request.param == "mosaic_gpu":
        skip_without_hopper()
    if request.param == "triton" and not (default_target().capability and importlib.util.find_spec("jax_triton")):
        pytest.skip("needs a GPU and jax-triton")
    return functools.partial(causal_cat_pad, implementation=request.param)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("shape", "cached", "padding"), CASES)
def test_values(op, shape, cached, padding, dtype):
    x, cache = arrays(shape, cached, dtype)
    np.testing.assert_array_equal(np.asarray(op(x, cache, padding)), expected(x, cache, padding), strict=True)


def test_gradient_inside_shard_map(op):
    x, cache = arrays((2, 3, 5, 7, 8), 3)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "samples")
    fn = jax.shard_map(lambda *args: op(*args, (2, 1, 1)), mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
    of_x, of_cache = jax.jit(jax.grad(lambda *args: (fn(*args) ** 2).sum() / 2, (0, 1)))(x, cache)
    cache[:, 0] = 0
    np.testing.assert_array_equal(of_x, x)
    np.testing.assert_array_equal(of_cache, cache)


@pytest.mark.parametrize(("shape", "cached", "padding"), CASES[:3])
def test_tpu_kernel_interpreted(shape, cached, padding):
    from jaxvae.kernels.cat_pad import mosaic_tpu

    x, cache = arrays(shape, cached)
    np.testing.assert_array_equal(mosaic_tpu.cat_pad(x, cache, padding, interpret=True), expected(x, cache, padding))


@needs_mosaic_gpu
@pytest.mark.parametrize(("shape", "cached", "padding"), CASES)
def test_hopper_kernel_lowers(monkeypatch, shape, cached, padding):
    monkeypatch.setattr(api, "default_target", lambda: H100)
    traced = jax.jit(lambda *args: causal_cat_pad(*args, padding)).trace(*arrays(shape, cached))
    assert "mosaic_gpu_v2" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_callers_padding_is_left_alone():
    padding = [[2, 0], 1, 1]
    assert causal_cat_pad(*arrays((1, 1, 2, 2, 3), 1), padding).shape == (1, 3, 4, 4, 3)
    assert padding == [[2, 0], 1, 1]


def test_bad_input():
    x, cache = arrays((1, 1, 2, 2, 3), 1)
    with pytest.raises(ValueError, match="differ only in their number of frames"):
        causal_cat_pad(x, cache[:, :, :1], (2, 1, 1))
    with pytest.raises(ValueError, match="none negative"):
        causal_cat_pad(x, cache, (2, -1, 1))
    with pytest.raises(ValueError, match="'mosaic_tpu' needs a TPU"):
        causal_cat_pad(x, cache, (2, 1, 1), implementation="mosaic_tpu")
    with pytest.raises(ValueError, match="'cuda' is unknown"):
        causal_cat_pad(x, cache, (2, 1, 1), implementation="cuda")
