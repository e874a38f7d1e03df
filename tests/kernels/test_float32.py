"""float32 on Hopper's direct kernel, which must be as accurate as TensorFloat-32: in the emulator, and on a GPU."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import back_end_for, choose, self_check
from jaxvae.kernels.conv.hopper import HOPPER, methods
from jaxvae.kernels.conv.pointwise import Pointwise
from jaxvae.kernels.conv.problem import Operands, activate, applies_relu
from jaxvae.kernels.fused_conv import fuse
from tests.kernels import cases, emulator
from tests.kernels.cases import H100, NORM, TOLERANCE, assert_close, case, in_shard_map, loss, needs_mosaic_gpu

CASES = {
    "block": case(2, 1, 9, 9, 24, 96, residual=True, norm=NORM, next_norm=NORM, halos=(1, 1)),
    "upsample": case(2, 1, 5, 7, 16, 288, time_taps=1, upsample=True, fuses_relu=True),
    "narrow": case(1, 1, 8, 8, 32, 3, norm=NORM),
    "stacked": case(1, 1, 5, 7, 3, 40, residual=True),
}
MEASURED = case(2, 1, 8, 8, 32, 48)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def solve(request, monkeypatch):
    if request.param == "real":
        cases.skip_without_hopper()
        return lambda one, *arrays: choose(one.problem("float32", default_target()), "mosaic_gpu").solve(*arrays)

    def emulated(one, operands, weights):
        method = methods.plan(one.problem("float32", Target("gpu", (9, 0), 2)))
        assert not applies_relu(method)
        return method.run(operands, jax.jit(method.pack)(weights))

    emulator.install(monkeypatch)
    return emulated


def to_10_bits(x):
    mantissa, exponent = np.frexp(np.asarray(x))
    return np.ldexp(np.round(mantissa * 2**11), exponent - 11)


def check(solve, one, operands, weights, units=1.0):
    """Compares the error, in these units, with that of rounding both operands. One more rounding would add a fifth."""
    plain = dataclasses.replace(one, options=(*one.options, ("normed", True)))
    normed = operands._replace(x=activate(one.problem("float32", None), operands.x, weights.gain))
    rounded = Operands(*jax.tree.map(to_10_bits, normed[:4]), operands.residual)
    result, truth = solve(one, operands, weights), cases.truth(plain, normed, weights)
    theirs = cases.truth(plain, rounded, weights._replace(kernel=to_10_bits(weights.kernel)))
    errors = [np.linalg.norm((np.float64(y.raw) - np.float64(truth.raw)) / units) for y in (result, theirs)]
    assert result.raw.dtype == "float32" and errors[0] <= 1.1 * errors[1]
    if truth.history is not None:
        assert_close(result.history / abs(truth.history).max(), truth.history / abs(truth.history).max(), 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_is_as_accurate_as_tensorfloat_32(solve, name):
    check(solve, CASES[name], *CASES[name].arrays("float32"))


@pytest.mark.parametrize("gain", [1e-9, 1e9])
def test_a_norms_gain_may_lie_outside_float16(solve, gain):
    operands, weights = CASES["narrow"].arrays("float32", gain)
    check(solve, CASES["narrow"], operands, weights._replace(kernel=weights.kernel / gain))


def test_samples_filters_and_channels_of_any_size_keep_their_digits(solve):
    operands, weights = MEASURED.arrays("float32")
    samples, filters = np.float32([1e-15, 1e15]).reshape(2, 1, 1, 1, 1), np.geomspace(1e-9, 1e9, 48, dtype="f4")
    channels = np.geomspace(1, 1e-7, 32, dtype="f4")  # The smallest inputs meet the largest weights.
    operands = jax.tree.map(lambda video: video * samples * channels, operands)
    weights = weights._replace(kernel=weights.kernel * filters / channels[:, None], bias=None)
    check(solve, MEASURED, operands, weights, units=samples * filters)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_neighbours(solve, value):
    operands, weights = MEASURED.arrays("float32")
    expected, spoiled = np.array(solve(MEASURED, operands, weights).raw), operands.x.copy()
    spoiled[0, 0, 4, 4, 0], expected[0, 0, 3:6, 3:6] = value, np.nan
    actual = np.asarray(solve(MEASURED, operands._replace(x=spoiled), weights).raw)
    np.testing.assert_array_equal(np.where(np.isfinite(actual), actual, np.nan), expected)


@pytest.mark.gpu
def test_gradients_inside_shard_map():
    cases.skip_without_hopper()
    one = CASES["block"]
    arrays, fn = (
        one.arrays("float32"),
        in_shard_map(choose(one.problem("float32", default_target())), jax.devices()[:1]),
    )
    like = jax.eval_shape(fn, *arrays)
    actual = jax.jit(jax.grad(lambda *args: loss(fn(*args), like), (0, 1)))(*arrays)
    expected = jax.jit(jax.grad(lambda *args: loss(cases.truth(one, *args), like), (0, 1)))(*arrays)
    jax.tree.map(lambda a, b: assert_close(a, b, TOLERANCE["float16"]), actual, expected)


@needs_mosaic_gpu
def test_lowers_with_its_gradient_inside_shard_map():
    arrays = CASES["block"].arrays("float32")
    fn = in_shard_map(choose(CASES["block"].problem("float32", H100)), jax.devices("cpu")[:1])
    gradient = jax.jit(jax.grad(lambda *args: loss(result := fn(*args), result), (0, 1)))
    assert gradient.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2") == 1


@needs_mosaic_gpu
@pytest.mark.parametrize(
    ("precision", "name"),
    [
        *((precision, "mosaic_gpu") for precision in (None, "default", "tensorfloat32", jax.lax.Precision.HIGH)),
        *((precision, "xla") for precision in ("highest", "float32", "F32_F32_F32", jax.lax.Precision.HIGHEST)),
    ],
)
def test_true_float32_is_left_to_xla(precision, name):
    problem = dataclasses.replace(MEASURED.problem("float32", H100), precision=precision)
    assert choose(problem).back_end.name == choose(problem, "mosaic_gpu").back_end.name == name


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (10, 0)])
def test_other_gpus_leave_float32_to_xla(capability):
    assert back_end_for(Target("gpu", capability, 40), "float32").name == "xla"


@needs_mosaic_gpu
def test_the_epilogues_quick_silu_is_not_used():
    assert fuse(choose(MEASURED.problem("float32", H100)), Pointwise(after="silu")).kernel is None


def test_the_check_before_first_use_reaches_it(monkeypatch):
    (problem,) = (trial for trial in HOPPER.trials(H100) if not trial.is_half)
    method, (operands, weights) = HOPPER.plan(problem), self_check.random_arrays(problem)
    expected = choose(problem, "reference").solve(operands, weights).raw
    emulator.install(monkeypatch)
    self_check.compare("the trial", method.run(operands, jax.jit(method.pack)(weights)).raw, expected)
