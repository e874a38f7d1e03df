"""Whole models in the TPU's formulation, run on a CPU. The pictures are long and thin, so that they are cut."""

import jax
import numpy as np
import pytest

from tests import reference
from tests.families import checks
from tests.reference import assert_exact, mesh, tiny

ON_STRIPS = {"implementation": "tpu"}
BOTH_WAYS = {"encode", "decode"}
CUT = {"wan2.1": BOTH_WAYS, "wan2.2": BOTH_WAYS, "ltx-video": {"encode"}, "ltx-2": {"encode"}}


def program(name, direction, implementation):
    vae = checks.abstract(name)
    frames = () if not vae.is_video else (1,) if name == "qwen-image" else (3,)
    latents = (2, *frames, 32, 32, vae.latent_channels)
    shape = latents if direction == "decode" else vae.padded_shape(vae.pixel_shape(latents))
    options = checks.timesteps(vae, 2) if direction == "decode" else {}
    run = jax.jit(lambda vae, x: getattr(vae, direction)(x, implementation=implementation, **options))
    return run.lower(vae, jax.ShapeDtypeStruct(shape, "float32")).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", reference.TINY)
def test_every_other_program_is_xlas_own(name):
    changed = {way for way in BOTH_WAYS if program(name, way, "tpu") != program(name, way, "xla")}
    assert changed == CUT.get(name, set())


def test_a_stream_continues_across_calls():
    model, vae = tiny("wan2.1")
    z, _ = checks.inputs(vae, (2, 3, 32, 3))
    frames = reference.stream(vae.decode_step, z, [1, 1, 1], closes=False, **ON_STRIPS)
    assert_exact(np.concatenate(frames, 1), checks.decoded(model, z))


@pytest.mark.slow
def test_wan_with_layers_of_uneven_size():
    checks.check_both_ways(*tiny("wan2.2"), (1, 3, 3, 36), **ON_STRIPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ltx-video", "ltx-2"])
def test_ltx_encoders(name):
    checks.check_encode(*tiny(name), (2, 3, 2, 16), **ON_STRIPS)


@pytest.mark.slow
def test_on_an_uneven_mesh():
    checks.check_decode(*tiny("wan2.1"), (2, 3, 5, 64), mesh=mesh(batch=2, height=3), **ON_STRIPS)


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("wan2.1"), (2, 2, 16, 2), **ON_STRIPS)
