"""Strided 3-D convolutions in Triton, which read the history and make the border as they load."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import choose, self_check
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.parallel.mesh import using
from tests.kernels import interpreter
from tests.kernels.cases import H100, TOLERANCE, assert_close
from tests.kernels.interpreter import A100

LAYERS = {
    "replicate": {"strides": (1, 2, 2), "padding": 1, "padding_mode": "replicate"},
    "reflect": {"strides": (2, 2, 2), "padding": ((2, 0), (0, 1), (0, 1)), "padding_mode": ("zeros", *["reflect"] * 2)},
    "circular": {"strides": (2, 1, 2), "padding": ((2, 0), 1, 1), "padding_mode": ("zeros", *["circular"] * 2)},
    "pool": {"kernel_size": (2, 1, 1), "strides": (2, 1, 1), "padding": ((1, 0), 0, 0)},
    "overlapping pool": {"kernel_size": (3, 1, 1), "strides": (2, 1, 1), "padding": ((2, 0), 0, 0)},
}


def in_chunks(layer, x):
    first, state = layer.advance(x[:, :2], None, nn.Step(last=False))
    return jnp.concatenate([first, layer.advance(x[:, 2:], state, nn.Step(first=False))[0]], 1)


def check(name, shape, dtype, target, run):
    geometry = {"kernel_size": (3, 3, 3)} | LAYERS[name]
    conv = nn.Conv(shape[4], shape[4], **geometry, bias_init=jax.nn.initializers.ones, rngs=nnx.Rngs(0))
    layer, x = nn.Chain(nn.RMSNorm(shape[4]), conv), np.random.default_rng(0).standard_normal(shape).astype(dtype)
    with using(target=target, implementation="triton"):
        traced = jax.jit(run).trace(layer, x)
    assert not re.search("conv_general_dilated|dot_general", str(traced.jaxpr))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(nn.Layer.__call__)(layer, np.float32(x))
    assert_close(traced.lower().compile()(layer, x), expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("replicate", (1, 3, 5, 4)),
        ("reflect", (1, 3, 4, 6)),
        ("pool", (2, 6, 2, 3)),
        ("overlapping pool", (2, 5, 2, 3)),
    ],
)
def test_a_stream_matches_xla(in_triton, name, shape):
    check(name, (*shape, 64), "float16", H100, in_chunks)


def test_a_border_that_is_fetched(in_triton):
    check("circular", (1, 2, 3, 4, 64), "float16", A100, nn.Layer.__call__)


def test_passes_its_trial_with_moments(in_triton):
    problem = Problem(
        (2, 1, 2, 3), (3, 3, 3, 64, 64), jnp.dtype("float16"), H100, strides=(2, 2, 2), needs_moments=True
    )
    assert jax.eval_shape(choose(problem, "triton").solve, *self_check.random_arrays(problem)).hints.moments is not None
    self_check.run_trial(TRITON, problem, jax.devices()[0])


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(
    ("target", "dtype", "time_taps", "kind"),
    [
        (H100, "bfloat16", 3, "ImplicitGemm"),
        (A100, "float16", 3, "ImplicitGemm"),
        (H100, "bfloat16", 1, "XlaDirect"),
        (H100, "float32", 3, "XlaDirect"),
        (Target("gpu", (7, 5), 40), "float16", 3, "XlaDirect"),
    ],
)
def test_where_the_kernel_is_chosen(target, dtype, time_taps, kind):
    problem = Problem((1, 4, 60, 104), (time_taps, 3, 3, 128, 128), jnp.dtype(dtype), target, strides=(1, 2, 2))
    assert type(choose(problem).method).__name__ == kind


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["replicate", "reflect", "pool", "overlapping pool"])
def test_on_a_gpu(name):
    if default_target().capability < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    check(name, (2, 5, 45, 38, 136), "bfloat16", default_target(), in_chunks)
