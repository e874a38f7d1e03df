"""Wan 2.1, Wan 2.2 and Qwen-Image against diffusers."""

import copy

import numpy as np
import pytest
import torch

import jaxvae
from tests.families.checks import check_both_ways, check_published, narrow_published
from tests.reference import assert_exact, mesh, random, relative_error, tiny, torch_decode

NAMES = ["wan2.1", "wan2.2", "qwen-image"]


@pytest.mark.parametrize("name", NAMES)
def test_one_device(name):
    check_both_ways(*tiny(name), (2, 3, 3, 5))


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("wan2.1", {"height": 2, "width": 4}),
        pytest.param("wan2.2", {"height": 3}, marks=pytest.mark.slow),
        pytest.param("qwen-image", {"height": 8}, marks=pytest.mark.slow),
        pytest.param("wan2.2", {"height": 8}, marks=pytest.mark.slow),
        pytest.param("wan2.2", {"time": 2, "height": 2, "width": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_uneven_meshes(name, axes):
    check_both_ways(*tiny(name), (2, 3, 5, 3), mesh=mesh(**axes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan2.1", "qwen-image"])
def test_published_config(name):
    check_published(name, (1, 1 if name == "qwen-image" else 3, 3, 4))


@pytest.mark.slow
def test_every_published_layer_of_wan_2_2_at_a_fraction_of_its_width():
    check_both_ways(*narrow_published("wan2.2", 16), (1, 3, 3, 4))


def test_one_frame():
    check_both_ways(*tiny("wan2.1"), (1, 1, 2, 3))


@pytest.mark.parametrize("chunk", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(9, marks=pytest.mark.slow)])
def test_any_chunk(chunk):
    check_both_ways(*tiny("wan2.1"), (1, 6, 2, 3), chunk=chunk)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_accurate_as_diffusers_in_bfloat16(dtype):
    model, _ = tiny("wan2.1")
    z = 2 * random(1, 3, 4, 6, 4)
    truth = torch_decode(model, z)
    theirs = torch_decode(copy.deepcopy(model).to(torch.bfloat16), z)
    ours = jaxvae.from_torch(model, dtype=dtype).decode(z)
    assert ours.dtype == dtype
    assert relative_error(ours, truth) <= relative_error(theirs, truth)


@pytest.mark.parametrize("name", NAMES)
def test_latent_scaling(name):
    model, vae = tiny(name)
    z = random(2, 3, 2, 2, 4)
    normalized = (z - np.float32(model.config.latents_mean)) / np.float32(model.config.latents_std)
    assert_exact(vae.normalize(z), normalized)
    assert_exact(vae.denormalize(normalized), z)
