"""`jaxvae.stream` gives what the whole clip gives, or refuses and names the layer."""

import functools
import random

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.nn import Adapter
from tests.parallel.helpers import EXPLICIT, make_mesh, noise, random_mesh, seeds
from tests.reference import assert_exact

X = noise(2, 7, 3, 2, 4)


def make(kind, *args, **options):
    """With random weights from NumPy, which need no compiling."""
    layer = nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda w: jnp.asarray(0.4 * noise(*w.shape, seed=w.size)), layer)


def causal(kernel=3, stride=1, **options):
    return make(nn.CausalConv, 4, 4, (kernel, 1, 1), (stride, 1, 1), **options)


def ahead():
    return make(nn.Conv, 4, 4, (3, 1, 1))


class Model(nnx.Module):
    def __init__(self, fn, **layers):
        self.fn = fn
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, x):
        return self.fn(self, x)


def streamed(step, x, lengths):
    state, results = None, []
    for i, chunk in enumerate(np.split(x, np.cumsum(lengths)[:-1], 1)):
        y, state = step(chunk, state, last=i == len(lengths) - 1)
        results.append(y)
    return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *results)


def check(model, lengths=(1, 4, 2, 0), mesh=None, x=X, **options):
    actual = streamed(jaxvae.stream(model, mesh, **options), x, lengths)
    jax.tree.map(assert_exact, actual, jaxvae.shard(model)(x))


def random_layer(rng):
    kernel = rng.randint(1, 4)
    stride, mode = rng.randint(1, min(kernel, 2)), rng.choice(["zeros", "replicate"])
    shape, strides = (kernel, 1, 1), (stride, 1, 1)
    padding = ((rng.randrange(kernel), rng.randrange(kernel)), 0, 0)
    crops = ((rng.randint(0, 2), rng.randint(0, 2)), 0, 0)
    return rng.choice(
        [
            lambda: causal(kernel, stride, time_padding_mode=mode),
            lambda: make(nn.Conv, 4, 4, shape, strides, padding=padding, padding_mode=mode),
            lambda: make(nn.ConvTranspose, 4, 4, shape, (2, 1, 1), padding=crops, output_padding=(stride - 1, 0, 0)),
            lambda: nn.MaxPool(shape, strides, padding=padding),
            lambda: nn.AvgPool(shape, strides, padding=padding, padding_mode=mode),
            lambda: nn.Resize((stride + 1, 1, 1), rng.choice(["linear", "linear", "nearest"])),
            lambda: nn.Pad(((rng.randint(-2, 2), rng.randint(-2, 2)), (0, 0), (0, 0)), mode),
            lambda: nn.Chain(nn.Upsample((3, 1, 1)), nn.PixelUnshuffle((3, 1, 1)), causal_to_four()),
            lambda: nn.Residual(nn.RMSNorm(4), ahead(), shortcut=rng.choice([None, Model(twice, conv=ahead())])),
            lambda: nn.Residual(nn.Resize((2, 1, 1)), shortcut=nn.Upsample((2, 1, 1))),
            lambda: make(nn.Attention, 4, nn.GroupNorm(4, 2, per_frame=True), num_heads=2),
        ]
    )()


def causal_to_four():
    return make(nn.CausalConv, 12, 4, (2, 1, 1))


def twice(model, x):
    return model.conv(jnp.tanh(model.conv(x)))


def with_plain_code_between(model, x):
    for layer in model.layers:
        y = layer(x)
        x = jnp.tanh(y.reshape(len(y) * y.shape[1], -1)).reshape(y.shape)
    return x


@pytest.mark.parametrize("seed", seeds(1, 20))
def test_random_models_in_random_chunks(seed):
    rng = random.Random(seed)
    layers = [random_layer(rng) for _ in range(3)]
    model = Model(with_plain_code_between, layers=nnx.List(layers)) if seed % 3 else nn.Chain(*layers)
    lengths = [rng.choice([1, 1, 2, 3]) for _ in range(3)]
    lengths += [20 - sum(lengths), rng.choice([0, 0, 1])]
    check(model, lengths, random_mesh(rng) if seed % 2 else None, noise(1, sum(lengths), 3, 2, 4))


def test_a_layer_used_twice_on_a_mesh_with_an_explicit_state():
    traces = []
    model = Model(lambda m, x: traces.append(1) or x + twice(m, x), conv=make(nn.CausalConv, 4, 4))
    step = jaxvae.stream(model, make_mesh(EXPLICIT, time=2, height=2))
    first, state = step(X[:, :3])
    second, after = step(X[:, 3:5], state)
    count = len(traces)
    np.testing.assert_array_equal(step(X[:, 3:5], state)[0], second)
    third, _ = step(X[:, 5:], jax.device_get(after))
    assert len(traces) == count
    assert_exact(np.concatenate([first, second, third], 1), jaxvae.shard(model)(X))


