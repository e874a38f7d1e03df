"""Attention and GroupNorm look at every position, so they are where padding would leak."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.parallel.collectives._attention import frame_attention
from tests.parallel.helpers import collectives, make_mesh, noise
from tests.reference import assert_exact


def dense_attention(q, k, v, causal):
    batch, frames, height, width, channels = q.shape
    frame = np.arange(frames).repeat(height * width)
    seen = frame[:, None] >= frame if causal else frame[:, None] == frame
    flat = [x.reshape(batch, -1, 1, channels) for x in (q, k, v)]
    return jax.nn.dot_product_attention(*flat, mask=seen).reshape(q.shape)


@pytest.mark.parametrize(
    ("axes", "frames", "causal", "collective"),
    [
        ({"height": 4}, 1, False, "all-gather"),
        ({"height": 4}, 2, False, "all-to-all"),
        ({"height": 2, "width": 3}, 3, False, "all-to-all"),
        ({"time": 2, "height": 4}, 3, False, "all-to-all"),
        ({"time": 2, "width": 3}, 3, True, "all-gather"),
    ],
    ids=str,
)
def test_attention_and_its_gradients_leave_padding_out(axes, frames, causal, collective):
    def both_ways(attention):
        def run(*arrays):
            y, pull_back = jax.vjp(lambda *arrays: attention(*arrays, causal=causal), *arrays)
            return y, pull_back(y)

        return jax.jit(run)

    arrays, sharded = (
        [noise(2, frames, 5, 2, 4, seed=i) for i in range(3)],
        jaxvae.shard(frame_attention, make_mesh(**axes)),
    )
    jax.tree.map(assert_exact, both_ways(sharded)(*arrays), both_ways(dense_attention)(*arrays))
    traced = str(jax.make_jaxpr(lambda *arrays: sharded(*arrays, causal=causal))(*arrays))
    assert [name for name in ("all-gather", "all-to-all") if name.replace("-", "_") in traced] == [collective]


def group_norm_in_float64(x, groups):
    grouped = x.astype(np.float64).reshape(len(x), -1, groups, x.shape[-1] // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    return (centred / np.sqrt(centred.var((1, 3), keepdims=True) + 1e-6)).reshape(x.shape)


@pytest.mark.parametrize("axes", [None, {"height": 4}, {"batch": 2, "time": 2, "width": 2}, {"height": 8}], ids=str)
def test_group_norm_is_stable_and_leaves_padding_out(axes):
    x = 100 + 0.01 * noise(3, 3, 6, 5, 8)
    assert_exact(jaxvae.shard(nn.GroupNorm(8, 2), axes and make_mesh(**axes))(x), group_norm_in_float64(x, 2))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_group_norm_sends_only_statistics(dtype):
    mesh, x = make_mesh(height=4), (100 + noise(2, 3, 16, 6, 8)).astype(dtype)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, None, "height")))
    compiled = jax.jit(jaxvae.shard(nn.GroupNorm(8, 2), mesh)).lower(placed).compile()
    assert max(collective.size for collective in collectives(compiled)) <= 2 * 8
    rounding = max(float(jnp.finfo(dtype).eps), 1e-4)
    assert_exact(np.asarray(compiled(placed), np.float64), group_norm_in_float64(x, 2), rounding)
