"""The table of back ends: every entry passes one suite, a new one is one entry, and a faulty one is found out."""

import jax
import pytest
from flax import nnx

import jaxvae
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import back_end_for, table
from jaxvae.kernels.conv.reference import REFERENCE
from jaxvae.kernels.diagnosis import diagnose
from tests.kernels import suite
from tests.kernels.toy import Toy


class TestEveryEntry(suite.Anywhere):
    @pytest.fixture(params=table.BACK_ENDS, ids=lambda entry: entry.name)
    def back_end(self, request):
        return request.param


class TestEveryKernel(suite.AtFullWidth):
    @pytest.fixture(params=[entry for entry in table.BACK_ENDS if entry is not REFERENCE], ids=lambda entry: entry.name)
    def back_end(self, request):
        return request.param

    def test_passes_its_trials(self, back_end):
        suite.choice_of(back_end, suite.SMALL["fused"], "float16")
        (verdict,) = (found for found in diagnose(default_target(), "float16") if found.name == back_end.name)
        assert verdict.status in ("default", "usable"), verdict.detail


@pytest.fixture
def install(monkeypatch):
    def install(toy):
        monkeypatch.setattr(table, "BACK_ENDS", (toy, *table.BACK_ENDS))
        return toy

    return install


class TestAToyEntry(suite.Anywhere):
    @pytest.fixture
    def back_end(self, install):
        return install(Toy())

    def test_runs_a_model_in_the_chunk_that_it_likes(self, back_end):
        config = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "z_dim": 16, "num_res_blocks": 1}
        vae = jax.eval_shape(lambda: jaxvae.models.build(config, rngs=nnx.Rngs(0)))
        z = jax.ShapeDtypeStruct((1, 5, 2, 3, 16), "float32")
        jax.eval_shape(lambda vae, z: vae.decode(z, implementation="toy"), vae, z)
        assert {problem.positions[1] for problem in back_end.planned if problem.in_channels == 16} >= {1, 2}

    def test_is_the_default_only_where_it_applies(self, back_end):
        assert back_end_for(default_target(), "float32") is back_end
        assert back_end_for(Target("tpu"), "float32") is not back_end
        with pytest.raises(ValueError, match="'toy' is afraid of TPUs"):
            back_end_for(Target("tpu"), "float32", "toy")


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ({"platform": "tpu", "device_kind": "TPU v5 lite"}, "a TPU v5e"),
        ({"platform": "tpu", "device_kind": "TPU v6 lite"}, "a TPU v6e"),
        ({"platform": "gpu", "compute_capability": "7.5", "core_count": 40}, "7.5 (Turing)"),
        ({"platform": "gpu", "compute_capability": "8.9", "core_count": 58}, "8.9 (Ada)"),
        ({"platform": "gpu", "compute_capability": "12.0", "core_count": 170}, "12.0 (Blackwell)"),
        ({"platform": "gpu", "compute_capability": "gfx942", "core_count": 304}, "a GPU"),
    ],
)
def test_a_target_knows_its_architecture_or_generation(device, words):
    assert str(Target.of(type("Device", (), device)())).endswith(words)
