"""Seeded random networks give PyTorch's values and gradients, at a size that translation has not seen."""

import numpy as np
import pytest

import jaxvae
from jaxvae.testing import assert_parity
from tests.translation.networks import random_network

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 9))]


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    network, is_video = random_network(seed)
    generator = np.random.default_rng(seed)
    model = jaxvae.translate(network, generator.standard_normal((1, *[3] * is_video, 6, 8, 4)))
    x = generator.standard_normal((2, *[4] * is_video, 7, 5, 4), np.float32)
    assert_parity(model, network, x, gradients=True, tolerance=1e-4)