def test_plain_code_follows_a_stride_and_chunks_that_give_no_frames():
    model = Model(with_plain_code_between, layers=nnx.List([nn.AvgPool((2, 1, 1)), causal(2)]))
    check(model, (1, 1, 1, 4, 0))


def test_a_model_that_takes_only_odd_lengths():
    layers = {"down": causal(3, 2), "crop": nn.Pad(((-1, 0), (0, 0), (0, 0)))}
    check(Model(lambda m, x: x + m.crop(m.down(x).repeat(2, 1)), **layers), (3, 4))


def test_a_chunk_that_ends_with_a_window_does_not_restart_the_padding():
    check(causal(2, 2, time_padding_mode="replicate"), (1, 4, 1), x=X[:, :6])


def per_frame_code(m, x):
    b, t, *frame = x.shape
    images = m.images(m.flax_conv(m.conv(x)).reshape(b * t, *frame)) + jnp.repeat(m.code[...], t, 0)
    tokens = m.norm(images).reshape(b, t, -1, 4)
    y = jnp.cumsum(jax.nn.softmax(m.attention(tokens, decode=False), -2), -1).reshape(x.shape)
    y = jnp.concatenate([jnp.sort(y, 2)[..., ::-1, :3], jnp.ones_like(y[..., :1])], -1).at[..., 0].add(y[..., 1])
    y = jax.image.resize(m.dropout(y), (b, t, 6, 2, 4), "linear").repeat(2, 1)
    return {"video": m.conv(nnx.avg_pool(y, (2, 1), (2, 1))), "means": y.mean((2, 3))}


def test_flaxs_layers_and_plain_code_may_do_anything_to_each_frame():
    layers = {
        "conv": causal(),
        "flax_conv": make(nnx.Conv, 4, 4, (3, 3)),
        "images": nn.Chain(nn.GroupNorm(4, 2), jax.nn.relu, make(nn.Conv, 4, 4, (3, 3))),
        "code": nnx.Param(jnp.asarray(noise(2, 1, 1, 4))),
        "norm": make(nnx.GroupNorm, 4, 2),
        "attention": make(nnx.MultiHeadAttention, 2, 4),
        "dropout": nnx.Dropout(0.5, deterministic=True),
    }
    check(Model(per_frame_code, **layers), (1, 6))


def test_gradients_pass_through_a_stream():
    def loss(model, x, lengths):
        step, state, total = jaxvae.stream(model, remat=True), None, 0
        for i, chunk in enumerate(jnp.split(x, np.cumsum(lengths)[:-1], 1)):
            y, state = step(chunk, state, last=i == len(lengths) - 1)
            total += jnp.sin(y).sum()
        return total

    model = Model(twice, conv=nn.Residual(ahead(), jax.nn.relu))
    actual, expected = (jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(model, X, n) for n in ((3, 4), (7,)))
    jax.tree.map(assert_exact, actual, expected)


class Forgetful(nn.Layer):
    def __init__(self):
        self.conv = causal()

    def advance(self, x, state, step):
        return self.conv(x), None


