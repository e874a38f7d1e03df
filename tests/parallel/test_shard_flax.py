"""Whatever `nnx.jit` does with a function, `shard` does on a mesh."""

import concurrent.futures
import functools
import random
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.parallel import unsplit
from tests.parallel.helpers import AUTO, EXPLICIT, make_mesh, noise, random_mesh, seeds
from tests.reference import assert_exact

X = noise(2, 4, 8, 4, 3)
KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def from_numpy(_, shape, dtype):
    return jnp.asarray(0.3 * noise(*shape, seed=len(shape)))


def conv(kind=nn.Conv):
    return kind(3, 3, (3, 3), kernel_init=from_numpy, bias_init=from_numpy, rngs=nnx.Rngs(0))


class Tally(nnx.Module):
    """State of the less usual kinds: bare arrays, and a Python number in a variable."""

    def __init__(self):
        self.total, self.calls, self.table = jnp.zeros(3), nnx.Variable(0), jnp.arange(3.0)

    def __call__(self, x):
        self.calls.set_value(self.calls.get_value() + 1)
        return x + self.table[None, None, None, None] * self.calls.get_value()


def random_model(rng):
    rngs, shared = nnx.Rngs(1), conv()
    makers = [
        conv,
        lambda: shared,
        lambda: conv(nnx.Conv),
        lambda: unsplit(conv()),
        lambda: functools.partial(conv()),
        lambda: nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
        lambda: nnx.Dropout(0.3, rngs=rngs),
        lambda: nn.GroupNorm(3, 1, silu=True),
        Tally,
    ]
    first, *inner = (make() for make in rng.choices(makers, k=3))
    return nn.Chain(first, nn.Residual(*inner), shared)


def training_step(model, optimizer, metrics, rngs, batch, weight, number):
    def loss(model, x):
        return weight * jnp.sin(model(x)).mean() / (1 + number)

    x = batch["x"] + rngs.noise.normal(batch["x"].shape)
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    metrics.update(loss=value)
    return {"loss": value, "constant": 0.5}


def numbers(*nodes):
    leaves = jax.tree.leaves(nnx.state(nodes))
    return [jax.random.key_data(x) if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x for x in leaves]


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_random_training_steps_agree_with_nnx_jit(seed):
    def train(transform):
        rng, traces = random.Random(seed), []
        model = random_model(rng)
        rate = optax.linear_schedule(0.01, 0.1, 3)
        rule = rng.choice([optax.sgd(rate, 0.9), optax.adam(rate, eps=1e-2), optax.MultiSteps(optax.sgd(rate), 2)])
        metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
        nodes = model, nnx.Optimizer(model, rule, wrt=nnx.Param), metrics, nnx.Rngs(noise=seed)
        step = transform(lambda *args: traces.append(1) or training_step(*args))
        shape = (rng.randint(1, 2), rng.randint(1, 4), rng.randint(3, 9), 4, 3)
        results = [step(*nodes, {"x": noise(*shape, seed=i)}, 1.0 + i, i) for i in range(3)]
        return jax.tree.leaves(results) + numbers(*nodes), len(traces)

    rng = random.Random(-seed - 1)
    actual, traces = train(functools.partial(jaxvae.shard, mesh=random_mesh(rng), remat=seed % 2))
    expected, flax_traces = train(nnx.jit)
    assert traces <= flax_traces
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@KINDS
def test_structure_and_identity_are_kept_and_unchanged_weights_stay_where_they_were(kind):
    def change(model, x):
        model.total += x.sum((0, 1, 2, 3))
        model.seen = nnx.Intermediate(x.max())
        model.label = "used"
        return model, model.calls

    model = Tally()
    table = model.table
    for first in (0, 4):
        same, calls = jaxvae.shard(change, make_mesh(kind, first, height=4))(model, X)
    assert same is model and calls is model.calls and model.table is table
    assert (model.label, model.seen[...], calls.get_value()) == ("used", X.max(), 0)
    assert_exact(model.total, 2 * X.sum((0, 1, 2, 3)))


def test_a_failed_call_leaves_the_model_as_it_was():
    layer = conv()
    kernel = layer.kernel.get_raw_value()
    with pytest.raises(ValueError, match="channels"):
        jaxvae.shard(layer, make_mesh(height=4))(X[..., :2])
    assert layer.kernel.get_raw_value() is kernel


