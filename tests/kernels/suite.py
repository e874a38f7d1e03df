"""What every back end of the convolution must pass. `test_back_ends.py` runs it for each entry of the table."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import default_target
from jaxvae.kernels.conv import choose
from jaxvae.kernels.fallback import Declined
from tests.kernels import cases
from tests.kernels.cases import CASES, NORM, TOLERANCE, VALID, assert_close, case, in_shard_map, loss, solve

SMALL = {
    "fused": case(2, 3, 5, 7, 8, 12, residual=True, norm=NORM, next_norm=NORM),
    "halos": case(2, 1, 2, 3, 4, 5, halos=(1, 1), padding=VALID),
    "upsample": case(2, 2, 3, 5, 4, 3, residual=True, upsample=True, halos=(1, 1)),
}

SCALED = {
    "after a norm": case(2, 1, 5, 7, 8, 12, time_taps=1, source="affine", **cases.AFTER_GROUP_NORM),
    "onto a residual": case(2, 1, 5, 7, 8, 8, time_taps=1, residual=True, source="affine", **cases.AFTER_GROUP_NORM),
    "measured": case(2, 2, 3, 5, 4, 3, residual=True, upsample=True, halos=(1, 1)),
    "with an rms norm": SMALL["fused"],
    "with a border": case(2, 3, 3, 5, 4, 3, norm=NORM, lead=1, border="reflect"),
    "measured, with a border": case(2, 3, 3, 5, 4, 3, lead=1, border="replicate"),
}


def choice_of(back_end, problem_case, dtype):
    try:
        back_end.require(default_target(), dtype)
    except Declined as reason:
        pytest.skip(f"{back_end.name} {reason}")
    return choose(problem_case.problem(dtype, default_target()), back_end.name)


def check_gradients(back_end, problem_case):
    arrays = problem_case.arrays("bfloat16")
    fn = in_shard_map(choice_of(back_end, problem_case, "bfloat16"), jax.devices()[:1])
    like = jax.eval_shape(fn, *arrays)
    actual = jax.jit(jax.grad(lambda *args: loss(fn(*args), like), (0, 1)))(*arrays)
    expected = jax.jit(jax.grad(lambda *args: loss(cases.truth(problem_case, *args), like), (0, 1)))(*arrays)
    jax.tree.map(lambda a, b: assert_close(a, b, 4 * TOLERANCE["bfloat16"]), actual, expected)


def check_vmap(back_end, problem_case):
    """Kernels write into an operand, which is here a slice of the caller's."""
    operands, weights = problem_case.arrays("bfloat16")
    choice = choice_of(back_end, problem_case, "bfloat16")
    # A kernel is run once for each example, while XLA may batch its sums in another order.
    tolerance = 0 if back_end.gradient_reference(choice.method.problem) else TOLERANCE["bfloat16"]
    fn = solve(choice)
    each = [operands, jax.tree.map(np.negative, operands)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *each)
    on_device, each_on_device = jax.device_put((stacked, each))
    expected = jax.tree.map(lambda *y: np.stack(y), *(fn(one, weights) for one in each_on_device))
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance), jax.vmap(fn, (0, None))(on_device, weights), expected)
    jax.tree.map(np.testing.assert_array_equal, (on_device, each_on_device), (stacked, each))