MIXERS = {
    "GroupNorm": lambda: nn.GroupNorm(4, 2),
    "Flax's GroupNorm": lambda: make(nnx.GroupNorm, 4, 2),
    "Flax's Conv": lambda: make(nnx.Conv, 4, 4, (3, 1, 1)),
    "BatchNorm in training": lambda: make(nnx.BatchNorm, 4),
    "Dropout in training": lambda: nnx.Dropout(0.5, broadcast_dims=(1,), rngs=nnx.Rngs(0)),
    "in a chain": lambda: nn.Chain(causal(), make(nnx.GroupNorm, 4, 2)),
    "in an attention": lambda: make(nn.Attention, 4, nn.GroupNorm(4, 2)),
    "circular time": lambda: make(nn.Conv, 4, 4, (3, 1, 1), padding_mode="circular"),
    "aligned corners": lambda: nn.Resize((2, 1, 1), align_corners=True),
    "forgotten state": Forgetful,
    "shortcut round a look-ahead": lambda: Model(lambda m, x: x + m.conv(x), conv=ahead()),
    "layer inside jit": lambda: Model(lambda m, x: jax.jit(lambda x: m.conv(x))(x), conv=causal()),
    "time as height": lambda: Model(lambda m, x: m.conv(x.swapaxes(1, 2)).swapaxes(1, 2), conv=causal()),
    "time as the height of images": lambda: Model(
        lambda m, x: m.pool(x.reshape(2, -1, 6, 4)).reshape(x.shape), pool=nn.MaxPool((3, 1), 1, padding=(1, 0))
    ),
    "a chain that mixes images": lambda: Model(
        lambda m, x: m.chain(x.reshape(-1, 3, 2, 4)).reshape(x.shape), chain=nn.Chain(lambda x: x - x.mean(0))
    ),
}
CODE = {
    "mean": lambda x: x - x.mean(1, keepdims=True),
    "cumsum": lambda x: x.cumsum(1),
    "flip": lambda x: x[:, ::-1],
    "roll": lambda x: jnp.roll(x, 1, 1),
    "shift": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0)] + [(0, 0, 0)] * 3),
    "sort": lambda x: jnp.sort(x, 1),
    "fft": lambda x: jnp.fft.fft(x, axis=1).real,
    "slice": lambda x: x[:, 1:],
    "first frame": lambda x: x.at[:, 0].set(0),
    "pool": lambda x: nnx.max_pool(x, (3, 1, 1), padding="SAME"),
    "resize": lambda x: jax.image.resize(x, (2, 2 * x.shape[1], 3, 2, 4), "linear"),
    "attention": lambda x: jnp.einsum("bthwc,bshwc,bshwd->bthwd", x, x, x),
    "scan": lambda x: lax.scan(lambda s, x: (s + x, s + x), x[:, 0] * 0, x.swapaxes(0, 1))[1].swapaxes(0, 1),
    "scrambling reshape": lambda x: x.swapaxes(0, 1).reshape(x.shape),
    "tile": lambda x: jnp.tile(x, (1, 2, 1, 1, 1)),
    "position": lambda x: x + jnp.arange(x.shape[1])[None, :, None, None, None],
    "position by NumPy": lambda x: x + np.arange(x.shape[1])[None, :, None, None, None],
    "alternating": lambda x: x * jnp.tile(jnp.array([1.0, -1.0]), x.shape[1] // 2)[None, :, None, None, None],
    "length": lambda x: x / x.shape[1],
    "parity": lambda x: x * (1 + x.shape[1] % 2),
    "short clips": lambda x: -x if x.shape[1] < 5 else x,
    "short clips repeat": lambda x: x if x.shape[1] < 5 else x.repeat(2, 1),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}
MIXERS |= {name: functools.partial(Model, lambda _, x, fn=fn: fn(x)) for name, fn in CODE.items()}


@pytest.mark.parametrize("case", MIXERS)
def test_what_cannot_be_exact_is_refused_by_name(case):
    model = Model(lambda m, x: m.block(jnp.tanh(x)), block=MIXERS[case]())
    with pytest.raises(ValueError, match=r"^(block|Model)\S* ?(\(\w+\))? cannot be streamed") as refusal:
        jaxvae.stream(model)(X[:, :2])
    assert case.startswith("short clips") or str(refusal.value).startswith("block")


def test_an_adapter_makes_a_layer_of_any_module():
    model, state, results = Model(twice, conv=causal()), None, []
    for i in range(2):
        y, state = nn.Chain(Adapter(model)).advance(jnp.asarray(X[:, i : i + 1]), state, nn.Step(not i, False))
        results.append(y)
    assert_exact(np.concatenate(results, 1), jaxvae.shard(model)(X[:, :2]))


def test_mistakes_are_named():
    step = jaxvae.stream(causal())
    _, state = step(X)
    mistakes = {
        "For one frame": lambda: step(X[:, 0]),
        "not what the previous step returned": lambda: step(X, (X, state)),
        "belongs to a stream with the frames": lambda: step(X[:1], state),
        "belongs to a stream with another model": lambda: jaxvae.stream(ahead())(X, state),
        "belongs to a stream with the split": lambda: jaxvae.stream(causal(), make_mesh(time=2))(X, state),
        "ended by last=True": lambda: step(X, step(X, state, last=True)[1]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_streaming_a_model_again_reuses_its_program():
    traces = []

    def counted(model, x):
        traces.append(x.shape)
        return model.conv(x)

    model = Model(counted, conv=causal())
    jaxvae.stream(model, max_frames=9)(X)
    before = len(traces)
    jaxvae.stream(model, max_frames=9)(X)
    assert len(traces) == before > 0
