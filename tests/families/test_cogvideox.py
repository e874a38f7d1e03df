"""CogVideoX against diffusers, whose chunks are part of the result."""

import numpy as np
import pytest

from tests import reference
from tests.families import checks
from tests.reference import assert_exact, mesh, random, tiny

CLIP = (2, 5, 3, 2)


def test_one_device():
    checks.check_both_ways(*tiny("cogvideox"), CLIP)


def test_chunk_changes_nothing():
    checks.check_both_ways(*tiny("cogvideox"), CLIP, chunk=3)


def test_uneven_mesh():
    checks.check_decode(*tiny("cogvideox"), (1, 3, 3, 2), mesh=mesh(time=2, height=4))


@pytest.mark.slow
@pytest.mark.parametrize(("check", "devices"), [(checks.check_encode, 2), (checks.check_both_ways, 3)])
def test_time_split_changes_nothing(check, devices):
    check(*tiny("cogvideox"), (1, 5, 8, 8), mesh=mesh(time=devices))


@pytest.mark.slow
@pytest.mark.parametrize("latent_frames", [1, 4])
def test_one_frame_and_even_lengths(latent_frames):
    checks.check_both_ways(*tiny("cogvideox"), (1, latent_frames, 2, 3))


def test_stream_waits_for_its_first_chunk():
    model, vae = tiny("cogvideox")
    z = 2 * random(1, 5, 3, 2, 4)
    chunks = reference.stream(vae.decode_step, z, [1, 2, 2, 0])
    assert [chunk.shape[1] for chunk in chunks] == [0, 9, 8, 0]
    assert_exact(np.concatenate(chunks, 1), checks.decoded(model, z))


@pytest.mark.slow
def test_encoding_stream():
    model, vae = tiny("cogvideox")
    x = random(1, 17, 8, 12, 3)
    assert_exact(np.concatenate(reference.stream(vae.encode_step, x, [1, 8, 8]), 1), checks.encoded(model, x)[0])


def test_stream_refuses_chunks_that_would_change_the_result():
    vae = checks.abstract("cogvideox")
    _, state = vae.decode_step(random(1, 1, 2, 2, 4))
    with pytest.raises(ValueError, match="multiples of 2"):
        vae.decode_step(random(1, 1, 2, 2, 4), state)
    _, state = vae.encode_step(random(1, 1, 8, 8, 3))
    with pytest.raises(ValueError, match="multiples of 8"):
        vae.encode_step(random(1, 4, 8, 8, 3), state)


def test_lengths():
    vae = checks.abstract("cogvideox", published=True)
    for frames in (1, 8, 9, 16, 17, 49):
        assert vae.pixel_shape(vae.latent_shape((1, frames, 16, 24, 3))) == (1, frames, 16, 24, 3)
    with pytest.raises(ValueError, match="9 or 17"):
        vae.encode(random(1, 13, 16, 24, 3))
    assert vae.padded_shape((1, 13, 16, 24, 3))[1] == 17


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny("cogvideox"), (1, 3, 3, 2), mesh=mesh(height=2))


@pytest.mark.slow
def test_bfloat16():
    checks.check_bfloat16("cogvideox", (1, 3, 4, 6))


@pytest.mark.slow
def test_every_published_layer_at_a_fraction_of_its_width():
    checks.check_both_ways(*checks.narrow_published("cogvideox"), (1, 3, 3, 4))
