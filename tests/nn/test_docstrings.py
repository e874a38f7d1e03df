"""Every public layer, and each way of running one, has an example in its docstring that gives what it says."""

import doctest

import jax
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn

NAMES = {"jax": jax, "jnp": jax.numpy, "nnx": nnx, "jaxvae": jaxvae, "nn": nn}
LAYERS = [getattr(nn, name) for name in nn.__all__ if name not in ("Layer", "Step")]


@pytest.mark.parametrize("subject", [*LAYERS, jaxvae.shard, jaxvae.stream], ids=lambda subject: subject.__name__)
def test_the_example(subject):
    example = doctest.DocTestParser().get_doctest(subject.__doc__, dict(NAMES), subject.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
