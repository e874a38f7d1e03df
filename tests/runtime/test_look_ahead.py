"""A chain that looks ahead gives the same frames in chunks as whole, because shortcuts wait for their blocks."""

import jax.numpy as jnp
import pytest
from flax import nnx

import jaxvae
from jaxvae.nn import Conv, Residual, Step
from tests.reference import assert_exact, mesh, random


def in_chunks(layer, x, lengths):
    state, start, results = None, 0, []
    for i, length in enumerate(lengths):
        y, state = layer.advance(x[:, start : start + length], state, Step(first=i == 0, last=i == len(lengths) - 1))
        start, results = start + length, [*results, y]
    return jnp.concatenate(results, 1)


@pytest.mark.parametrize("axes", [{"time": 1}, {"time": 3}], ids=str)
def test_nested_shortcuts_wait(axes):
    def conv(taps):
        return Conv(2, 2, (taps, 1, 1), rngs=rngs)

    rngs = nnx.Rngs(0)
    layer, x = Residual(Residual(conv(3)), conv(5), shortcut=conv(3)), random(1, 9, 2, 2, 2)
    chunked = jaxvae.shard(in_chunks, mesh(**axes))(layer, x, (4, 1, 4, 0))
    assert_exact(chunked, nnx.jit(Residual.__call__)(layer, x))


def test_a_block_waits_for_a_shortcut_that_looks_further():
    layer = Residual(jnp.tanh, shortcut=Conv(2, 2, (3, 1, 1), rngs=nnx.Rngs(0)))
    x = random(1, 4, 2, 2, 2)
    assert_exact(jaxvae.shard(in_chunks)(layer, x, (2, 2)), nnx.jit(Residual.__call__)(layer, x))
