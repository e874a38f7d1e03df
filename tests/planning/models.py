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

    def fill(weight):
        noise = generator.normal(size=weight.shape)
        values = noise * 0.7 / math.sqrt(math.prod(weight.shape[:-1])) if weight.ndim > 1 else 0.3 + 0.1 * noise
        return jax.device_put(values.astype(np.float32))

    return jax.tree.map(fill, abstract_model(name))
