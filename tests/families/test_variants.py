"""Published variants that need nothing of their own."""

import numpy as np
import pytest

import jaxvae
from tests import reference
from tests.checkpoints import layouts
from tests.families import checks

# It keeps the four kinds of upsampler, their factors, and the lack of shortcuts round them.
NARROW_LTX_23 = {
    "latent_channels": 4,
    "patch_size": 1,
    "spatial_compression_ratio": 8,
    "block_out_channels": [8, 16, 32, 32],
    "decoder_block_out_channels": [4, 8, 8, 16],
    "layers_per_block": [1] * 5,
    "decoder_layers_per_block": [1] * 5,
}


@pytest.mark.slow
def test_ltx_2_3():
    model = reference.torch_model(reference.config("ltx-2.3", published=True) | NARROW_LTX_23)
    checks.check_both_ways(model, jaxvae.from_torch(model), (2, 2, 2, 3))


@pytest.mark.slow
def test_qwen_image_layered_has_four_channels():
    model, vae = checks.variant("qwen-image", input_channels=4)
    assert vae.pixel_channels == 4
    checks.check_both_ways(model, vae, (2, 1, 3, 2))


def test_qwen_image_layered_is_told_from_its_shapes():
    config = reference.config("qwen-image", published=True) | {"input_channels": 4}
    shapes = {name: np.shape(tensor) for name, tensor in layouts.diffusers_skeleton(config).state_dict().items()}
    assert layouts.interpret_shapes(shapes, family="qwen-image").config["input_channels"] == 4
