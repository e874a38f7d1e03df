import pytest
from flax import nnx

import jaxvae
from jaxvae.video import write_video
from tests.video.clips import moving_pattern

TINY = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 4,
    "dim_mult": [1],
    "temperal_downsample": [],
    "num_res_blocks": 0,
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds `videos`, and a tiny `model`."""
    folder = tmp_path_factory.mktemp("finetune")
    (folder / "videos" / "more").mkdir(parents=True)
    for index, name in enumerate(["a.mp4", "b.MKV", "more/é c.webm"]):
        write_video(folder / "videos" / name, moving_pattern(6 + index, 20 + 4 * index, 30))
    jaxvae.save(jaxvae.models.build(TINY, rngs=nnx.Rngs(0)), folder / "model")
    return folder
