"""Resampling, and the forms that `Conv` accepts, on one device and split."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.kernels.conv import Choice
from tests.parallel.helpers import collectives, make_mesh, noise
from tests.reference import assert_exact


@pytest.mark.parametrize("axes", [None, {"time": 2, "height": 4}], ids=str)
def test_upsample_repeats(axes):
    x = noise(1, 3, 5, 2, 2)
    y = jaxvae.shard(nn.Upsample((2, 3, 2)), axes and make_mesh(**axes))(x)
    np.testing.assert_array_equal(y, x.repeat(2, 1).repeat(3, 2).repeat(2, 3))


def test_the_gradient_of_upsample_gathers_nothing():
    mesh, x = make_mesh(height=4), noise(1, 8, 3, 2)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "height")))
    compiled = jax.jit(jax.grad(lambda x: (jaxvae.shard(nn.Upsample(), mesh)(x) ** 2).sum())).lower(placed).compile()
    assert not collectives(compiled)
    assert_exact(compiled(placed), 8 * x)


@pytest.mark.parametrize("mode", ["zeros", "replicate", "circular"])
def test_upsampling_folded_into_a_convolution(mode):
    folded, plain = (nn.Conv(2, 3, (3, 3), padding_mode=mode, upsample=up, rngs=nnx.Rngs(0)) for up in (True, False))
    x = noise(2, 5, 3, 2)
    y = jaxvae.shard(folded, make_mesh(height=4, width=2))(x)
    assert_exact(y, jaxvae.shard(plain)(x.repeat(2, 1).repeat(2, 2)))


@pytest.mark.parametrize(("kernel", "padding"), [((3, 2), "SAME"), ((2, 3, 3), "VALID"), ((3, 3), 2)], ids=str)
def test_conv_is_a_stand_in_for_flaxs(kernel, padding):
    options = {"padding": padding, "feature_group_count": 2, "bias_init": nnx.initializers.normal(1)}
    ours, theirs = (conv(4, 6, kernel, 2, **options, rngs=nnx.Rngs(0)) for conv in (nn.Conv, nnx.Conv))
    x = noise(*(2, 3, 7, 6)[3 - len(kernel) :], 4)
    assert_exact(jaxvae.shard(ours, make_mesh(height=3, width=2))(x), theirs(x))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_stays_half_and_agrees_with_one_device(dtype):
    conv, x = nn.CausalConv(2, 2, rngs=nnx.Rngs(0)), noise(1, 3, 5, 3, 2).astype(dtype)
    y = jaxvae.shard(conv, make_mesh(time=2, height=3))(x)
    assert y.dtype == dtype
    assert_exact(np.float32(y), np.float32(jaxvae.shard(conv)(x)), float(jnp.finfo(dtype).eps))


def test_halos_are_not_concatenated_to_the_block_before_the_kernel(monkeypatch):
    seen, run = [], Choice.run
    monkeypatch.setattr(
        Choice, "run", lambda method, operands, *rest: seen.append(operands) or run(method, operands, *rest)
    )
    jax.eval_shape(jaxvae.shard(nn.CausalConv(2, 7, rngs=nnx.Rngs(0)), make_mesh(height=2)), noise(1, 3, 22, 5, 2))
    (operands,) = seen
    assert operands.x.shape == (1, 3, 11, 5, 2)
    assert operands.above.shape == operands.below.shape == (1, 2 + 3, 1, 5, 2)


def test_group_norm_and_its_gradients_match_flaxs():
    ours, theirs = nn.GroupNorm(6, 3), nnx.GroupNorm(6, 3, rngs=nnx.Rngs(0))
    for norm in (ours, theirs):
        norm.scale[...], norm.bias[...] = noise(6, seed=1), noise(6, seed=2)

    def gradients(call, norm):
        def loss(norm, x):
            return jnp.sin(call(norm)(x)).sum()

        weights, x = jax.jit(jax.grad(loss, (0, 1)))(norm, noise(2, 3, 5, 2, 6))
        return weights.scale[...], weights.bias[...], x

    actual = gradients(lambda norm: jaxvae.shard(norm, make_mesh(time=2, height=4)), ours)
    jax.tree.map(assert_exact, actual, gradients(lambda norm: norm, theirs))


def conv(*args, **options):
    return nn.Conv(2, 2, *args, **options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: conv((3,)), "must be .height, width."),
        (lambda: conv((3, 3), (1, 1, 1)), "one for each of 2"),
        (lambda: conv((3, 3), padding="reflect"), "padding_mode says"),
        (lambda: conv((3, 3), feature_group_count=3), "must divide"),
        (lambda: conv((3, 3), 2, upsample=True), "Put an Upsample layer"),
        (lambda: conv((3, 3))(noise(1, 2, 4, 4)), "channels-last"),
        (lambda: conv((3, 3, 3))(noise(1, 4, 4, 2)), "3-D convolution takes"),
        (lambda: conv((3, 3), padding="VALID")(noise(1, 2, 4, 2)), "smaller than the kernel"),
        (lambda: nn.Pad((1, 1)), "two or three pairs"),
        (lambda: nn.Upsample((2, 0)), "whole numbers"),
        (lambda: nn.GroupNorm(6, 4), "must divide"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
