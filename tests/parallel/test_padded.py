import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax import numpy as jnp

from jaxvae.parallel import padded_gather, padded_split, padded_swap
from tests.parallel.helpers import AUTO, EXPLICIT, collective_kinds, make_mesh, noise
from tests.reference import assert_exact

KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT, (EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=str)


def block_shape(x):
    return x.addressable_shards[0].data.shape


@KINDS
def test_split_swap_and_gather_leave_the_batch_split(kind):
    mesh, x = make_mesh(kind, first=2, data=2, seq=3), noise(4, 5, 7)
    split = padded_split(jax.device_put(x, NamedSharding(mesh, P("data"))), "seq", axis=1)
    np.testing.assert_array_equal(split, np.pad(x, [(0, 0), (0, 1), (0, 0)]))
    swapped = padded_swap(split, "seq", split_axis=-1, concat_axis=1, concat_size=5)
    np.testing.assert_array_equal(swapped, np.pad(x, [(0, 0), (0, 0), (0, 2)]))
    whole = padded_gather(swapped, axis=2, size=7)
    np.testing.assert_array_equal(whole, x)
    assert [block_shape(y) for y in (split, swapped, whole)] == [(2, 2, 7), (2, 5, 3), (2, 5, 7)]
    assert whole.devices() == set(mesh.devices.flat)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("source", ["numpy", "another device", "another mesh", "split otherwise"])
def test_split_takes_any_input(kind, source):
    mesh, x = make_mesh(kind, a=2, b=2), noise(6, 2).astype(jnp.bfloat16)
    place = {
        "another device": jax.devices()[7],
        "another mesh": NamedSharding(make_mesh(kind, first=4, a=2, b=2), P("a")),
        "split otherwise": NamedSharding(mesh, P("a", "b")),
    }
    y = padded_split(jax.device_put(x, place[source]) if source in place else x, ("b", "a"), axis=0, mesh=mesh)
    assert y.dtype == jnp.bfloat16
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P(("b", "a"))), 2)
    np.testing.assert_array_equal(y, np.pad(x, [(0, 2), (0, 0)]))


def alternate(x, mesh=None):
    """A layer along rows and then one along frames, of `(frames, rows)`; zero padding would change either softmax."""
    frames, rows = x.shape
    x = jax.nn.softmax(padded_split(x, "seq", axis=0, mesh=mesh), axis=1)
    x = padded_swap(x, "seq", split_axis=1, concat_axis=0, concat_size=frames, mesh=mesh)
    return padded_gather(jax.nn.softmax(5 * x, axis=0), axis=1, size=rows, mesh=mesh)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("ambient", [False, True])
def test_padding_leaks_into_neither_values_nor_gradients(kind, ambient):
    mesh, x, weights = make_mesh(kind, first=3, seq=4), noise(2, 5, 3), noise(5, 3, seed=1)

    def run(model):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda x: (model(x) * weights).sum())))(x)

    expected = run(lambda x: jax.nn.softmax(5 * jax.nn.softmax(x, axis=1), axis=0))
    with jax.set_mesh(mesh if ambient else None):
        actual = run(lambda x: alternate(x, None if ambient else mesh))
    jax.tree.map(assert_exact, actual, expected)


def test_no_pad_size_goes_stale():
    mesh = make_mesh(seq=4)
    arrays = [noise(5), noise(2), noise(8)]
    splits = [padded_split(x, "seq", axis=0, mesh=mesh) for x in arrays]
    for x, split in zip(arrays, splits, strict=True):
        np.testing.assert_array_equal(padded_gather(split, axis=0, size=len(x)), x)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_swap_and_its_gradient_are_all_to_alls_alone(kind):
    mesh = make_mesh(kind, data=2, seq=4)
    x = jax.device_put(noise(2, 8, 7), NamedSharding(mesh, P("data", "seq")))

    def swap(x):
        return padded_swap(x, "seq", split_axis=2, concat_axis=1, concat_size=5, mesh=mesh)

    assert collective_kinds(swap, x) == {"all-to-all"}
    assert collective_kinds(lambda y: jax.vjp(swap, x)[1](y), swap(x)) == {"all-to-all"}


@pytest.mark.parametrize("devices", [None, 1])
def test_one_participant_is_the_identity(devices):
    mesh, x = devices and make_mesh(seq=devices), noise(3, 5)
    np.testing.assert_array_equal(padded_split(x, "seq", axis=0, mesh=mesh), x)
    np.testing.assert_array_equal(padded_swap(x, "seq", split_axis=1, concat_axis=0, mesh=mesh), x)
    np.testing.assert_array_equal(padded_gather(x, axis=0, mesh=mesh), x)


def test_mistakes_are_named():
    mesh, x = make_mesh(seq=2), noise(3, 4)
    with pytest.raises(ValueError, match=r"'time'.*which has \('seq',\)"):
        padded_split(x, "time", axis=0, mesh=mesh)
    with pytest.raises(ValueError, match="size=5, but dimension 1 has 4"):
        padded_gather(x, axis=1, size=5, mesh=mesh)
    with pytest.raises(ValueError, match="concat_size=4, but dimension 0 has 3"):
        padded_swap(x, "seq", split_axis=1, concat_axis=0, concat_size=4, mesh=mesh)
    with pytest.raises(ValueError, match="must differ"):
        padded_swap(x, "seq", split_axis=1, concat_axis=-1, mesh=mesh)
    with pytest.raises(ValueError, match="narrow x from int64"):
        padded_split(np.array([2**40]), "seq", axis=0, mesh=mesh)
    with jax.set_mesh(make_mesh(other=4)), pytest.raises(ValueError, match="one mesh within a jit"):
        jax.jit(lambda x: padded_split(x, "seq", axis=0, mesh=mesh))(x)
    with pytest.raises(ValueError, match="use scatter, gather or all_to_all"):
        jax.jit(jax.shard_map(lambda x: padded_split(x, "seq", axis=0), mesh=mesh, in_specs=P(), out_specs=P()))(x)