def test_threads_may_call_one_model_at_once():
    layer, x = conv(), X[:1, :1]
    run, kernel = jaxvae.shard(layer, make_mesh(height=2)), layer.kernel.get_raw_value()
    expected, interval = np.asarray(run(x)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda _: (run(x), layer.kernel.get_raw_value()), range(100)))
    finally:
        sys.setswitchinterval(interval)
    for y, seen in results:
        np.testing.assert_array_equal(y, expected)
        assert seen is kernel


def test_a_closed_over_module_may_be_read_while_another_is_changed():
    layer, tally = conv(), Tally()
    run = jaxvae.shard(lambda tally, x: tally(layer(x)), make_mesh(height=2))
    assert_exact(nnx.jit(run)(tally, X), layer(X) + np.arange(3))
    assert tally.calls.get_value() == 1


def test_changes_are_kept_under_flaxs_cached_partial():
    tally = Tally()
    step = nnx.cached_partial(jaxvae.shard(lambda tally, x: tally(x), make_mesh(height=2)), tally)
    step(X), step(X)
    assert tally.calls.get_value() == 2


def test_numbers_are_traced_unless_their_values_are_needed():
    traces = []
    scale = jaxvae.shard(lambda x, k: traces.append(1) or x * k, make_mesh(height=4))
    for kind in (float, int, np.float32):
        for i in range(3):
            assert_exact(scale(X, kind(i + 1)), X * (i + 1))
    assert len(traces) == 3
    crop = jaxvae.shard(lambda x, n, k, how, flip: getattr(jnp, how)(-x if flip else x)[:, :n] * k, make_mesh(height=4))
    assert_exact(crop(X, 2, 0.5, "sin", True), -0.5 * np.sin(X[:, :2]))


GLOBAL = conv()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: functools.partial(layer),
        lambda layer: functools.partial(lambda x, layers: layers[0](x), layers=[layer]),
        lambda layer: lambda x: layer(x),
        lambda layer: lambda x, layer=layer: layer(x),
        lambda layer: lambda x: GLOBAL(x),
        lambda layer: unsplit(layer),
        lambda layer: unsplit(layer.__call__),
    ],
)
def test_wrapped_weights_are_followed(wrap):
    run = jaxvae.shard(wrap(GLOBAL), make_mesh(height=2))
    before = np.asarray(run(X[:1, :1]))
    GLOBAL.kernel[...], GLOBAL.bias[...] = -GLOBAL.kernel[...], -GLOBAL.bias[...]
    assert_exact(run(X[:1, :1]), -before)


class Trainer:
    layer = GLOBAL

    def run(self, x):
        return self.layer(x)


def test_a_training_step_on_a_plain_objects_model_is_refused_with_the_reason():
    class Steps(Trainer):
        def run(self, x):
            return nnx.grad(lambda layer: layer(x).sum())(self.layer)

    with pytest.raises(ValueError, match="uses weights that Flax cannot see"):
        jaxvae.shard(Steps().run)(X[:1, :1])


class Holder(nnx.Module):
    def __init__(self, body):
        self.conv, self.gain, self.factor = conv(), nnx.Param(jnp.array(2.0)), 3.0
        self.body = lambda x: body(self, x)

    def __call__(self, x):
        return self.body(self.conv(x))


class UsesAGlobal(nnx.Module):
    def __call__(self, x):
        return self.helper(x)

    def helper(self, x):
        return GLOBAL(x)


@pytest.mark.parametrize("wrap", [jaxvae.shard, jaxvae.stream, nn.Chain])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Trainer().run,
        lambda: Holder(lambda self, x: self.conv(x)),
        lambda: Holder(lambda self, x: x * self.gain),
        lambda: Holder(lambda self, x: jax.jit(lambda x: x * self.conv.bias[0])(x)),
        UsesAGlobal,
    ],
)
def test_weights_that_cannot_be_followed_are_refused(wrap, make):
    with pytest.raises(ValueError, match="uses weights that Flax cannot see"):
        wrap(make())(X[:1, :1])


@pytest.mark.parametrize("wrap", [jaxvae.shard, nn.Chain])
def test_a_lambda_may_capture_its_module_for_a_setting(wrap):
    model = Holder(lambda self, x: x * self.factor)
    assert_exact(wrap(model)(X[:1, :1]), 3 * model.conv(X[:1, :1]))


def test_a_change_to_a_closed_over_module_is_refused():
    with pytest.raises(ValueError, match="would be lost"):
        jax.jit(jaxvae.shard(Tally()))(X)


