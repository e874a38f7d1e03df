"""The ragged gathers within one process. test_processes.py runs them across two."""

import json

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxvae.parallel import process_ragged_gather, ragged_gather
from jaxvae.parallel.collectives._processes import Message, pack, process_group, unpack
from tests.parallel.helpers import AUTO, EXPLICIT, make_mesh, noise
from tests.reference import assert_exact


def travel(arrays):
    """What another process would receive."""
    description, buffer = pack(Message(arrays))
    assert buffer.dtype == np.uint8
    return unpack(json.loads(json.dumps(description)), buffer).arrays


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_lists_of_any_length_shape_and_rank_reach_every_device_in_order(kind):
    mesh = make_mesh(kind, first=2, a=3)
    lists = [[noise(2, 3), noise(0, 4)], [], [np.array(7, np.int8), noise(1, 2, 3).astype(jnp.bfloat16), noise(5)]]
    placed = [jax.device_put(theirs, device) for theirs, device in zip(lists, mesh.devices, strict=True)]
    gathered = ragged_gather(placed, mesh=mesh)
    for actual, expected in zip(gathered, lists[0] + lists[2], strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.is_fully_replicated and actual.devices() == set(mesh.devices.flat)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("ambient", [False, True])
def test_gradient_passes_under_jit(kind, ambient):
    mesh, lists = make_mesh(kind, a=2), [[noise(2, 3)], [noise(4), noise(1, 1)]]

    def loss(lists):
        return sum((i + 1) * (x**2).sum() for i, x in enumerate(ragged_gather(lists, mesh=None if ambient else mesh)))

    with jax.set_mesh(mesh if ambient else None):
        gradients = jax.jit(jax.grad(loss))(lists)
    for i, (gradient, x) in enumerate(zip(jax.tree.leaves(gradients), jax.tree.leaves(lists), strict=True)):
        assert_exact(gradient, 2 * (i + 1) * x)


def test_int64_is_not_narrowed():
    x = np.array([2**40 + 1])
    for gathered in (ragged_gather([[x]], mesh=make_mesh(a=1)), process_ragged_gather([x]), travel([x])):
        np.testing.assert_array_equal(gathered[0], x, strict=True)


def test_zero_size_arrays_do_not_vanish():
    assert [x.shape for x in travel([noise(0), noise(2), noise(3, 0, 2)])] == [(0,), (2,), (3, 0, 2)]


def test_all_empty_input():
    assert ragged_gather([[], []], mesh=make_mesh(a=2)) == process_ragged_gather([]) == travel([]) == []


def test_every_dtype_travels_bit_for_bit():
    dtypes = [*"?bBhHiIlLefdFD", ">i4", "<U3", "S5", "<M8[s]", [("id", "<i8"), ("box", "<f2", (2,))]]
    dtypes += [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4]
    arrays = [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in dtypes] + [np.array(1.5)]
    for actual, expected in zip(travel(arrays), arrays, strict=True):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_sizes_are_not_counted_in_32_bits():
    assert travel([np.empty((2**32 + 5, 0))])[0].shape == (2**32 + 5, 0)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"lists\[0\] must be a list"):
        ragged_gather([noise(2, 2)])
    with pytest.raises(ValueError, match=r"arrays\[1\] holds Python objects"):
        process_ragged_gather([noise(1), {"a": 1}])
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: process_ragged_gather([x]))(noise(1))
    with pytest.raises(ValueError, match=r"processes=\(0, 1\)"):
        process_ragged_gather([], processes=[0, 1])
    with pytest.raises(ValueError, match="not among the mesh's axes"):
        process_group(make_mesh(a=2), "b")
