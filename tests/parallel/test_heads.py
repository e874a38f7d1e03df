import functools

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

from jaxvae.parallel import head_parallel_attention, padded_split
from tests.parallel.helpers import AUTO, EXPLICIT, collective_kinds, make_mesh, noise
from tests.reference import assert_exact


def inputs(queries, keys, heads, key_heads):
    return noise(2, queries, heads, 4), noise(2, keys, key_heads, 4, seed=1), noise(2, keys, key_heads, 4, seed=2)


reference = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")


@pytest.mark.parametrize(
    ("kind", "devices", "sizes"),
    [
        (AUTO, 4, (7, 7, 3, 3)),
        (EXPLICIT, 4, (7, 2, 6, 2)),
        (AUTO, 4, (8, 5, 8, 2)),
        (EXPLICIT, 2, (4, 4, 4, 2)),
        (AUTO, 1, (3, 3, 2, 1)),
    ],
    ids=str,
)
def test_matches_attention_on_one_device(kind, devices, sizes):
    arrays = inputs(*sizes)
    y = head_parallel_attention(*arrays, "seq", mesh=make_mesh(kind, first=1, seq=devices))
    assert_exact(y, reference(*arrays))


def test_padding_is_never_a_key():
    mesh, arrays = make_mesh(seq=4), inputs(5, 5, 4, 4)
    padded = [padded_split(x, "seq", axis=1, mesh=mesh) for x in arrays]
    y = head_parallel_attention(*padded, "seq", query_length=5)
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "seq")), 4)
    assert_exact(y, np.pad(reference(*arrays), [(0, 0), (0, 3), (0, 0), (0, 0)]))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_causal_gradients_with_a_split_batch_use_all_to_alls_alone(kind):
    mesh, arrays = make_mesh(kind, data=2, seq=3), inputs(6, 6, 2, 1)
    causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)

    def gradient(attention):
        return jax.jit(jax.grad(lambda arrays: (attention(*arrays) ** 2).sum()))

    sharded = gradient(functools.partial(head_parallel_attention, axis_name="seq", attention=causal, mesh=mesh))
    placed = jax.device_put(arrays, NamedSharding(mesh, P("data", "seq")))
    jax.tree.map(assert_exact, sharded(placed), gradient(causal)(arrays))
    assert collective_kinds(sharded, placed) == {"all-to-all"}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"\(batch, tokens, heads, channels\).*\(2, 4, 3, 4\)"):
        head_parallel_attention(*inputs(4, 4, 3, 2), "seq")
    with pytest.raises(ValueError, match="key_length=5"):
        head_parallel_attention(*inputs(4, 4, 2, 2), "seq", key_length=5)
