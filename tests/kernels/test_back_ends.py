"""The table of back ends: every entry passes one suite, a new one is one entry, and a faulty one is found out."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.kernels.conv import BackEnd, back_end_for, table
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.reference import REFERENCE, Reference
from jaxvae.kernels.dispatch import Declined, Target, default_target
from tests.kernels import suite


class TestEveryEntry(suite.Anywhere):
    @pytest.fixture(params=table.BACK_ENDS, ids=lambda entry: entry.name)
    def back_end(self, request):
        return request.param


class TestEveryKernel(suite.AtFullWidth):
    @pytest.fixture(params=[entry for entry in table.BACK_ENDS if entry is not REFERENCE], ids=lambda entry: entry.name)
    def back_end(self, request):
        return request.param

    def test_passes_its_trials_under_a_jax_that_has_not_been_run(self, back_end, monkeypatch):
        suite.choice_of(back_end, suite.SMALL["fused"], "float16")
        monkeypatch.setattr(jax, "__version__", "99.0")
        fresh = type(back_end)()
        monkeypatch.setattr(table, "BACK_ENDS", (fresh,))
        assert back_end_for(default_target(), "float16") is fresh


@dataclasses.dataclass(frozen=True)
class Opaque(Reference):
    """Stands for a kernel: JAX cannot differentiate it."""

    error: float = 0.0

    def run(self, operands, packed):
        result = jax.lax.stop_gradient(super().run(operands, packed))
        return result._replace(raw=result.raw + self.error)


class Toy(BackEnd):
    name = "toy"

    def __init__(self, error=0.0):
        self.error, self.planned = error, []

    def require(self, target, dtype):
        if target.platform == "tpu":
            raise Declined("is afraid of TPUs")

    def plan(self, problem):
        self.planned.append(problem)
        return Opaque(problem, self.error) if problem.is_dense_3x3 else None

    def twin(self, problem):
        return Reference(problem)

    def chunk(self, pixels):
        return 2

    def trials(self, target):
        return [Problem((1, 1, 3, 4), (3, 3, 3, 2, 5), jnp.dtype("float16"), target)]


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


@pytest.mark.parametrize("error", [0.5, np.nan])
def test_a_faulty_kernel_is_found_once_inside_jit_and_not_used(install, error):
    toy, conv = install(Toy(error)), jaxvae.nn.CausalConv(2, 3, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((1, 2, 3, 4, 2), np.float32)
    with pytest.warns(RuntimeWarning, match="'toy' kernels failed their check against XLA") as warned:
        y = jax.jit(lambda x: conv(conv(x)[..., :2]))(x)
    assert len(warned) == len(toy.planned) == 1
    plain = jaxvae.shard(conv, implementation="xla")
    np.testing.assert_allclose(y, plain(plain(x)[..., :2]), atol=1e-5)
    with pytest.raises(ValueError, match="'toy' failed its check against XLA"):
        back_end_for(default_target(), "float32", "toy")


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
    assert str(Target.of(SimpleNamespace(**device))).endswith(words)
