"""Tiny models that need no PyTorch, for tests that compare jaxvae with itself."""

import functools
import math

import jax
import numpy as np
from flax import nnx

import jaxvae
from tests.reference import config


def abstract_model(name, published=False, **changes):
    return nnx.eval_shape(lambda: jaxvae.models.build(config(name, published) | changes, rngs=nnx.Rngs(0)))


@functools.cache
def random_model(name):
    generator = np.random.default_rng(0)

    def fill(path, weight):
        name, noise = jax.tree_util.keystr(path), generator.normal(size=weight.shape)
        if weight.ndim > 1:
            # A small last layer keeps the output clear of the clamp.
            values = noise * (0.5 if weight.shape[-1] == 3 else 1) / math.sqrt(math.prod(weight.shape[:-1]))
        else:
            values = 0.05 * noise + ("bias" not in name)
        return jax.device_put(values.astype(np.float32))

    return jax.tree.map_with_path(fill, abstract_model(name))
