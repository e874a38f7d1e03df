"""The kernels in JAX's interpreter and in the real compilers for TPUs and GPUs, with no accelerator."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxvae.kernels.cat_pad import reference
from jaxvae.kernels.conv import Choice, choose, winograd
from jaxvae.kernels.conv.xla import XLA
from tests.kernels.cases import H100, NORM, TOLERANCE, assert_close, case, check, needs_mosaic_gpu
from tests.kernels.tpu import WITHOUT_A_TPU


@pytest.fixture
def interpreted():
    """The interpreter cannot run the convolution itself, whose buffers have two views, nor start a copy before 0."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("needs JAX 0.12 or later")
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode():
        yield


def random(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), "float16")


def test_cat_pad_interpreted(interpreted):
    from jaxvae.kernels.cat_pad import mosaic_gpu

    arguments = random(1, 1, 2, 3, 8), random(1, 2, 2, 3, 8), ((2, 0), (0, 0), (0, 2))
    np.testing.assert_array_equal(mosaic_gpu.cat_pad(*arguments), reference.cat_pad(*arguments))


@pytest.mark.parametrize(("frames", "past"), [(3, 2), (4, 2), (4, 1)])
def test_winograd_transforms_interpreted(interpreted, frames, past):
    """With a filter per channel between them, the two transforms make a convolution along time."""
    from jaxvae.kernels.conv.hopper import transforms

    x, history = random(1, frames + 2 - past, 2, 4, 64), random(1, past, 2, 4, 64)
    gain, bias, *taps = random(5, 64).astype("float32")
    residual = random(1, frames, 4, 2, 64).reshape(1, frames, 2, 4, 64)
    mixed, next_history = transforms.transform_inputs((4, NORM), x, history, gain, jnp.float32(4))
    products = mixed * (winograd.transforms(4).filters @ np.stack(taps)).reshape(1, 6, 1, 1, 64)
    y = transforms.transform_outputs(
        (4, frames, "float16"), products.astype("float16"), jnp.full(64, 0.25), bias, residual
    )

    clip = jnp.concatenate([history, NORM(x, gain)], 1)
    assert_close(
        y, sum(tap * clip[:, i : i + frames] for i, tap in enumerate(taps)) + bias + residual, TOLERANCE["float16"]
    )
    assert_close(next_history, clip[:, -past:], TOLERANCE["float16"])


@pytest.mark.parametrize("halos", [{}, {"halos": (1, 1)}])
def test_projection_interpreted(interpreted, halos):
    narrow = case(2, 3, 8, 16, 32, 3, residual=True, norm=NORM, **halos)
    method = choose(narrow.problem("float16", H100)).method
    check(narrow, Choice(XLA, method), "float16")  # A kernel's derivative has no place for the interpreter's effects.


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs jax[tpu]")
def test_the_tpu_compiler_takes_the_kernel_and_a_sharded_decoder():
    can_isolate = shutil.which("unshare") and subprocess.run(["unshare", "-n", "true"]).returncode == 0
    command = [*(["unshare", "-n"] if can_isolate else []), sys.executable, "-m", "tests.kernels.tpu"]
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2], env=os.environ | WITHOUT_A_TPU)


@needs_mosaic_gpu
@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs jax[cuda13]")
def test_the_gpu_compiler_takes_a_sharded_decoder():
    command = [sys.executable, "-m", "tests.kernels.several_gpus"]
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2])
