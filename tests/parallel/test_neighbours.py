import jax
import numpy as np
import pytest
from jax import P
from jax import numpy as jnp

from jaxvae.parallel import halo_exchange, pass_history
from tests.parallel.helpers import collectives, make_mesh, noise, per_device
from tests.reference import assert_exact

NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "reflect": "reflect"}


def with_padding(x, devices, axis=0):
    """NaN, which must never be read."""
    return np.pad(x, [(0, -n % devices * (i == axis)) for i, n in enumerate(x.shape)], constant_values=np.nan)


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize(
    ("names", "devices", "size", "halo"),
    [("b", 3, 7, (1, 1)), (("a", "b"), 6, 4, (3, 2)), (("b", "a"), 6, 12, (0, 3)), ("one", 1, 3, (2, 1))],
)
def test_halo_exchange_gives_each_device_its_window_of_the_padded_whole(mode, names, devices, size, halo):
    def widen(x):
        return halo_exchange(x, names, axis=0, halo=halo, mode=mode, size=size)

    x, block = noise(size, 2), -(-size // devices)
    y = per_device(widen, make_mesh(first=1, a=2, one=1, b=3), P(names), P(names))(with_padding(x, devices))
    whole = np.pad(np.pad(x, [halo, (0, 0)], NUMPY_MODES[mode]), [(0, block * devices - size), (0, 0)])
    np.testing.assert_array_equal(y, np.concatenate([whole[d * block :][: block + sum(halo)] for d in range(devices)]))


def test_two_exchanges_bring_the_corners_and_pass_gradients():
    def blur(x):
        return sum(x[i : len(x) - 2 + i, j : x.shape[1] - 2 + j] for i in range(3) for j in range(3)) ** 2

    def local(x):
        return blur(halo_exchange(halo_exchange(x, "h", axis=0), "w", axis=1))

    x, sharded = noise(4, 6), per_device(local, make_mesh(h=2, w=3), P("h", "w"), P("h", "w"))
    actual = jax.jit(jax.value_and_grad(lambda x: sharded(x).sum()))(x)
    jax.tree.map(assert_exact, actual, jax.jit(jax.value_and_grad(lambda x: blur(jnp.pad(x, 1)).sum()))(x))


def passer(devices, **options):
    def local(x, history):
        return pass_history(x, "time", axis=0, history=history, **options)

    return per_device(local, make_mesh(time=devices), (P("time"), P()), (P("time"), P()))


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize(("devices", "size"), [(3, 9), (4, 2), (1, 2)])
def test_history_continues_from_chunk_to_chunk(mode, devices, size):
    clip, block, history = noise(2 * size, 2), -(-size // devices), None
    whole = np.pad(clip, [(3, 0), (0, 0)], NUMPY_MODES[mode])
    for start in (0, size):
        y, history = passer(devices, frames=3, mode=mode, size=size)(
            with_padding(clip[start:][:size], devices), history
        )
        known = np.pad(whole[start:][: 3 + size], [(0, block * devices - size), (0, 0)])
        np.testing.assert_array_equal(y, np.concatenate([known[d * block :][: 3 + block] for d in range(devices)]))
        np.testing.assert_array_equal(history, whole[start + size :][:3])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.bool_])
def test_history_keeps_its_dtype(dtype):
    x = np.array([1, 0, 0, 1]).astype(dtype)
    y, history = passer(2, frames=1)(x, None)
    np.testing.assert_array_equal(y, np.array([0, 1, 0, 0, 0, 1]).astype(dtype), strict=True)
    np.testing.assert_array_equal(history, x[-1:], strict=True)


def test_with_no_frames_nothing_travels():
    x = noise(4, 2)
    compiled = passer(2, frames=0).lower(x, None).compile()
    assert not collectives(compiled)
    np.testing.assert_array_equal(compiled(x, None)[0], x)


def test_gradients_cross_the_send():
    def loss(x, history):
        y, next_history = passer(2, frames=1)(x, history)
        return y @ np.arange(1.0, 7) + 100 * next_history.sum()

    # The devices see (history, x0, x1) and (x1, x2, x3); x3 is the next history.
    gradients = jax.jit(jax.grad(loss, (0, 1)))(noise(4), noise(1))
    assert [gradient.tolist() for gradient in gradients] == [[2, 3 + 4, 5, 6 + 100], [1]]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="size=2 lies on 2 devices in blocks of 2"):
        passer(2, frames=1, size=2)(noise(4), None)
    with pytest.raises(ValueError, match=r"history must be float32 of shape \(2,\)"):
        passer(2, frames=2)(noise(4), noise(1))
    with pytest.raises(ValueError, match="mode='reflect'"):
        passer(2, frames=2, mode="reflect")(noise(4), None)
    with pytest.raises(ValueError, match="halo=-1"):
        halo_exchange(noise(4), "a", axis=0, halo=-1)