@pytest.mark.parametrize("container", [list, tuple])
def test_closed_over_arrays_in_a_container_may_be_read_but_not_changed(container):
    def double(module):
        module.arrays = nnx.data(container(2 * x for x in module.arrays))

    module = nnx.Module()
    module.arrays = nnx.data(container([jnp.ones(2)]))
    assert jax.jit(lambda: jaxvae.shard(lambda module: module.arrays[0].sum())(module))() == 2
    with pytest.raises(ValueError, match="would be lost"):
        jax.jit(lambda: jaxvae.shard(double)(module))()


def test_a_buffer_may_be_refilled_at_once():
    raw = np.zeros(X.size + 16, np.float32)
    start = -raw.ctypes.data % 64 // 4  # JAX reads an aligned buffer in place.
    buffer = raw[start : start + X.size].reshape(X.shape)
    mesh = make_mesh(batch=2)
    calls = [
        jaxvae.shard(lambda x: x),
        jaxvae.shard(lambda x: x, mesh),
        nn.Chain(),
        lambda x: jaxvae.parallel.padded_split(x, "batch", axis=0, mesh=mesh),
        lambda x: jaxvae.parallel.padded_gather(x, axis=0),
        lambda x: jaxvae.parallel.ragged_gather([[x], []], mesh=mesh)[0],
        lambda x: jaxvae.parallel.process_ragged_gather([x])[0],
        lambda x: next(iter(jaxvae.parallel.sequence_parallel_loader([x], micro_batch_size=2))),
    ]
    for call in calls:
        buffer[...] = X
        y = call(buffer)
        buffer[...] = 0
        np.testing.assert_array_equal(y, X)
        np.testing.assert_array_equal(call(X.astype(">f4")), X)


def kernel_gradient(call, layer, x):
    return jax.tree.leaves(nnx.grad(lambda layer: jnp.sin(call(layer)(x)).sum())(layer))[-1]


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("make", [nnx.Conv, nnx.ConvTranspose, lambda *a, **k: unsplit(nnx.ConvTranspose(*a, **k))])
def test_the_gradient_of_flaxs_convolutions_is_right_or_refused(make, inside):
    layer, x, shard = (
        conv(make),
        noise(2, 4, 16, 8, 3),
        functools.partial(jaxvae.shard, mesh=make_mesh(time=2, height=4)),
    )
    plain = functools.partial(kernel_gradient, lambda layer: layer)
    sharded = shard(plain) if inside else nnx.jit(functools.partial(kernel_gradient, shard))
    if make is nnx.ConvTranspose and jax.__version_info__ < (0, 12, 1):
        with pytest.raises(ValueError, match=r"jaxvae\.nn\.ConvTranspose"):
            sharded(layer, x)
    else:
        assert_exact(sharded(layer, x), nnx.jit(plain)(layer, x))


def test_a_convolution_with_a_fixed_kernel_is_not_refused():
    def blurred(layer, x):
        kernel = np.ones((3, 3, 3, 3), np.float32) / 27
        return jax.lax.conv_general_dilated(layer(x), kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    def gradient(fn):
        return nnx.jit(functools.partial(kernel_gradient, lambda layer: functools.partial(fn, layer)))(conv(), X[0])

    assert_exact(gradient(jaxvae.shard(blurred, make_mesh(time=2, height=4))), gradient(blurred))


@pytest.mark.parametrize("axes", [{"batch": 2, "height": 2}, {"batch": 2, "other": 2}], ids=str)
def test_the_gradient_of_a_grouped_convolution_is_right_or_refused(axes):
    layer, x = nnx.Conv(3, 3, (3, 3), feature_group_count=3, rngs=nnx.Rngs(0)), noise(4, 8, 8, 3)
    plain, shard = (
        functools.partial(kernel_gradient, lambda layer: layer),
        functools.partial(jaxvae.shard, mesh=make_mesh(**axes)),
    )
    expected = nnx.jit(plain)(layer, x)
    assert_exact(shard(plain)(layer, x), expected)

    layer.conv_general_dilated = functools.partial(jax.lax.conv_general_dilated)  # jaxvae leaves another's hook alone.
    if jax.__version_info__ < (0, 12, 1):
        with pytest.raises(ValueError, match="can miscompute the gradient"):
            shard(plain)(layer, x)
    else:
        assert_exact(shard(plain)(layer, x), expected)


def test_a_split_of_the_batch_alone_refuses_no_ungrouped_convolution():
    layer, x, plain = (
        conv(nnx.ConvTranspose),
        noise(4, 8, 8, 3),
        functools.partial(kernel_gradient, lambda layer: layer),
    )
    assert_exact(jaxvae.shard(plain, make_mesh(batch=2, other=2))(layer, x), nnx.jit(plain)(layer, x))
