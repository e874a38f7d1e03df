"""A back end that is broken at import, in planning or in its check costs one warning, and never the result."""

import importlib
import sys
import threading

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae.compilation import export_cache, versions
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.cat_pad import api as cat_pad
from jaxvae.kernels.conv import back_end_for, choose, self_check, table
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.tpu import TPU
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.fallback import Unusable
from tests.kernels import cases, interpreter
from tests.kernels.cases import CASES, H100
from tests.kernels.toy import Toy

pytestmark = pytest.mark.usefixtures("no_known_faults")

X = np.random.default_rng(0).standard_normal((1, 2, 3, 4, 2), np.float32)


class BrokenAtImport(Toy):
    def plan(self, problem):
        return importlib.import_module("tests.kernels.no_such_kernels").plan(problem)

    def is_tested(self, target):
        return True


class BrokenInPlanning(BrokenAtImport):
    def plan(self, problem):
        if problem.out_channels == 2:  # The first layer is planned, and the second is not.
            raise ZeroDivisionError("no tile fits")
        return Toy.plan(self, problem)


class BrokenInListingTrials(Toy):
    def trials(self, target):
        raise AttributeError("no mangle_type")


class CheckedByMethod(Toy):
    serves_all_sizes = True

    def trials(self, target):
        raise AssertionError("The call's own layers are the trials.")


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (BrokenAtImport, "failed to load or plan its kernels .* ModuleNotFoundError: .*no_such_kernels"),
        (BrokenInPlanning, "failed to load or plan its kernels .* ZeroDivisionError: no tile fits"),
        (BrokenInListingTrials, "failed its check against XLA .* AttributeError: no mangle_type"),
        (lambda: Toy(0.5), "failed its check against XLA .* is off by"),
        (lambda: CheckedByMethod(0.5), "failed its check against XLA .* is off by"),
        (lambda: CheckedByMethod("no number"), "failed its check against XLA .* TypeError"),
        (lambda: Toy(np.nan), "failed its check against XLA .* is off by nan"),
    ],
)
@pytest.mark.parametrize("inside_jit", [False, True])
def test_a_broken_back_end_gives_one_warning_and_the_right_result(monkeypatch, broken, cause, inside_jit):
    rngs = nnx.Rngs(0)
    decoder = jaxvae.nn.Chain(jaxvae.nn.CausalConv(2, 3, rngs=rngs), jaxvae.nn.CausalConv(3, 2, rngs=rngs))
    vae = jaxvae.VAE(None, decoder, latent_channels=2)
    expected = vae.decode(X, implementation="reference")
    jax.clear_caches()
    monkeypatch.setattr(table, "BACK_ENDS", (broken(), *table.BACK_ENDS))
    with pytest.warns(RuntimeWarning, match=f"'toy' back end is not used.* {cause}.*pip install") as warned:
        results = [(jax.jit(vae.decode) if inside_jit else vae.decode)(X[:, :frames]) for frames in (2, 1)]
    assert len(warned) == 1
    for y in results:
        np.testing.assert_allclose(y, expected[:, : y.shape[1]], atol=1e-5)
    with pytest.raises(ValueError, match=f"'toy' {cause}"):
        vae.decode(X, implementation="toy")


def test_a_passed_check_is_kept_for_the_next_process_until_the_doctor_fails_it(monkeypatch, tmp_path):
    def in_a_new_process(toy, **options):
        monkeypatch.setattr("jaxvae.kernels.fallback._faults", {})
        self_check._checks.clear()
        self_check.require_usable(toy, default_target(), "float16", **options)
        return len(toy.planned)

    monkeypatch.setattr(export_cache, "folder", lambda: tmp_path / "jaxvae")
    assert [in_a_new_process(Toy()) for _ in range(2)] == [1, 0]
    with monkeypatch.context() as upgraded:
        upgraded.setattr(export_cache, "_environment", lambda: ("other versions",))
        assert in_a_new_process(Toy()) == 1
    for options in {"always_check": True}, {}:
        with pytest.raises(Unusable, match="is off by"):
            in_a_new_process(Toy(0.5), **options)


def test_a_method_is_checked_once_on_a_small_copy_of_the_first_layer_that_needs_it(monkeypatch):
    toy = CheckedByMethod()
    monkeypatch.setattr(table, "BACK_ENDS", (toy, *table.BACK_ENDS))
    large = Problem((2, 16, 480, 832), (3, 3, 3, 5, 7), "float32", default_target())
    assert [choose(large).back_end for _ in range(2)] == [toy, toy]
    assert [problem.kernel_shape for problem in toy.planned if problem != large] == [large.kernel_shape]


