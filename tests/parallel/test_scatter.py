import jax
import numpy as np
import pytest
from jax import P
from jax import numpy as jnp

from jaxvae.parallel import even_sizes, gather, scatter
from tests.parallel.helpers import make_mesh, noise, per_device
from tests.reference import assert_exact


@pytest.mark.parametrize("sizes", [(3, 0, 2), (0, 0, 5), (4, 1, 0), (0, 0, 0), (2, 2, 2)])
def test_blocks_hold_their_part_then_zeros_and_gather_undoes_it(sizes):
    x = noise(2, sum(sizes))
    tree = {"video": x.astype(jnp.bfloat16), "more": [x > 0, (100 * x).astype(np.int16)]}

    def there_and_back(tree):
        blocks = scatter(tree, "a", axis=-1, sizes=sizes)
        return blocks, gather(blocks, "a", axis=-1, sizes=sizes)

    blocks, back = per_device(there_and_back, make_mesh(first=4, a=3), P(), (P(None, "a"), P()))(tree)
    for whole, block, again in zip(*map(jax.tree.leaves, (tree, blocks, back)), strict=True):
        parts = np.split(whole, np.cumsum(sizes)[:-1], axis=1)
        padded = [np.pad(part, [(0, 0), (0, max(sizes) - part.shape[1])]) for part in parts]
        np.testing.assert_array_equal(block, np.concatenate(padded, axis=1), strict=True)
        np.testing.assert_array_equal(again, whole, strict=True)


@pytest.mark.parametrize("names", ["a", ("b", "a"), "one"])
def test_default_gather_sizes_match_default_scatter_sizes(names):
    mesh, x = make_mesh(a=2, b=3, one=1), noise(12, 2)
    np.testing.assert_array_equal(per_device(lambda x: scatter(x, names), mesh, P(), P(names))(x), x)
    np.testing.assert_array_equal(per_device(lambda x: gather(x, names), mesh, P(names), P())(x), x)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_passes_and_ignores_padding(check_vma):
    sizes, x, weights = even_sizes(6, 4), noise(6), noise(6, seed=1)

    def model(x):
        return gather(jnp.exp(scatter(x, "a", sizes=sizes)), "a", sizes=sizes)

    sharded = per_device(model, make_mesh(a=4), P(), P(), check_vma=check_vma)
    assert_exact(jax.jit(jax.grad(lambda x: sharded(x) @ weights))(x), np.exp(x) * weights)


def test_even_sizes():
    assert even_sizes(10, 4) == (3, 3, 2, 2)
    assert even_sizes(1, 3) == (1, 0, 0)


@pytest.mark.parametrize(
    ("function", "sizes", "message"),
    [
        (scatter, (2, 2), r"add up to 4, but tree\['x'\] has 5"),
        (scatter, (3, 3), "add up to 6"),
        (scatter, (5,), "each of the 2 devices"),
        (scatter, (6, -1), "zero or more"),
        (scatter, (2.5, 2.5), "plain integers"),
        (scatter, None, r"even_sizes\(5, 2\)"),
        (gather, (6, 1), r"every block has 6 .* has 5"),
        (gather, (2, 3), r"every block has 3 .* has 5"),
    ],
)
def test_sizes_are_checked_against_the_length(function, sizes, message):
    with pytest.raises(ValueError, match=message):
        per_device(lambda x: function({"x": x}, "a", sizes=sizes), make_mesh(a=2), P(), P("a"))(noise(5))
