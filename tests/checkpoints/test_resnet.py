"""Trained weights, by their Hub id, in a model that jaxvae knows nothing of. The first run downloads 100 MB."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from PIL import Image

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import load_state_dict, state_dict
from tests import reference

pytestmark = pytest.mark.slow

HUB_ID = "microsoft/resnet-50"


def resnet_50():
    rngs = nnx.Rngs(0)

    def unit(before, width, size, stride=1, activation=jax.nn.relu):
        return nn.Chain(
            convolution=nn.Conv(before, width, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs),
            normalization=nnx.BatchNorm(width, use_running_average=True, rngs=rngs),
            activation=activation,
        )

    def bottleneck(before, width, stride):
        narrow = width // 4
        layers = [unit(before, narrow, 1), unit(narrow, narrow, 3, stride), unit(narrow, width, 1, activation=None)]
        shortcut = None if before == width else unit(before, width, 1, stride, activation=None)
        return nn.Chain(block=nn.Residual(layer=layers, shortcut=shortcut), activation=jax.nn.relu)

    def stage(before, width, depth, stride):
        return nn.Chain(layers=[bottleneck(width if i else before, width, 1 if i else stride) for i in range(depth)])

    stages = [stage(64, 256, 3, 1), stage(256, 512, 4, 2), stage(512, 1024, 6, 2), stage(1024, 2048, 3, 2)]
    return nn.Chain(embedder=unit(3, 64, 7, 2), pool=nn.MaxPool((3, 3), 2, padding=1), stages=stages)


def rename(name):
    return re.sub(r"layers\.\d+", r"\g<0>.block", name.split(".", 1)[1])


@pytest.fixture(scope="module")
def theirs():
    from transformers import ResNetModel

    return ResNetModel.from_pretrained(HUB_ID).eval().requires_grad_(False)


@pytest.mark.parametrize("axes", [{}, {"height": 2, "width": 3}], ids=["one device", "2x3 mesh"])
def test_the_trunk_matches_transformers_on_a_real_picture(theirs, axes):
    mesh, ours = reference.mesh(**axes) if axes else None, nnx.eval_shape(resnet_50)
    load_state_dict(ours, HUB_ID, prefix="resnet", rename=rename, mesh=mesh)

    picture = Image.open(Path(jaxvae.__file__).parent / "data" / "demo.jpg").convert("RGB").resize((251, 199))
    x = ((np.asarray(picture)[None] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)
    expected = reference.from_torch(theirs(reference.to_torch(x)).last_hidden_state)
    actual = jaxvae.shard(ours, mesh)(x)
    print("largest difference, as a share of the largest value:", np.abs(actual - expected).max() / expected.max())
    reference.assert_exact(actual, expected)

    arrays = state_dict(ours, like=theirs, rename=rename)
    trained = {name: tensor for name, tensor in theirs.state_dict().items() if tensor.is_floating_point()}
    assert all(np.array_equal(arrays[name], tensor) for name, tensor in trained.items())
    type(theirs)(theirs.config).load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()}, strict=True)