class Anywhere:
    """Subclasses give a `back_end` fixture."""

    @pytest.mark.parametrize("name", SMALL)
    def test_matches_the_reference(self, back_end, name):
        cases.check(SMALL[name], choice_of(back_end, SMALL[name], "float16"), "float16")

    @pytest.mark.parametrize("name", SCALED)
    def test_scaled_float16_keeps_float32s_range(self, back_end, name):
        choice_of(back_end, SCALED[name], "float16")
        cases.check_scaled(SCALED[name], back_end.name, 1e6)

    def test_scaled_float16_has_room_for_the_largest_sum_that_a_history_can_give(self, back_end):
        one = case(1, 1, 5, 7, 8, 8, residual=True, source="affine", **cases.AFTER_GROUP_NORM)
        choice_of(back_end, one, "float16")
        problem = dataclasses.replace(one.problem("float32", default_target()), scales_to_float16=True)
        operands, weights = one.arrays("float32")
        operands = operands._replace(history=np.full_like(operands.history, 1e4))
        weights = weights._replace(kernel=abs(weights.kernel))
        actual = cases.solve(choose(problem, back_end.name))(operands, weights).raw
        cases.assert_close(actual, cases.truth(one, operands, weights).raw, cases.TOLERANCE["float16"])

    def test_gradients_inside_shard_map(self, back_end):
        check_gradients(back_end, SMALL["halos"])

    def test_vmap_gives_every_result_and_spares_the_callers_arrays(self, back_end):
        check_vmap(back_end, SMALL["fused"])


@pytest.mark.gpu
class AtFullWidth:
    """The shapes of real models, which take a GPU."""

    @pytest.fixture(autouse=True)
    def gpu(self):
        if default_target().platform != "gpu":
            pytest.skip("needs a GPU")

    @pytest.mark.parametrize("name", CASES)
    def test_matches_the_reference(self, back_end, name):
        for dtype in "float16", "bfloat16":
            cases.check(CASES[name], choice_of(back_end, CASES[name], dtype), dtype)

    @pytest.mark.parametrize("gain", [1e-6, 1e6])
    @pytest.mark.parametrize("name", ["winograd", "winograd combined with halos"])
    def test_keeps_bfloat16s_range(self, back_end, name, gain):
        cases.check(CASES[name], choice_of(back_end, CASES[name], "bfloat16"), "bfloat16", gain=gain)

    @pytest.mark.parametrize(
        "name",
        [
            "wide picture",
            "picture after a group norm",
            "upsample onto a residual",
            "winograd with halos",
            "winograd combined, reflected",
            "winograd combined when modulated",
        ],
    )
    def test_scaled_float16_keeps_float32s_range(self, back_end, name):
        choice_of(back_end, CASES[name], "float16")
        cases.check_scaled(CASES[name], back_end.name, 1e6)

    @pytest.mark.parametrize("name", cases.WITH_HALOS)
    def test_gradients_inside_shard_map(self, back_end, name):
        check_gradients(back_end, CASES[name])

    @pytest.mark.parametrize("name", ["winograd", "winograd combined", "winograd combined of two", "projected"])
    def test_vmap_gives_every_result_and_spares_the_callers_arrays(self, back_end, name):
        check_vmap(back_end, CASES[name])

    def test_the_input_may_be_its_own_residual(self, back_end):
        own = case(1, 1, 300, 400, 64, 64, time_taps=1)
        (operands, weights), choice = own.arrays("bfloat16"), choice_of(back_end, own, "bfloat16")
        y = jax.jit(lambda x: choice.solve(cases.Operands(-x, residual=-x), weights).raw)(-operands.x)
        assert_close(y, cases.truth(own, operands._replace(residual=operands.x), weights).raw, TOLERANCE["bfloat16"])

    def test_right_to_the_last_row_past_two_to_the_31_elements(self, back_end):
        large, last = (case(1, frames, 720, 1280, 96, 96, norm=NORM, normed=True) for frames in (28, 1))
        _, weights = case(1, 1, 1, 1, 96, 96, norm=NORM).arrays("bfloat16")
        frame = jax.random.normal(jax.random.key(0), (1, 1, 720, 1280, 96), "bfloat16")
        fading = np.linspace(-1, 1, 28).astype("bfloat16").reshape(1, -1, 1, 1, 1)
        x = jax.jit(lambda frame: frame * fading)(frame)
        y = solve(choice_of(back_end, large, "bfloat16"))(cases.Operands(x, x[:, :2]), weights).raw
        expected = cases.truth(last, cases.Operands(x[:, -1:], x[:, -3:-1]), weights).raw
        assert_close(y[:, -1:], expected, TOLERANCE["bfloat16"])
