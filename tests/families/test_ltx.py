"""LTX-Video and LTX-2 against diffusers."""

import diffusers
import jax
import numpy as np
import pytest

from tests import reference
from tests.families import checks
from tests.reference import assert_exact, mesh, random, tiny

NAMES = ["ltx-video", "ltx-2"]
LONG = 19
"""Latent frames that the tiny decoders take in several chunks."""


@pytest.mark.parametrize("name", NAMES)
def test_one_device(name):
    checks.check_both_ways(*tiny(name), (2, 2, 2, 3))


def test_long_clip_in_chunks():
    checks.check_decode(*tiny("ltx-video"), (2, LONG, 2, 3), chunk=3)


@pytest.mark.parametrize(
    ("name", "check", "latents", "axes"),
    [
        ("ltx-2", checks.check_decode, (1, 3, 2, 3), {"time": 2, "height": 4}),
        pytest.param("ltx-2", checks.check_encode, (1, 3, 2, 3), {"time": 2, "height": 3}, marks=pytest.mark.slow),
        pytest.param(
            "ltx-video", checks.check_decode, (3, LONG, 2, 3), {"batch": 2, "time": 3}, marks=pytest.mark.slow
        ),
    ],
)
def test_uneven_meshes(name, check, latents, axes):
    check(*tiny(name), latents, mesh=mesh(**axes), chunk=1)


def test_stream_looks_ahead_and_settles():
    model, vae = tiny("ltx-video")
    z = 2 * random(2, 12, 2, 3, 4)
    y, state = vae.decode_step(z[:, :1], timestep=checks.TIMESTEPS[:2])
    chunks, states = [y], []
    for i in range(1, 12):
        y, state = vae.decode_step(z[:, i : i + 1], state)
        chunks, states = [*chunks, y], [*states, jax.tree.map(np.shape, state)]
    chunks.append(vae.decode_step(z[:, :0], state, last=True)[0])
    assert [chunk.shape[1] for chunk in chunks] == [0] * 7 + [4] * 5 + [25]
    assert states[6:] == states[-1:] * 5
    assert_exact(np.concatenate(chunks, 1), checks.decoded(model, z))


def test_short_stream_is_decoded_at_its_end():
    model, vae = tiny("ltx-2")
    z = 2 * random(1, 2, 2, 3, 4)
    buffer = z[:, :1].copy()
    _, state = vae.decode_step(buffer)
    buffer[:] = z[:, 1:]
    assert_exact(vae.decode_step(buffer, state, last=True)[0], checks.decoded(model, z))


@pytest.mark.slow
def test_stream_on_a_mesh():
    model, vae = tiny("ltx-2")
    z = 2 * random(1, 9, 3, 2, 4)
    chunks = reference.stream(vae.decode_step, z, [3, 6, 0], mesh=mesh(time=2, height=2))
    assert_exact(np.concatenate(chunks, 1), checks.decoded(model, z))


@pytest.mark.slow
def test_encoding_stream():
    model, vae = tiny("ltx-2")
    x = random(1, 9, 8, 16, 3)
    assert_exact(np.concatenate(reference.stream(vae.encode_step, x, [1, 4, 4]), 1), checks.encoded(model, x)[0])


@pytest.mark.slow
def test_working_memory_is_flat_in_length():
    vae = tiny("ltx-2")[1]
    short, long = (checks.working_bytes(vae, (1, frames, 4, 4)) for frames in (32, 320))
    assert long < 1.1 * short


@pytest.mark.slow
def test_causal_decoder_with_other_resamplers():
    fields = {
        "decoder_causal": True,
        "timestep_conditioning": True,
        "downsample_type": ["spatial", "temporal", "spatiotemporal"],
        "spatio_temporal_scaling": [True, True, False],
        "block_out_channels": [8, 16, 16],
        "upsample_type": ["temporal", "spatial"],
        "upsample_residual": False,
    }
    checks.check_both_ways(*checks.variant("ltx-2", **fields), (1, 3, 2, 3))


@pytest.mark.slow
def test_version_0_9_0():
    fields = {
        "down_block_types": ["LTXVideoDownBlock3D"] * 2,
        "block_out_channels": [4, 8],
        "layers_per_block": [1, 1, 1],
        "spatio_temporal_scaling": [True, False],
        "decoder_block_out_channels": [4, 8],
        "decoder_spatio_temporal_scaling": [True, False],
        "upsample_factor": [1, 1],
        "upsample_residual": [False, False],
        "timestep_conditioning": False,
    }
    checks.check_both_ways(*checks.variant("ltx-video", **fields), (1, 3, 2, 3))


def test_timestep_is_a_number_or_one_for_each_sample():
    _, vae = tiny("ltx-video")
    z = 2 * random(2, 2, 2, 3, 4)
    np.testing.assert_array_equal(vae.decode(z, timestep=0.05), vae.decode(z, timestep=[0.05, 0.05]))
    np.testing.assert_array_equal(vae.decode(z), vae.decode(z, timestep=0))
    assert reference.relative_error(vae.decode(z), vae.decode(z, timestep=0.05)) > 1e-2
    for bad in ([0.1] * 3, "0.05", float("nan"), [[0.1, 0.1]]):
        with pytest.raises(ValueError, match="one for each of the 2 samples"):
            vae.decode(z, timestep=bad)
    with pytest.raises(ValueError, match="takes none"):
        tiny("ltx-2")[1].decode(z, timestep=0.05)


def test_sizes():
    vae = checks.abstract("ltx-2", published=True)
    assert vae.latent_shape((1, 121, 512, 768, 3)) == (1, 16, 16, 24, 128)
    with pytest.raises(ValueError, match="32 or 64"):
        vae.encode(random(1, 1, 48, 64, 3))
    with pytest.raises(ValueError, match="at least 2 rows"):
        tiny("ltx-2")[1].decode(random(1, 1, 1, 3, 4))


@pytest.mark.parametrize(("name", "pipeline"), [("ltx-video", "LTXPipeline"), ("ltx-2", "LTX2Pipeline")])
def test_latent_scaling(name, pipeline):
    model, vae = checks.variant(name, scaling_factor=0.8)
    z = random(2, 3, 2, 2, 4)
    step = getattr(diffusers, pipeline)._normalize_latents
    normalized = reference.from_torch(step(reference.to_torch(z), model.latents_mean, model.latents_std, 0.8))
    assert_exact(vae.normalize(z), normalized)
    assert_exact(vae.denormalize(normalized), z)


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("ltx-video"), (2, 2, 2, 3), remat=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_bfloat16(name):
    checks.check_bfloat16(name, (1, 2, 3, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "check"), [("ltx-2", checks.check_both_ways), ("ltx-video", checks.check_decode)])
def test_every_published_layer_at_a_fraction_of_its_width(name, check):
    """The two encoders are the same network."""
    check(*checks.narrow_published(name, 16), (1, 2, 3, 4))
