"""A group norm of each frame hands its last pass and its range to the convolution after it."""

import jax
import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.parallel.mesh import using
from tests.kernels.cases import TOLERANCE, assert_close
from tests.kernels.interpreter import A100


def test_winograd_applies_the_norm_of_each_frame(in_triton, monkeypatch):
    from jaxvae.compilation import triton_launch

    conv = nn.CausalConv(64, 64, padding_mode="reflect", rngs=nnx.Rngs(0))
    layer = nn.Chain(nn.GroupNorm(64, 8, silu=True, per_frame=True), conv)
    sizes = np.float32([1, 100, 0.01]).reshape(3, 1, 1, 1)
    x = np.float16(sizes * np.random.default_rng(0).normal(1, 1, (2, 3, 2, 3, 64)))
    expected, configs, launch = jax.jit(nn.Layer.__call__)(layer, np.float32(x)), [], triton_launch.launch
    monkeypatch.setattr(
        triton_launch, "launch", lambda *args, config: configs.append(config) or launch(*args, config=config)
    )
    with using(target=A100):
        assert_close(jax.jit(nn.Layer.__call__)(layer, x), expected, TOLERANCE["float16"])
    assert configs[0].m and configs[0].modulated
