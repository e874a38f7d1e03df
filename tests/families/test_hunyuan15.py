"""HunyuanVideo 1.5, which runs in chunks with a memory of keys and values, against diffusers, which runs whole."""

import jax
import numpy as np
import pytest

from tests import reference
from tests.families import checks
from tests.reference import assert_exact, mesh, random, tiny

NAME = "hunyuan-video-1.5"


def test_one_device():
    checks.check_both_ways(*tiny(NAME), (2, 4, 3, 2))


@pytest.mark.parametrize("check", [checks.check_decode, pytest.param(checks.check_encode, marks=pytest.mark.slow)])
def test_uneven_mesh(check):
    check(*tiny(NAME), (1, 5, 4, 2), mesh=mesh(time=2, height=3))


def test_stream_fills_its_room_and_no_more():
    model, vae = tiny(NAME)
    z = 2 * random(1, 4, 2, 3, 4)
    y, state = vae.decode_step(z[:, :1], max_frames=4)
    chunks = [y]
    for i in (1, 2, 3):
        y, after = vae.decode_step(z[:, i : i + 1], state)
        assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)
        chunks, state = [*chunks, y], after
    assert_exact(np.concatenate(chunks, 1), checks.decoded(model, z))
    with pytest.raises(ValueError, match=r"5 frames.*max_frames=4"):
        vae.decode_step(z[:, :1], state)
    with pytest.raises(ValueError, match="cannot change"):
        vae.decode_step(z[:, :1], state, max_frames=9)
    spoilt, _ = jax.jit(lambda vae, z, state: vae.decode_step(z, state))(vae, z[:, :1], state)
    assert np.isnan(spoilt).all()


@pytest.mark.slow
def test_encoding_stream_with_room_to_spare():
    model, vae = tiny(NAME)
    x = random(1, 5, 12, 8, 3)
    means = reference.stream(vae.encode_step, x, [1, 4], opening={"max_frames": 12}, chunk=2, mesh=mesh(height=2))
    assert_exact(np.concatenate(means, 1), checks.encoded(model, x)[0])


@pytest.mark.parametrize("max_frames", [None, 0, 2.5, True])
def test_stream_needs_max_frames(max_frames):
    with pytest.raises(ValueError, match="pass as max_frames the most latent frames"):
        checks.abstract(NAME).decode_step(random(1, 1, 2, 2, 4), max_frames=max_frames)


@pytest.mark.slow
def test_bfloat16():
    # With 4 channels the error hangs on a few roundings, and can fall on either side of diffusers'.
    checks.check_bfloat16(NAME, (1, 2, 4, 6), block_out_channels=[16, 32, 64])


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny(NAME), (1, 3, 2, 3))


@pytest.mark.slow
def test_every_published_layer_at_a_fraction_of_its_width():
    checks.check_both_ways(*checks.narrow_published(NAME, 16), (1, 2, 3, 4))