def test_a_calls_trials_run_side_by_side(monkeypatch):
    both, turns, rngs = threading.Barrier(2, timeout=30), [], nnx.Rngs(0)
    monkeypatch.setattr(table, "BACK_ENDS", (CheckedByMethod(), *table.BACK_ENDS))
    monkeypatch.setattr(self_check, "run_trial", lambda *_: turns.append(both.wait()))
    layers = (jaxvae.nn.Conv(2, 2, (3, 3), upsample=upsample, rngs=rngs) for upsample in (False, True))
    jaxvae.VAE(None, jaxvae.nn.Chain(*layers), latent_channels=2).decode(X, implementation="toy")
    assert sorted(turns) == [0, 1]


def test_a_named_back_end_raises_without_a_warning(monkeypatch, recwarn):
    monkeypatch.setattr(table, "BACK_ENDS", (BrokenAtImport(), *table.BACK_ENDS))
    with pytest.raises(ValueError, match=r"'toy' failed to load") as raised:
        jaxvae.shard(jaxvae.nn.CausalConv(2, 3, rngs=nnx.Rngs(0)), implementation="toy")(X)
    assert isinstance(raised.value.__cause__, ModuleNotFoundError) and not recwarn


@pytest.fixture
def unimportable_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxvae.kernels.conv.triton.methods", None)
    monkeypatch.delattr("jaxvae.kernels.conv.triton.methods", raising=False)


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(
    ("target", "name"),
    [(Target("gpu", (8, 9), 58), "xla"), pytest.param(H100, "mosaic_gpu", marks=cases.needs_mosaic_gpu)],
)
def test_a_triton_that_cannot_be_imported_costs_only_its_own_kernels(unimportable_triton, monkeypatch, target, name):
    monkeypatch.setattr(cat_pad, "default_target", lambda: target)
    with pytest.warns(RuntimeWarning, match="'triton' back end is not used.* triton==3.6.0") as warned:
        chosen = [choose(CASES[case].problem("bfloat16", target)).back_end.name for case in ("winograd", "halos")]
        assert cat_pad.causal_cat_pad(X, None, (2, 1, 1)).shape == (1, 4, 5, 6, 2)
    assert chosen == [name, name] and len(warned) == 1


def test_a_gpu_that_misses_its_kernels_for_a_version_says_so(monkeypatch, recwarn):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    monkeypatch.setattr(versions, "installed", lambda package: None)
    assert back_end_for(Target("gpu", (8, 0), 108), "float32").name == "xla" and not recwarn
    assert [back_end_for(H100, "bfloat16").name for _ in range(2)] == ["xla", "xla"]
    hopper, triton = (str(warning.message) for warning in recwarn)
    assert "'mosaic_gpu'" in hopper and 'pip install "jax[cuda13]==0.11.2"' in hopper
    assert repr(TRITON.name) in triton and "triton==3.6.0 jax-triton==0.3.1" in triton


def test_cudnns_graph_interface_is_left_out_for_a_t4_and_for_a_gpu_that_is_absent(monkeypatch):
    t4, option = Target("gpu", (7, 5), 40), "xla_gpu_experimental_enable_conv_fusion"
    monkeypatch.setattr(versions, "are_tested", lambda *_: True)
    for here, target, is_used in (H100, H100, True), (t4, t4, False), (Target("cpu"), H100, False):
        monkeypatch.setattr(Target, "of", lambda _, here=here: here)
        assert (option in TRITON.xla_options(target)) == is_used


def test_the_tpu_back_end_is_checked_on_a_tpu(monkeypatch):
    from jaxvae.kernels.conv.tpu import Strips

    if default_target().platform != "cpu":
        pytest.skip("a CPU stands in for the TPU")
    v5e, v6e = Target("tpu", generation="v5e"), Target("tpu", generation="v6e")
    assert {TPU.plan(problem).strips.axis for problem in TPU.trials(v5e)} == {2, 3}
    monkeypatch.setattr(self_check.Target, "of", lambda _: v5e)
    assert back_end_for(v5e, "bfloat16") is TPU

    join = Strips.join
    monkeypatch.setattr(Strips, "join", lambda self, x: join(self, x[::-1]))
    monkeypatch.setattr(self_check.Target, "of", lambda _: v6e)
    with pytest.warns(RuntimeWarning, match=r"'tpu' back end .* failed its check .* is off by .*jax\[tpu\]"):
        assert back_end_for(v6e, "bfloat16").name == "xla"
