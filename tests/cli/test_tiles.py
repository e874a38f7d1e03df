"""`--tiles`."""

import jax
import numpy as np
import pytest

import jaxvae
from jaxvae.video import VideoReader, write_video
from tests.planning.models import abstract_model, random_model
from tests.video.clips import largest_difference, moving_pattern


@pytest.mark.slow
def test_tiles_are_offered_and_give_the_librarys_tiled_result(facts, refusal):
    shapes = jax.tree.structure(abstract_model("flux.1", sample_size=8))
    vae, frames = jax.tree.unflatten(shapes, jax.tree.leaves(random_model("flux.1"))), moving_pattern(1, 10, 6)
    jaxvae.save(vae, "model")
    write_video("in.png", frames)
    facts("roundtrip", "in.png", "out.png", "--model", "model", "--tiles")
    z = vae.encode(frames / np.float32(127.5) - 1, tiles=True).mean
    written = np.stack(list(VideoReader("out.png")))
    np.testing.assert_array_equal(written, vae.decode(z, tiles=True, as_uint8=True))
    assert largest_difference(written, np.asarray(vae.decode(z, as_uint8=True))) > 2
    assert facts("plan", "10x6", "--model", "model", "--only", "decode", "--tiles")["decode"]["tiles"]["size"] == [8, 8]
    assert "--tiles" in refusal("plan", "10x6", "--model", "model", "--only", "decode", "--memory", "2KiB")
