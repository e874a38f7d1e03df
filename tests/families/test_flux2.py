"""FLUX.2 against diffusers and its pipeline."""

import numpy as np
import pytest
from diffusers import Flux2Pipeline

from tests import reference
from tests.checkpoints import layouts
from tests.families import checks
from tests.reference import assert_exact, from_torch, mesh, random, tiny, to_torch

SMALL = "flux.2-small-decoder"


def test_one_device():
    checks.check_both_ways(*tiny("flux.2"), (2, 3, 5))


@pytest.mark.slow
def test_uneven_mesh():
    checks.check_both_ways(*tiny("flux.2"), (3, 3, 5), mesh=mesh(batch=2, height=2, width=2))


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("flux.2"), (2, 4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux.2", SMALL])
def test_every_published_layer_at_a_fraction_of_its_width(name):
    checks.check_both_ways(*checks.narrow_published(name), (1, 5, 4))


def in_the_pipeline(model, z):
    packed = from_torch(Flux2Pipeline._patchify_latents(to_torch(z).contiguous()))
    return (packed - model.bn.running_mean.numpy()) / np.sqrt(model.bn.running_var.numpy() + 1e-4)


def test_normalize_packs_and_scales_as_the_pipeline_does():
    (model, vae), z = tiny("flux.2"), random(2, 6, 4, 4)
    expected = in_the_pipeline(model, z)
    assert expected.shape == (2, 3, 2, 16)
    assert_exact(vae.normalize(z), expected)
    assert_exact(vae.denormalize(expected), z)


@pytest.mark.slow
def test_normalize_takes_latents_whose_patches_straddle_devices():
    model, vae = tiny("flux.2")
    z = vae.encode(random(1, 12, 8, 3), mesh=mesh(height=2)).mean
    normalised = vae.normalize(z)
    assert_exact(normalised, in_the_pipeline(model, z))
    assert_exact(vae.denormalize(normalised), z)


def test_latents_of_the_wrong_form_are_refused_with_the_way_out():
    vae = checks.abstract("flux.2", force_upcast=True)  # The published config has that field, which diffusers drops.
    with pytest.raises(ValueError, match="height is a multiple of 4"):
        vae.normalize(random(1, 3, 4, 4))
    with pytest.raises(ValueError, match=r"decode\(vae.denormalize\(z\)\)"):
        vae.decode(random(1, 2, 2, 16))
    with pytest.raises(ValueError, match=r"width, 16\)"):
        vae.denormalize(random(1, 2, 2, 4))


@pytest.mark.parametrize(("name", "layout"), [("flux.2", "authors"), (SMALL, "diffusers")])
def test_the_published_config_follows_from_shapes(name, layout):
    """The authors' names are those of SDXL's file, with the quant convolutions inside the halves."""
    config = reference.config(name, published=True)
    shapes = {key: tuple(tensor.shape) for key, tensor in layouts.diffusers_skeleton(config).state_dict().items()}
    theirs = {row.name: row.original_name for row in layouts.rows("sdxl")} if layout == "authors" else {}
    for key in theirs:
        theirs[key] = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}.get(key.split(".")[0], "") + theirs[key]
    checkpoint = layouts.interpret_shapes({theirs.get(key, key): shape for key, shape in shapes.items()})
    assert {key: tensor.shape for key, tensor in checkpoint.tensors.items()} == shapes
    assert checkpoint.config.items() <= config.items()
    assert {"decoder_block_out_channels", "patch_size"} <= checkpoint.config.keys()
