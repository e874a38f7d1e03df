"""Causal layers split along time."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax import NamedSharding, P
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from tests.parallel.helpers import collectives, make_mesh, noise
from tests.reference import assert_exact


def causal(kernel, **options):
    return nn.CausalConv(2, 2, kernel, rngs=nnx.Rngs(0), **options)


def split_in_time(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P(None, "time")))


def test_history_travels_in_the_models_dtype():
    mesh = make_mesh(time=2)
    x = split_in_time(noise(1, 8, 3, 3, 2).astype(jnp.bfloat16), mesh)
    # Read before compiling, because XLA widens bfloat16 on a CPU.
    text = jax.jit(jaxvae.shard(causal(3), mesh)).lower(x).as_text()
    (send,) = (line for line in text.splitlines() if "collective_permute" in line)
    assert send.endswith("tensor<1x2x3x3x2xbf16>")


def test_a_time_kernel_of_1_sends_nothing_and_waits_for_nothing():
    mesh, conv, x = make_mesh(time=4), causal((1, 3, 3)), noise(1, 8, 3, 3, 2)
    compiled = jax.jit(jaxvae.shard(conv, mesh)).lower(split_in_time(x, mesh)).compile()
    assert not collectives(compiled)
    assert_exact(compiled(split_in_time(x, mesh)), jaxvae.shard(conv)(x))


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_only_the_first_device_starts_from_the_padding_rule(mode):
    conv = causal((3, 1, 1), time_padding_mode=mode, kernel_init=nnx.initializers.ones)
    x = np.broadcast_to(np.arange(1, 7, dtype=np.float32)[None, :, None, None, None], (1, 6, 1, 1, 2))
    sums = jaxvae.shard(conv, make_mesh(time=3))(x)
    assert (np.asarray(sums)[0, :, 0, 0, 0] / 2).tolist() == [
        *{"zeros": [1, 3], "replicate": [3, 4]}[mode],
        6,
        9,
        12,
        15,
    ]


def test_gradients_do_not_stop_at_the_send():
    sharded = jaxvae.shard(causal((3, 1, 1), kernel_init=nnx.initializers.ones), make_mesh(time=2))
    gradient = jax.jit(jax.grad(lambda x: sharded(x)[0, 3, 0, 0, 0]))(noise(1, 6, 1, 1, 2))
    assert np.asarray(gradient)[0, :, 0, 0, 0].tolist() == [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("axes", "chunks", "options"),
    [
        ({"time": 4}, (1, 6, 2), {}),
        ({"batch": 2, "time": 3}, (4, 1, 5), {"strides": (2, 1, 1), "time_padding_mode": "replicate"}),
        ({"time": 2, "height": 2, "width": 2}, (1, 1, 3), {"kernel_dilation": (2, 1, 1), "padding_mode": "reflect"}),
    ],
    ids=str,
)
def test_chunks_of_any_length_continue_the_clip(axes, chunks, options):
    def in_chunks(layer, x):
        state, results = None, []
        for i, chunk in enumerate(jnp.split(x, np.cumsum(chunks)[:-1], 1)):
            y, state = layer.advance(chunk, state, nn.Step(first=i == 0, last=i == len(chunks) - 1))
            results.append(y)
        return jnp.concatenate(results, 1)

    def run(function, x):
        y, pull_back = jax.vjp(functools.partial(function, layer), x)
        return y, pull_back(y)

    layer, x = nn.Chain(nn.RMSNorm(2, silu=True), causal(3, **options)), noise(3, sum(chunks), 5, 3, 2)
    actual = jax.jit(functools.partial(run, jaxvae.shard(in_chunks, make_mesh(**axes))))(x)
    jax.tree.map(assert_exact, actual, jax.jit(functools.partial(run, nn.Chain.__call__))(x))
