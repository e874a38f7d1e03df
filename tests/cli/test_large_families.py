"""The commands on a model whose clips have a fixed length, and on one that gives no distribution."""

import numpy as np
import pytest

import jaxvae
from jaxvae.video import VideoReader, write_video
from tests.reference import tiny
from tests.video.clips import largest_difference, moving_pattern


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frames", "mode"),
    [("minimax-h3", 45, "streamed"), ("minimax-h3", 3, "streamed"), ("dc-ae", 3, "frame by frame")],
)
def test_roundtrip_gives_the_frames_of_one_call(facts, name, frames, mode):
    vae, clip = tiny(name)[1], np.stack(list(moving_pattern(frames, 7, 13)))
    jaxvae.save(vae, "model")
    write_video("in.mkv", clip)
    assert facts("roundtrip", "in.mkv", "out.mkv", "--model", "model")["mode"] == {"encode": mode, "decode": mode}

    x = vae.pad(clip[None] if vae.is_video else clip) / np.float32(127.5) - 1
    y = np.asarray(vae.decode(vae.encode(x).mean)).reshape(-1, *x.shape[-3:])[:frames, :7, :13]
    assert (np.abs(y) < 1).mean() > 0.3
    assert largest_difference(np.stack(list(VideoReader("out.mkv"))), (y.clip(-1, 1) + 1) * 127.5) < 0.53


@pytest.mark.slow
def test_a_budget_chooses_how_many_tiles_go_at_once(facts):
    jaxvae.save(tiny("minimax-h3")[1], "model")
    write_video("in.mkv", moving_pattern(45, 7, 13))
    result = facts("roundtrip", "in.mkv", "out.mkv", "--model", "model", "--memory", "1GiB")
    assert result["chunk"] == {"encode": 1, "decode": 4}
