"""`CheckSize` on whole clips and in streams."""

import numpy as np
import pytest

import jaxvae
from jaxvae import nn
from tests import reference

SIZES = {"batch": 1, "height": nn.at_least(2, step=2), "width": range(2, 5), "channels": 3}
X = reference.random(1, 9, 2, 3, 3)


def check(time):
    return nn.CheckSize("Do this.", batch=1, time=time, **{name: SIZES[name] for name in list(SIZES)[1:]})


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 3, 3, 3), r"height = 2, 4, 6, \.\.\., but.*Do this"), ((1, 2, 5, 3), "2 or 3 or 4"), ((2, 3), "takes")],
)
def test_the_error_names_the_sizes(shape, message):
    with pytest.raises(ValueError, match=message):
        nn.CheckSize("Do this.", **SIZES)(np.ones(shape))


def test_a_streams_length_is_checked_when_it_ends():
    step = jaxvae.stream(check([1, nn.at_least(5, step=4)]))
    np.testing.assert_array_equal(np.concatenate(reference.stream(step, X, [2, 4, 3]), 1), X)
    for lengths in ([2, 1], [2, 4, 2]):
        with pytest.raises(ValueError, match="time = 1 or 5, 9, 13"):
            reference.stream(step, X, lengths)


def test_a_limited_length_does_not_stream():
    with pytest.raises(ValueError, match="limited length"):
        jaxvae.stream(check(9))(X[:, :2])
