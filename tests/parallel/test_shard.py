"""`jaxvae.shard` on somebody's own model: every kind of mesh, every way of calling, and `unsplit`."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax import NamedSharding, P
from jax import numpy as jnp

import jaxvae
from jaxvae import nn
from jaxvae.parallel import padded_gather, padded_split, padded_swap, unsplit
from tests.parallel.helpers import AUTO, EXPLICIT, collectives, make_mesh, noise
from tests.reference import assert_exact

KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=["auto", "explicit", "mixed"])


class Model(nnx.Module):
    """Layers of ours, one of Flax's, and plain JAX."""

    def __init__(self, rngs):
        self.first = nn.CausalConv(2, 4, rngs=rngs)
        self.mix = nnx.Linear(4, 4, rngs=rngs)
        self.second = nn.Conv(4, 2, (3, 3), rngs=rngs)

    def __call__(self, x):
        y = self.mix(jax.nn.gelu(self.first(x)))
        return x + self.second(y * y.mean((2, 3), keepdims=True))


X = noise(2, 2, 8, 5, 2)


@functools.cache
def model():
    return nnx.jit(lambda: Model(nnx.Rngs(0)))()


def fresh_model():
    """Uncommitted, so that any mesh can take it."""
    return jax.tree.map(np.asarray, model())


def loss(call, model, x):
    return (call(model)(x) ** 2).sum()


@functools.cache
def expected():
    return jax.device_get(jax.jit(lambda m, x: (m(x), jax.grad(loss, (1, 2))(lambda m: m, m, x)))(model(), X))


@KINDS
@pytest.mark.parametrize("ambient", [False, True], ids=["given", "ambient"])
def test_eagerly_and_inside_the_callers_jit_grad_and_vmap(kind, ambient):
    mesh = make_mesh(kind, first=2, height=2, width=3)
    call = functools.partial(jaxvae.shard, mesh=None if ambient else mesh)
    (y, gradients), net = expected(), fresh_model()
    with jax.set_mesh(mesh if ambient else None):
        eager = call(net)(X)
        assert eager.sharding.is_equivalent_to(NamedSharding(mesh, P(None, None, "height")), 5)
        assert_exact(eager, y)
        assert_exact(jax.jit(lambda: call(net)(X))(), y)
        assert_exact(jax.jit(jax.vmap(call(net)))(X[:, None])[:, 0], y)
        jax.tree.map(assert_exact, jax.jit(jax.grad(functools.partial(loss, call), (0, 1)))(net, X), gradients)


def test_grad_without_jit_on_a_sub_mesh():
    call = functools.partial(jaxvae.shard, mesh=make_mesh(EXPLICIT, first=5, height=3))
    jax.tree.map(assert_exact, jax.grad(loss, (1, 2))(call, model(), jnp.asarray(X)), expected()[1])


@pytest.mark.parametrize(
    "split",
    [{"height": "tp"}, {"height": ("dp", "tp")}, {"height": ("tp", "dp")}, {"batch": "dp", "time": "tp"}],
    ids=str,
)
def test_other_axis_names(split):
    mesh = make_mesh(EXPLICIT, dp=2, tp=4)
    y = jaxvae.shard(model(), mesh, split=split)(X)
    assert_exact(y, expected()[0])
    assert not y.is_fully_replicated


def test_gradients_are_not_scaled_by_an_axis_that_splits_nothing():
    call = functools.partial(jaxvae.shard, mesh=make_mesh(idle=2, height=2))
    jax.tree.map(assert_exact, jax.jit(jax.grad(functools.partial(loss, call), (0, 1)))(model(), X), expected()[1])


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_input_may_arrive_with_any_sharding(kind):
    mesh, other = make_mesh(kind, height=2, width=2), make_mesh(kind, first=6, data=2)
    for place in (jax.devices()[7], NamedSharding(other, P("data")), NamedSharding(mesh, P("width", "height"))):
        assert_exact(jaxvae.shard(model(), mesh)(jax.device_put(X, place)), expected()[0])


def test_a_given_mesh_overrides_the_ambient_one_except_under_a_trace():
    sharded = jaxvae.shard(fresh_model(), make_mesh(first=4, height=2))
    with jax.set_mesh(make_mesh(EXPLICIT, data=3)):
        y = sharded(X)
        for traced in (lambda: jax.jit(sharded)(X), jax.jit(lambda: sharded(X))):
            with pytest.raises(ValueError, match="differs from the mesh"):
                traced()
    assert y.devices() == set(jax.devices()[4:6])
    assert_exact(y, expected()[0])


def test_inside_the_callers_shard_map_each_block_is_a_whole_video():
    mesh, net = make_mesh(data=2), fresh_model()
    y = jax.jit(jax.shard_map(net, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(X)
    assert_exact(y, expected()[0])


def test_with_no_mesh_no_collective_is_traced():
    text = str(jax.make_jaxpr(jaxvae.shard(model()))(X))
    assert "conv_general_dilated" in text or "dot_general" in text
    assert "shard_map" not in text and "ppermute" not in text


def test_unsplit_runs_the_same_weights_on_the_whole_picture():
    def spectral(conv, x):
        return conv(jnp.fft.fft(x, axis=2).real)

    def network(conv, x, wrap=unsplit):
        return conv(wrap(spectral)(conv, conv(x)))

    conv, mesh = nn.Conv(2, 2, (3, 3), rngs=nnx.Rngs(0)), make_mesh(height=4)
    compiled = jax.jit(jaxvae.shard(network, mesh)).lower(conv, X).compile()
    assert_exact(compiled(conv, X), jax.jit(functools.partial(network, wrap=lambda fn: fn))(conv, X))
    # Two halos for each of the outer convolutions, and none for the inner one.
    assert len(collectives(compiled, "collective-permute")) == 4
    assert [gathered.shape for gathered in collectives(compiled, "all-gather")] == [X.shape]


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_padded_collectives_work_between_the_layers(kind):
    def network(conv, x):
        y = padded_split(conv(x), "height", axis=2)
        y = padded_swap(y, "height", split_axis=1, concat_axis=2, concat_size=x.shape[2])
        return conv(padded_gather(jax.nn.softmax(y, 2), axis=1, size=x.shape[1]))

    conv = nn.Conv(2, 2, (3, 3), rngs=nnx.Rngs(0))
    assert_exact(jaxvae.shard(network, make_mesh(kind, height=3))(conv, X), jaxvae.shard(network)(conv, X))


def test_changed_variables_are_kept():
    norm = nnx.BatchNorm(2, momentum=0.0, rngs=nnx.Rngs(0))
    jaxvae.shard(norm, make_mesh(height=3))(X)
    assert_exact(norm.mean[...], X.mean((0, 1, 2, 3)))


@pytest.mark.parametrize(
    ("mesh", "split", "message"),
    [
        ({"tp": 2}, None, "split nothing"),
        ({"tp": 2}, {"height": "dp"}, "names the axis 'dp'"),
        ({"tp": 2}, {"height": "tp", "width": "tp"}, "twice"),
        ({"tp": 2}, {"rows": "tp"}, "must map some of"),
        (None, {"height": "tp"}, "needs a mesh"),
    ],
)
def test_mistakes_are_named(mesh, split, message):
    with pytest.raises(ValueError, match=message):
        jaxvae.shard(model(), mesh and make_mesh(**mesh), split=split)(X)
