import jax
import numpy as np
import pytest
from jax import P
from jax import numpy as jnp

from jaxvae.parallel import all_to_all
from tests.parallel.helpers import collective_kinds, make_mesh, noise, per_device


def rows_to_frames(mesh, names, rows=None):
    def swap(x):
        return all_to_all(x, names, split_axis=0, concat_axis=-1, concat_size=rows)

    return per_device(swap, mesh, P(None, names), P(names))


@pytest.mark.parametrize("names", ["b", ("a", "b"), ("b", "a")])
@pytest.mark.parametrize("frames", [1, 7])
def test_uneven_chunks_are_padded_and_stripped(names, frames):
    x = noise(frames, 12)
    y = np.asarray(rows_to_frames(make_mesh(a=2, b=3, first=1), names, rows=11)(x))
    devices = 3 if names == "b" else 6
    np.testing.assert_array_equal(y, np.pad(x[:, :11], [(0, -frames % devices), (0, 0)]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, jnp.bool_, jnp.complex64])
def test_keeps_dtype(dtype):
    x = (np.arange(12).reshape(3, 4) % 5).astype(dtype)
    y = rows_to_frames(make_mesh(a=2), "a")(x)
    assert y.dtype == dtype
    np.testing.assert_array_equal(np.asarray(y)[:3], x)


def test_gradient_is_the_reverse_all_to_all():
    mesh, x, cotangent = make_mesh(a=4), noise(5, 8), noise(8, 7, seed=1)

    def backward(cotangent):
        return jax.vjp(rows_to_frames(mesh, "a", rows=7), x)[1](cotangent)[0]

    cotangent = jax.device_put(cotangent, jax.NamedSharding(mesh, P("a")))
    np.testing.assert_array_equal(jax.jit(backward)(cotangent), np.pad(np.asarray(cotangent)[:5], [(0, 0), (0, 1)]))
    assert collective_kinds(backward, cotangent) == {"all-to-all"}


def test_one_participant_is_the_identity():
    swap, x = rows_to_frames(make_mesh(a=1), "a"), noise(5, 3)
    np.testing.assert_array_equal(swap(x), x)
    assert "all_to_all" not in swap.lower(x).as_text()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="concat_size=9, but dimension 1 has 8"):
        rows_to_frames(make_mesh(a=2), "a", rows=9)(noise(2, 8))
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        all_to_all(noise(2, 2), "a", split_axis=0, concat_axis=1)
    with pytest.raises(ValueError, match=r"split_axis=2 is out of range .* \(2, 2\)"):
        all_to_all(noise(2, 2), "a", split_axis=2, concat_axis=1)
