"""A translated transformer's block gets the kernels. This needs no PyTorch, so that it runs where they do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops import rearrange
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.kernels.transformer import gated, gated_hopper
from jaxvae.parallel.mesh import using
from tests.kernels import interpreter
from tests.kernels.cases import H100, assert_close, needs_mosaic_gpu, skip_without_hopper
from tests.reference import assert_exact, mesh, random


# `test_transformers.py` checks that this is what `translate` writes.
class Block(nnx.Module):
    def __init__(self, rngs):
        self.to_q = nnx.Linear(64, 64, rngs=rngs)
        self.to_k = nnx.Linear(64, 64, rngs=rngs)
        self.to_v = nnx.Linear(64, 64, rngs=rngs)
        self.up = nnx.Linear(64, 512, rngs=rngs)
        self.down = nnx.Linear(256, 64, rngs=rngs)

    def __call__(self, x, y):
        h = rearrange(self.to_q(x), "i j (k1 k2) -> i j k1 k2", k1=4)
        h2 = rearrange(self.to_k(x), "i j (k1 k2) -> i j k1 k2", k1=4)
        h3 = rearrange(self.to_v(x), "i j (k1 k2) -> i j k1 k2", k1=4)
        h = nn.rotary_attention(h, h2, h3, y[..., :6], epsilon=0.01)
        x = x + rearrange(h, "i j k l -> i j (k l)")
        h = nn.swiglu_with(self.up)(x)
        return x + self.down(h)


def in_half_precision():
    """Returns a block and its arguments, whose 134 tokens are no multiple of 8."""
    block = jax.tree.map(lambda weight: weight.astype("float16"), Block(nnx.Rngs(0)))
    return block, random(2, 67, 64).astype("float16"), 3 * random(2, 67, 12)


@needs_mosaic_gpu
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
def test_the_program_for_an_h100_holds_the_kernels():
    with using(target=H100):
        traced = jax.jit(Block.__call__).trace(*in_half_precision())
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("@triton_kernel_call"), text.count("mosaic_gpu_v2")) == (2, 1)


@pytest.mark.gpu
def test_the_block_on_a_gpu():
    skip_without_hopper()
    arguments = in_half_precision()
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(Block.__call__)(*jax.tree.map(lambda x: x.astype("float32"), arguments))
    assert_close(jax.jit(Block.__call__)(*arguments), expected, 5e-3)


@pytest.mark.parametrize(("shape", "gate_first"), [((3, 7, 8), True), ((1, 5, 3, 8), False)])
def test_the_gated_kernel_gets_the_right_operands_on_a_mesh(monkeypatch, shape, gate_first):
    rows = []

    def by_kernel(x, matrix, bias, target):
        rows.append(len(x))
        return gated.by_reference(x, matrix, bias)

    monkeypatch.setattr("jaxvae.nn._feed_forward.has_kernel", lambda *_: True)
    monkeypatch.setattr(gated_hopper, "by_kernel", by_kernel)
    linear = nnx.Linear(8, 6, use_bias=gate_first, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    value, gate = np.split(linear(x := random(*shape)), 2, -1)[:: -1 if gate_first else 1]
    layer = nn.swiglu_with(linear, gate_first=gate_first)
    assert_exact(jaxvae.shard(layer, mesh(height=2, width=2))(x), value * jax.nn.silu(gate))
    assert set(rows) == {8}


@pytest.mark.parametrize(("keys", "angles"), [(4, (5, 2)), (5, (4, 2)), (5, (3, 5, 2)), (5, (5, 5))])
def test_rotary_attention_checks_its_shapes(keys, angles):
    q = np.ones((2, 5, 1, 8), np.float32)
    with pytest.raises(ValueError, match="but got"):
        nn.rotary_attention(q, q[:, :keys], q, jnp.zeros(angles), epsilon=1e-5)


@pytest.mark.parametrize(
    ("dtype", "epsilon", "message"), [("complex64", 0.1, "jnp.angle"), ("float32", None, "None"), ("float32", -1, "-1")]
)
def test_rotary_attention_checks_its_numbers(dtype, epsilon, message):
    q = np.ones((2, 5, 1, 8), np.float32)
    with pytest.raises(ValueError, match=message):
        nn.rotary_attention(q, q, q, np.ones((1, 5, 2), dtype), epsilon=epsilon)


def test_swiglu_with_checks_its_layer():
    with pytest.raises(ValueError, match="out_features=5 must be even"):
        nn.swiglu_with(nnx.Linear(4, 5, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="but got a ndarray"):
        nn.swiglu_with(np.ones((4, 6)))
