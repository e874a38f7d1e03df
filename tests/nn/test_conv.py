"""Sharded convolution and padding against PyTorch, over random geometries and those that other code gets wrong."""

import copy
import random

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from tests.parallel.helpers import collectives, make_mesh, noise, random_mesh, seeds
from tests.reference import assert_exact

torch = pytest.importorskip("torch")

MODES = ("zeros", "replicate", "reflect", "circular")


def torch_pad(x, padding, modes):
    """Pads a channels-first video one dimension at a time."""
    for dimension, (pair, mode) in enumerate(zip(padding, modes, strict=True)):
        amounts = [0, 0] * (2 - dimension) + list(pair) + [0, 0] * dimension
        x = torch.nn.functional.pad(x, amounts, "constant" if mode == "zeros" else mode)
    return x


def check(mesh, shape, kernel, strides, dilation, padding, modes, groups=1, causal=False, gradients=False):
    """`shape` is (batch, time, height, width). The geometry has an entry for time; a `kernel[0]` of None is 2-D."""
    first = int(kernel[0] is None)
    options = {"kernel_dilation": dilation[first:], "feature_group_count": groups, "rngs": nnx.Rngs(0)}
    options |= {"padding": padding[first or causal :], "padding_mode": modes[first or causal :]}
    options |= {"kernel_init": lambda _, size, __: noise(*size, seed=1), "bias_init": lambda _, size, __: noise(*size)}
    if causal:
        options["time_padding_mode"] = modes[0]
    conv = (nn.CausalConv if causal else nn.Conv)(2 * groups, 3 * groups, kernel[first:], strides[first:], **options)

    x = noise(*shape, 2 * groups, seed=2)
    tx, weight = (torch.tensor(np.asarray(a), requires_grad=True) for a in (x, conv.kernel[...]))
    expected = torch.nn.functional.conv3d(
        torch_pad(tx.movedim(-1, 1), padding, modes),
        (weight[None] if first else weight).permute(4, 3, 0, 1, 2),
        torch.tensor(np.asarray(conv.bias[...])),
        stride=strides,
        dilation=dilation,
        groups=groups,
    ).movedim(1, -1)
    if not gradients:
        return assert_exact(jaxvae.shard(conv, mesh)(x), expected.detach())

    @jax.jit
    def both_ways(conv, x, cotangent):
        y, pull_back = jax.vjp(lambda conv, x: jaxvae.shard(conv, mesh)(x), conv, x)
        return y, pull_back(jax.device_put(cotangent, jax.typeof(y).sharding.update(mesh=mesh)))

    cotangent = noise(*expected.shape, seed=3)
    y, (conv_gradient, x_gradient) = both_ways(conv, x, cotangent)
    expected.backward(torch.tensor(cotangent))
    assert_exact(y, expected.detach())
    assert_exact(x_gradient, tx.grad)
    assert_exact(conv_gradient.kernel[...], weight.grad)
    assert_exact(conv_gradient.bias[...], cotangent.sum((0, 1, 2, 3)))


def random_dimension(rng, causal=False):
    """Size, kernel, stride, dilation, padding and mode, with at least one result."""
    while True:
        size, kernel, dilation = rng.randint(1, 13), rng.randint(1, 4), rng.choice([1, 1, 2, 3])
        reach, mode = (kernel - 1) * dilation + 1, rng.choice(MODES[:2] if causal else MODES)
        padding = (reach - 1, 0) if causal else (rng.randint(0, 3), rng.randint(0, 3))
        if size + sum(padding) >= reach and (mode in MODES[:2] or max(padding) < size):
            return size, kernel, rng.choice([1, 1, 2, 3]), dilation, padding, mode


@pytest.mark.parametrize("seed", seeds(24, 72))
def test_random_geometry_on_a_random_mesh(seed):
    rng, form = random.Random(seed), ("2-D", "3-D", "causal")[seed % 3]
    time = (
        (rng.randint(1, 3), None, 1, 1, (0, 0), "zeros") if form == "2-D" else random_dimension(rng, form == "causal")
    )
    sizes, *geometry = zip(time, random_dimension(rng), random_dimension(rng), strict=True)
    shape, groups = (rng.randint(1, 3), *sizes), rng.randint(1, 2)
    check(random_mesh(rng), shape, *geometry, groups=groups, causal=form == "causal", gradients=seed % 4 == 0)


@pytest.mark.parametrize(
    ("rows", "devices", "kernel", "stride", "padding"),
    [
        pytest.param(10, 3, 3, 3, 1, id="kernel 3, stride 3"),
        pytest.param(10, 3, 2, 1, 0, id="kernel 2"),
        pytest.param(9, 4, 1, 2, 0, id="kernel 1, stride 2"),
        pytest.param(9, 4, 2, 2, 0, id="kernel 2, stride 2"),
        pytest.param(7, 3, 1, 1, 1, id="kernel 1, padding 1"),
        pytest.param(7, 3, 3, 1, 2, id="kernel 3, padding 2"),
        pytest.param(7, 8, 7, 1, 3, id="shards thinner than the halo"),
        pytest.param(2, 8, 3, 1, 1, id="fewer rows than devices"),
    ],
)
@pytest.mark.parametrize("axis", ["height", "width"])
def test_uneven_shards(axis, rows, devices, kernel, stride, padding):
    geometry = (None, kernel, kernel), (1, stride, stride), (1, 1, 1), ((0, 0), *[(padding, padding)] * 2)
    check(make_mesh(**{axis: devices}), (1, 1, rows, rows), *geometry, ("zeros",) * 3)


@pytest.mark.parametrize("mode", MODES)
def test_padding_is_added_at_the_true_edges_only(mode):
    x, padding = noise(1, 3, 5, 4, 2), ((2, 0), (1, 4), (0, 3))
    y = jaxvae.shard(nn.Pad(padding, mode), make_mesh(time=2, height=2, width=2))(x)
    np.testing.assert_array_equal(y, torch_pad(torch.tensor(x).movedim(-1, 1), padding, [mode] * 3).movedim(1, -1))


def test_the_callers_padding_list_is_not_modified():
    padding = [[1, 2], [0, 1]]
    before = copy.deepcopy(padding)
    model = nn.Chain(nn.Pad(padding), nn.Conv(2, 2, (3, 3), padding=padding, rngs=nnx.Rngs(0)))
    assert jaxvae.shard(model, make_mesh(height=2))(noise(1, 5, 5, 2)).shape == (1, 9, 5, 2)
    assert padding == before


def test_only_halo_rows_travel():
    conv, mesh = nn.CausalConv(2, 2, rngs=nnx.Rngs(0)), make_mesh(height=4)
    x = jax.device_put(noise(1, 3, 32, 5, 2), jax.NamedSharding(mesh, jax.P(None, None, "height")))
    moved = collectives(jax.jit(jaxvae.shard(conv, mesh)).lower(x).compile())
    assert [(c.kind, c.size) for c in moved] == [("collective-permute", (2 + 3) * 5 * 2)] * 2
