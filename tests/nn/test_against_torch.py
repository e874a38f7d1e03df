"""Layers against PyTorch, in value and gradient, over random geometries and meshes, with their collectives counted."""

import random

import jax
import numpy as np
import pytest
from flax import nnx
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.parallel.mesh import constrain
from tests.parallel.helpers import collectives, make_mesh, noise, random_mesh, seeds
from tests.reference import assert_exact

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draw(rng, *options):
    return tuple(rng.choice(options) for _ in range(3))


def in_rank(rank, neutral, values):
    """`values` for (time, height, width), with time left alone by a 2-D layer."""
    return values if rank == 3 else (neutral, *values[1:])


# Each case gives a layer, the same in PyTorch as a function of a video and our weights, and a size that it takes.


def conv_transpose(rng, rank):
    kernel, strides, dilation = (in_rank(rank, 1, draw(rng, *n)) for n in ((1, 2, 3, 4, 5), (1, 2, 2, 3), (1, 1, 2)))
    padding, groups = in_rank(rank, 0, draw(rng, 0, 1, 2, 3)), rng.randint(1, 2)
    extra = tuple(rng.randrange(max(pair)) for pair in zip(strides, dilation, strict=True))
    options = {"padding": padding[-rank:], "output_padding": extra[-rank:], "kernel_dilation": dilation[-rank:]}
    layer = nn.ConvTranspose(
        4, 6, kernel[-rank:], strides[-rank:], **options, feature_group_count=groups, rngs=nnx.Rngs(0)
    )

    def reference(x, weights):
        taps = weights["kernel"].reshape(*kernel, 4 // groups, groups, -1).permute(4, 3, 5, 0, 1, 2).flatten(0, 1)
        return F.conv_transpose3d(x, taps, weights["bias"], strides, padding, extra, groups, dilation)

    return layer, reference, [rng.randint(1, 6) + 2 * p for p in padding]


def pool(rng, rank, ours, theirs):
    kernel, strides = (in_rank(rank, 1, draw(rng, 1, 2, 3, 4)) for _ in range(2))
    padding = tuple(rng.randint(0, k // 2) for k in kernel)
    layer = ours(kernel[-rank:], strides[-rank:], padding=padding[-rank:])
    return layer, lambda x, _: theirs(x, kernel, strides, padding), [k + rng.randint(0, 9) for k in kernel]


def max_pool(rng, rank):
    return pool(rng, rank, nn.MaxPool, F.max_pool3d)


def avg_pool(rng, rank):
    return pool(rng, rank, nn.AvgPool, F.avg_pool3d)


def resize(rng, rank):
    factors = in_rank(rank, 1, draw(rng, 2, 2, 3, 4, 1, 0.5, 1.5, 2.3))
    method, corners = rng.choice([("linear", False)] * 2 + [("linear", True), ("nearest", None)])
    options = {"scale_factor": factors, "mode": method.replace("linear", "trilinear"), "align_corners": corners}
    layer = nn.Resize(factors[-rank:], method, align_corners=bool(corners))
    return layer, lambda x, _: F.interpolate(x, **options), [rng.randint(2, 9) for _ in factors]


def shuffled(x, frames, side):
    y = x.unflatten(1, (-1, frames, side * side)).permute(0, 4, 2, 1, 3, 5, 6).flatten(1, 2).flatten(2, 3)
    return F.pixel_shuffle(y, side).transpose(1, 2)


def pixel_shuffle(rng, rank):
    frames, side = (1, 2) if rank == 2 else rng.choice([(2, 1), (4, 1), (2, 2), (3, 2)])
    layer = nn.PixelShuffle(side if rank == 2 else (frames, side, side))
    return layer, lambda x, _: shuffled(x, frames, side), [*draw(rng, *range(1, 8)), 2 * frames * side**2]


def pixel_unshuffle(rng, rank):
    frames, side = 1 if rank == 2 else rng.randint(2, 3), rng.randint(2, 3)

    def reference(x, _):
        y = F.pixel_unshuffle(x.transpose(1, 2), side).unflatten(2, (4, -1)).unflatten(1, (-1, frames))
        return y.permute(0, 3, 2, 4, 1, 5, 6).flatten(1, 3)

    layer = nn.PixelUnshuffle(side if rank == 2 else (frames, side, side))
    return layer, reference, [rng.randint(1, 5) * factor for factor in (frames, side, side)]


def frame_norm(rng, _):
    groups = rng.choice([1, 2, 4])

    def reference(x, weights):
        y = F.group_norm(x.transpose(1, 2).flatten(0, 1), groups, weights["scale"], weights["bias"], 1e-6)
        return y.unflatten(0, (len(x), -1)).transpose(1, 2)

    return nn.GroupNorm(4, groups, per_frame=True), reference, draw(rng, *range(2, 9))


def attention(rng, _):
    heads = rng.choice([2, 3, 4])

    def reference(x, weights):
        tokens = x.permute(3, 4, 0, 2, 1).flatten(2, 3).flatten(0, 1)
        inward, outward = ((weights[f"{n}.kernel"][0, 0].T, weights[f"{n}.bias"]) for n in ("to_qkv", "proj"))
        y, _ = F.multi_head_attention_forward(*[tokens] * 3, 12, heads, *inward, None, None, False, 0, *outward)
        return x + y.reshape(*x.shape[3:], len(x), -1, 12).permute(2, 4, 3, 0, 1)

    return nn.Attention(12, None, num_heads=heads, rngs=nnx.Rngs(0)), reference, [*draw(rng, *range(1, 7)), 12]


def circular(rng, rank):
    pairs = in_rank(rank, (0, 0), tuple(zip(draw(rng, 0, 1, 2, 3), draw(rng, 0, 1, 2, 3), strict=True)))
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    return nn.Pad(pairs[-rank:], "circular"), lambda x, _: F.pad(x, amounts, "circular"), draw(rng, *range(3, 10))


def cropping(rng, rank):
    pairs = in_rank(rank, (0, 0), tuple(zip(draw(rng, -2, -1, 0, 1), draw(rng, -2, -1, 0, 1), strict=True)))
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    return nn.Pad(pairs[-rank:]), lambda x, _: F.pad(x, amounts), draw(rng, *range(5, 10))


CASES = [conv_transpose, max_pool, avg_pool, resize, pixel_shuffle, pixel_unshuffle, frame_norm, attention, circular]


def both_ways(mesh):
    def run(layer, x, cotangent):
        y, pull_back = jax.vjp(lambda layer, x: layer(x), layer, x)
        return y, *pull_back(cotangent)

    return jax.jit(jaxvae.shard(run, mesh))


def by_name(layer):
    return {".".join(path): variable[...] for path, variable in nnx.to_flat_state(nnx.state(layer))}


@pytest.mark.parametrize("seed", seeds(1, 10))
@pytest.mark.parametrize("case", [*CASES, cropping])
def test_random_geometry_on_a_random_mesh(case, seed):
    rng = random.Random(f"{case.__name__} {seed}")
    layer, reference, size = case(rng, 2 + seed % 2)
    layer = jax.tree.map(lambda w: 0.4 * noise(*w.shape, seed=w.size), layer)
    x = noise(rng.randint(1, 2), *(*size, 4)[:4])
    if case is max_pool:
        x = np.round(x - 2)  # Negative values show a border of zeros, and ties show which maximum gets the gradient.

    theirs = {name: torch.tensor(np.asarray(w), requires_grad=True) for name, w in {"x": x, **by_name(layer)}.items()}
    expected = reference(theirs["x"].movedim(-1, 1), theirs).movedim(1, -1)
    cotangent = noise(*expected.shape, seed=1)
    expected.backward(torch.tensor(cotangent))

    y, layer_gradient, x_gradient = both_ways(random_mesh(rng))(layer, x, cotangent)
    assert_exact(y, expected.detach())
    for name, gradient in {"x": x_gradient, **by_name(layer_gradient)}.items():
        assert_exact(gradient, theirs[name].grad)


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("case", CASES)
def test_neither_pass_gathers_the_picture(case, seed):
    """What a device receives does not grow with the height, whether or not that divides."""
    rng = random.Random(f"{case.__name__} {seed}")
    layer, _, size = case(rng, 2 + seed % 2)
    mesh, height = make_mesh(height=4), 240 + 6 * (seed // 2)
    x = jax.ShapeDtypeStruct((1, size[0], height, *(*size, 4)[2:4]), jnp.float32)

    def loss(layer, x):
        return jax.grad(lambda layer, x: jnp.sin(layer(x)).sum(), (0, 1))(layer, x)

    def reduced(layer, x):
        gradients = loss(layer, constrain(x))
        return gradients[0], jnp.sin(gradients[1]).sum()

    moved = collectives(jax.jit(jaxvae.shard(reduced, mesh)).lower(layer, x).compile())
    weights = max((w.size for w in jax.tree.leaves(layer)), default=1)
    y = jax.eval_shape(layer, x)
    row = max(x.size / x.shape[2], y.size / y.shape[2])
    for collective in moved:
        if not (case is attention and collective.kind == "all-to-all"):
            assert collective.kind in ("all-reduce", "collective-permute")
            assert collective.size <= (64 * weights if collective.kind == "all-reduce" else 16 * row)


@pytest.mark.parametrize(
    ("layer", "halos"),
    [
        (nn.ConvTranspose(2, 2, (4, 4), 2, padding=1, rngs=nnx.Rngs(0)), 2),
        (nn.MaxPool((3, 3), 2, padding=1), 1),
        (nn.AvgPool((2, 2), 2), 0),
        (nn.Resize((2, 2)), 2),
        (nn.PixelUnshuffle(2), 0),
        (nn.Conv(2, 2, (3, 3), padding_mode="circular", rngs=nnx.Rngs(0)), 4),
    ],
    ids=lambda x: type(x).__name__,
)
def test_only_single_rows_travel_at_the_usual_geometries(layer, halos):
    moved = collectives(jax.jit(jaxvae.shard(layer, make_mesh(height=4))).lower(noise(1, 32, 6, 2)).compile())
    assert [(c.kind, c.shape[2]) for c in moved] == [("collective-permute", 1)] * halos


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.MaxPool(2), "must be .height, width."),
        (lambda: nn.MaxPool((2, 2), padding=2), "less than kernel_size"),
        (lambda: nn.AvgPool((2, 2), padding="SAME"), "must be numbers"),
        (lambda: nn.AvgPool((3, 3))(noise(1, 2, 4, 1)), "smaller than the window"),
        (lambda: nn.Resize((2, 2), "bilinear"), "choose one of"),
        (lambda: nn.Resize((2, 0)), "positive numbers"),
        (lambda: nn.PixelShuffle(2)(noise(1, 2, 2, 6)), "multiple of 4 channels"),
        (lambda: nn.PixelUnshuffle(2)(noise(1, 3, 2, 1)), "multiples of"),
        (lambda: nn.ConvTranspose(2, 2, (3, 3), 2, output_padding=2, rngs=nnx.Rngs(0)), "below the stride"),
        (lambda: nn.Attention(6, None, num_heads=4, rngs=nnx.Rngs(0)), "must divide"),
        (lambda: nn.Pad(((-1, -1), (0, 0)))(noise(1, 2, 2, 1)), "leaves nothing"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
