"""How many latent frames a step takes when the caller does not say."""

import functools

import jax
import pytest

from jaxvae.families import abstract_model
from jaxvae.kernels.conv import back_end_for
from jaxvae.kernels.dispatch import Target
from jaxvae.models import _base
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.kernels.cases import H100


class Scheduled(Exception):
    pass


@functools.cache
def abstract(name, dtype):
    return abstract_model(reference.config(name, True), dtype=dtype)


@pytest.fixture
def step(monkeypatch):
    """The input frames of one step, found without tracing the model."""

    def stop(frames, head, size, **_):
        raise Scheduled(size)

    def step(size, name="wan2.1", direction="decode", dtype="bfloat16", target=H100, **options):
        vae, pixels = abstract(name, dtype), (1, *size, 3)
        x = jax.ShapeDtypeStruct(pixels if direction == "encode" else vae.latent_shape(pixels), dtype)
        monkeypatch.setattr(_entry, "_target", lambda *_: target)
        monkeypatch.setattr(_base.Schedule, "of", stop)
        with pytest.raises(Scheduled) as raised:
            jax.eval_shape(lambda vae, x: getattr(vae, direction)(x, **options), vae, x)
        return raised.value.args[0]

    monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 11, 2)))
    assert back_end_for(H100, "bfloat16").name == "mosaic_gpu"
    return step


@pytest.mark.parametrize(
    ("size", "chunk"),
    [((81, 256, 256), 4), ((81, 480, 832), 2), ((81, 1088, 1920), 1), ((73, 256, 256), 2), ((77, 256, 256), 1)],
)
def test_hopper_takes_what_divides_the_clip_and_is_small_enough(step, size, chunk):
    assert step(size) == chunk
    assert step(size, direction="encode") == 4 * chunk


def test_a_mesh_counts_one_devices_pixels(step):
    assert step((81, 720, 1280), mesh=reference.mesh(height=4)) == 4
    assert step((81, 256, 256), mesh=reference.mesh(time=2)) == 2 * 2


@pytest.mark.parametrize(
    "options",
    [{"chunk": 1}, {"remat": True}, {"implementation": "xla"}, {"dtype": "float32"}, {"target": Target("gpu", (8, 0))}],
)
def test_everything_else_takes_one(step, options):
    assert step((81, 256, 256), **options) == 1


@pytest.mark.parametrize("name", ["cogvideox", "ltx-2"])
def test_a_familys_own_chunk_stands(step, name):
    assert step((129, 256, 256), name) == step((129, 256, 256), name, target=Target("cpu")) > 1
