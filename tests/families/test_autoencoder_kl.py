"""AutoencoderKL (FLUX.1, SDXL, Stable Diffusion 1.5) against diffusers."""

import numpy as np
import pytest

from tests.families import checks
from tests.reference import assert_exact, mesh, random, tiny


def test_one_device():
    checks.check_both_ways(*tiny("flux.1"), (2, 3, 5))


def test_uneven_mesh():
    checks.check_both_ways(*tiny("sdxl"), (3, 3, 5), mesh=mesh(batch=2, height=2, width=2))


def test_without_attention():
    checks.check_decode(*checks.variant("sdxl", mid_block_add_attention=False), (1, 2, 3))


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("sdxl"), (2, 4, 3), mesh=mesh(height=3))


@pytest.mark.slow
def test_published_config():
    checks.check_published("flux.1", (1, 3, 4))


def test_bfloat16():
    checks.check_bfloat16("flux.1", (1, 6, 8))


def test_layout_and_size_are_checked():
    vae = checks.abstract("sdxl", published=True)
    assert vae.latent_shape((2, 64, 40, 3)) == (2, 8, 5, 4)
    with pytest.raises(ValueError, match="16 or 24"):
        vae.encode(random(1, 20, 16, 3))
    with pytest.raises(ValueError, match=r"\(batch, height, width, 3\)"):
        vae.encode(random(1, 1, 16, 16, 3))
    with pytest.raises(ValueError, match="image model"):
        vae.decode_step(random(1, 2, 2, 4))


MEAN, STD = np.float32([-1.5, 0.2, 0.4, 2.0]), np.float32([8.0, 5.5, 6.5, 5.0])


@pytest.mark.parametrize(
    ("name", "fields", "pipeline"),
    [
        ("flux.1", {}, lambda z: z / 0.3611 + 0.1159),
        ("sdxl", {}, lambda z: z / 0.13025),
        ("sdxl", {"latents_mean": MEAN.tolist(), "latents_std": STD.tolist()}, lambda z: z * STD / 0.13025 + MEAN),
    ],
)
def test_latent_scaling(name, fields, pipeline):
    vae, z = checks.abstract(name, **fields), random(2, 3, 2, 4)
    assert_exact(vae.denormalize(z), pipeline(z))
    assert_exact(vae.normalize(pipeline(z)), z)
