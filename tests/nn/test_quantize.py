"""Vector quantisation against diffusers'."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import load_state_dict
from tests import reference


def test_codes_indices_and_the_straight_through_gradient():
    torch, vae = pytest.importorskip("torch"), pytest.importorskip("diffusers.models.autoencoders.vae")
    torch.manual_seed(0)
    theirs, ours = vae.VectorQuantizer(16, 3, 0.25), nn.VectorQuantizer(16, 3, rngs=nnx.Rngs(0))
    torch.nn.init.uniform_(theirs.embedding.weight, -1, 1)
    load_state_dict(ours, theirs)
    x, direction = reference.random(2, 5, 4, 3), reference.random(2, 5, 4, 3, seed=1)
    codes, _, (_, _, indices) = theirs(reference.to_torch(x))
    y, pull_back = jax.vjp(jaxvae.shard(ours, reference.mesh(height=2)), x)
    reference.assert_exact(y, reference.from_torch(codes), 1e-6)
    np.testing.assert_array_equal(ours.indices(x).ravel(), indices)
    np.testing.assert_array_equal(pull_back(direction)[0], direction)
    with pytest.raises(ValueError, match="expects 3 channels"):
        ours(x[..., :2])


def test_half_precision_does_not_round_the_distances():
    codebook = jax.numpy.array([[100.0], [100.5], [101.0]], "bfloat16")
    assert nn.nearest_code(codebook, codebook).tolist() == [0, 1, 2]
