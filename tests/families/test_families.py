"""What holds across families: configs, and latents that are scaled by one number."""

import math

import pytest

from tests.families import checks
from tests.parallel.helpers import collectives
from tests.reference import assert_exact, mesh, random

NAMES = ["sdxl", "cogvideox", "hunyuan-video", "hunyuan-video-1.5", "ltx-video", "ltx-2"]


@pytest.mark.parametrize("name", NAMES)
def test_unknown_field_is_refused_by_name(name):
    with pytest.raises(ValueError, match="use_wavelets"):
        checks.abstract(name, use_wavelets=True)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("sdxl", "act_fn", "elu"),
        ("sdxl", "down_block_types", ["ResnetDownsampleBlock2D"] * 2),
        ("cogvideox", "use_quant_conv", True),
        ("cogvideox", "temporal_compression_ratio", 8),
        ("cogvideox", "up_block_types", ["CogVideoXUpBlock3D"]),
        ("hunyuan-video", "temporal_compression_ratio", 8),
        ("hunyuan-video-1.5", "spatial_compression_ratio", 16),
        ("hunyuan-video-1.5", "temporal_compression_ratio", 8),
        ("ltx-video", "decoder_inject_noise", [True, True, False]),
        ("ltx-video", "decoder_spatial_padding_mode", "reflect"),
        ("ltx-video", "downsample_type", ["spatial"]),
        ("ltx-video", "decoder_block_out_channels", [8, 32]),
        ("ltx-2", "patch_size_t", 2),
        ("ltx-2", "encoder_causal", False),
        ("ltx-2", "decoder_spatial_padding_mode", "wrap"),
        ("ltx-2", "decoder_spatio_temporal_scaling", [True, False]),
    ],
)
def test_unsupported_value_is_refused_by_name(name, field, value):
    with pytest.raises(ValueError, match=field):
        checks.abstract(name, **{field: value})


@pytest.mark.parametrize(
    ("name", "factor"), [("cogvideox", 0.7), ("hunyuan-video", 0.476986), ("hunyuan-video-1.5", 1.03682)]
)
def test_latent_scaling(name, factor):
    vae, z = checks.abstract(name), random(2, 3, 2, 2, 4)
    assert_exact(vae.normalize(z), z * factor)
    assert_exact(vae.denormalize(z), z / factor)


@pytest.mark.parametrize("name", ["flux.1", "cogvideox", "hunyuan-video", "hunyuan-video-1.5"])
def test_unknown_scaling_is_never_guessed(name):
    vae = checks.abstract(name, scaling_factor=None)
    with pytest.raises(ValueError, match="does not say how its latents are scaled"):
        vae.normalize(random(*(1,) * (3 + vae.is_video), 4))


@pytest.mark.parametrize(
    ("name", "latents"),
    [
        ("flux.1", (1, 30, 8)),
        ("cogvideox", (1, 3, 30, 4)),
        pytest.param("hunyuan-video", (1, 3, 30, 4), marks=pytest.mark.slow),
        pytest.param("hunyuan-video-1.5", (1, 3, 30, 4), marks=pytest.mark.slow),
        ("ltx-2", (1, 2, 30, 4)),
    ],
)
def test_only_attention_gathers_and_only_at_latent_resolution(name, latents):
    vae = checks.abstract(name)
    gathers = collectives(checks.compiled_decode(vae, latents, mesh=mesh(height=4)), "all-gather")
    keys = math.prod(latents[:-2]) * 32 * latents[-1] * vae.config["block_out_channels"][-1]
    assert max((gather.size for gather in gathers), default=0) <= (0 if name in ("cogvideox", "ltx-2") else keys)
