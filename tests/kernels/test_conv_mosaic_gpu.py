"""The Hopper convolution: lowered anywhere, and run where there is a card."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxvae.kernels.conv import api
from jaxvae.kernels.dispatch import Target, default_target
from tests.kernels import cases
from tests.kernels.cases import CASES, H100, NORM, assert_close, case, needs_mosaic_gpu, solve

IN_SHARD_MAP = ["halos", "winograd combined with halos", "projected with halos"]


def kernels_in(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2")


def loss(result, like):
    return sum((y.astype("float32") ** 2).sum() for y, kept in zip(result, like, strict=True) if kept is not None)


def in_shard_map(method, devices):
    mesh = jax.sharding.Mesh(np.array(devices), "samples")
    return jax.shard_map(solve(method), mesh=mesh, in_specs=(P("samples"), P()), out_specs=P("samples"))


@pytest.mark.parametrize(
    ("target", "dtype", "reason"),
    [
        (Target("cpu"), "bfloat16", "needs a Hopper GPU .* not a CPU"),
        (Target("gpu", (8, 0), 108), "bfloat16", r"not compute capability \(8, 0\)"),
        (H100, "float32", "not float32" if cases.HAS_MOSAIC_GPU else "needs JAX 0.11.2"),
    ],
)
def test_declines_with_a_reason(target, dtype, reason):
    problem = CASES["ragged"].problem(dtype, target)
    with pytest.raises(ValueError, match=reason):
        api.choose(problem, "mosaic_gpu")
    assert api.choose(problem) == api.choose(problem, "xla")


@needs_mosaic_gpu
@pytest.mark.parametrize("name", CASES)
def test_lowers(name):
    method = api.choose(CASES[name].problem("bfloat16", H100))
    kind = next((kind for kind in ("Winograd", "Projected", "Narrow") if kind.lower() in name), "Direct")
    launches = 1 if kind != "Winograd" or "odd" in name else 2 if "combined" in name else 3
    assert type(method).__name__ == kind
    assert kernels_in(solve(method), *CASES[name].arrays("bfloat16")) == launches


@needs_mosaic_gpu
def test_highest_precision_rules_out_winograd():
    problem = dataclasses.replace(CASES["winograd"].problem("bfloat16", H100), precision="highest")
    assert type(api.choose(problem)).__name__ == "Direct"


@needs_mosaic_gpu
@pytest.mark.parametrize(("follower", "fuses"), [((1, 3, 3, 96, 96), True), ((3, 3, 3, 96, 96), False)])
def test_a_norm_is_left_to_a_follower_that_makes_a_pass_anyway(follower, fuses):
    problem = dataclasses.replace(CASES["fused"].problem("bfloat16", H100), next_kernel_shape=follower)
    assert (api.choose(problem).kernel.next_norm is not None) == fuses


@needs_mosaic_gpu
@pytest.mark.parametrize("name", IN_SHARD_MAP)
def test_gradient_lowers_inside_shard_map(name):
    operands, weights = CASES[name].arrays("bfloat16")
    fn = in_shard_map(api.choose(CASES[name].problem("bfloat16", H100)), jax.devices("cpu")[:2])
    operands = jax.tree.map(lambda x: np.concatenate([x, x]), operands)
    assert kernels_in(jax.grad(lambda *args: loss(result := fn(*args), result), (0, 1)), operands, weights) > 0


@pytest.mark.gpu
class TestOnTheCard:
    @pytest.fixture(autouse=True)
    def hopper(self):
        cases.skip_without_hopper()

    def method(self, problem_case, dtype):
        return api.choose(problem_case.problem(dtype, default_target()), "mosaic_gpu")

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    @pytest.mark.parametrize("name", CASES)
    def test_matches_the_reference(self, name, dtype):
        cases.check(CASES[name], self.method(CASES[name], dtype), dtype)

    @pytest.mark.parametrize("gain", [1e-6, 1e6])
    @pytest.mark.parametrize("name", ["winograd", "winograd combined with halos"])
    def test_winograd_keeps_bfloat16s_range(self, name, gain):
        cases.check(CASES[name], self.method(CASES[name], "bfloat16"), "bfloat16", gain=gain)

    @pytest.mark.parametrize("name", IN_SHARD_MAP)
    def test_gradients_inside_shard_map(self, name):
        arrays = CASES[name].arrays("bfloat16")
        fn = in_shard_map(self.method(CASES[name], "bfloat16"), jax.devices()[:1])
        like = jax.eval_shape(fn, *arrays)
        actual = jax.jit(jax.grad(lambda *args: loss(fn(*args), like), (0, 1)))(*arrays)
        expected = jax.jit(jax.grad(lambda *args: loss(cases.truth(CASES[name], *args), like), (0, 1)))(*arrays)
        jax.tree.map(lambda a, b: assert_close(a, b, 4 * cases.TOLERANCE["bfloat16"]), actual, expected)

    @pytest.mark.parametrize("name", ["winograd", "winograd combined", "winograd combined of two", "projected"])
    def test_vmap_gives_every_result_and_spares_the_callers_arrays(self, name):
        """These kernels write into an operand, which is here a slice of the caller's."""
        operands, weights = CASES[name].arrays("bfloat16")
        fn = solve(self.method(CASES[name], "bfloat16"))
        each = [operands, jax.tree.map(np.negative, operands)]
        stacked = jax.tree.map(lambda *x: np.stack(x), *each)
        on_card, each_on_card = jax.device_put((stacked, each))
        expected = jax.tree.map(lambda *y: np.stack(y), *(fn(one, weights) for one in each_on_card))
        jax.tree.map(np.testing.assert_array_equal, jax.vmap(fn, (0, None))(on_card, weights), expected)
        jax.tree.map(np.testing.assert_array_equal, (on_card, each_on_card), (stacked, each))

    @pytest.mark.parametrize("implementation", ["mosaic_gpu", "xla"])
    def test_right_to_the_last_row_past_two_to_the_31_elements(self, implementation):
        large, last = (case(1, frames, 720, 1280, 96, 96, norm=NORM, normed=True) for frames in (28, 1))
        _, weights = case(1, 1, 1, 1, 96, 96, norm=NORM).arrays("bfloat16")
        frame = jax.random.normal(jax.random.key(0), (1, 1, 720, 1280, 96), "bfloat16")
        x = jax.jit(lambda frame: frame * jnp.linspace(-1, 1, 28, dtype="bfloat16").reshape(1, -1, 1, 1, 1))(frame)
        method = api.choose(large.problem("bfloat16", default_target()), implementation)
        y = solve(method)(cases.Operands(x, x[:, :2]), weights).raw
        expected = cases.truth(last, cases.Operands(x[:, -1:], x[:, -3:-1]), weights).raw
        assert_close(y[:, -1:], expected, cases.TOLERANCE["bfloat16"])
