"""HunyuanVideo against diffusers with its temporal tiling off."""

import pytest

from jaxvae.families import abstract_model
from tests.families import checks
from tests.reference import config, mesh, random, tiny


def test_one_device():
    checks.check_both_ways(*tiny("hunyuan-video"), (2, 6, 3, 2))


@pytest.mark.parametrize("check", [checks.check_decode, pytest.param(checks.check_encode, marks=pytest.mark.slow)])
def test_uneven_mesh(check):
    check(*tiny("hunyuan-video"), (1, 4, 3, 2), mesh=mesh(time=3, height=2))


@pytest.mark.slow
def test_one_frame():
    checks.check_both_ways(*tiny("hunyuan-video"), (1, 1, 2, 3))


def test_streams_are_refused_with_the_reason():
    vae = checks.abstract("hunyuan-video")
    with pytest.raises(ValueError, match=r"early frames depend on late ones.*mesh"):
        vae.decode_step(random(1, 1, 2, 2, 4))
    with pytest.raises(ValueError, match=r"early frames depend on late ones.*mesh"):
        vae.encode_step(random(1, 1, 8, 8, 3))


@pytest.mark.slow
def test_bfloat16():
    checks.check_bfloat16("hunyuan-video", (1, 2, 4, 6))


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("hunyuan-video"), (1, 3, 3, 2))


@pytest.mark.slow
def test_every_published_layer_at_a_fraction_of_its_width():
    checks.check_both_ways(*checks.narrow_published("hunyuan-video"), (1, 2, 3, 4))


@pytest.mark.slow
def test_129_frames_of_720p_compile_for_8_devices_of_80_gb():
    vae = abstract_model(config("hunyuan-video", published=True), dtype="bfloat16")
    memory = checks.compiled_decode(vae, (1, 33, 90, 160), mesh=mesh(height=2, width=4)).memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes < 80e9
