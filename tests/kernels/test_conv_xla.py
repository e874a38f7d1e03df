"""The XLA formulations of the convolution against the plain one."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import choose, winograd, xla
from tests.kernels import cases
from tests.kernels.cases import NORM, VALID, assert_close, case, solve

A100, TPU = Target("gpu", (8, 0), 108), Target("tpu")
HIGHEST = {"precision": "highest"}

DIRECT = {
    "plain": case(2, 3, 5, 7, 3, 4, residual=True, norm=NORM, **HIGHEST),
    "halos": case(2, 1, 2, 3, 4, 5, halos=(1, 1), padding=VALID, **HIGHEST),
    "upsample": case(2, 2, 3, 5, 4, 3, residual=True, upsample=True, halos=(1, 1), **HIGHEST),
}


@pytest.mark.parametrize("target", [A100, TPU], ids=["taps stacked", "three-dimensional"])
@pytest.mark.parametrize("name", DIRECT)
def test_direct(name, target):
    cases.check(DIRECT[name], choose(DIRECT[name].problem("float32", target), "xla"), "float32")


@pytest.mark.parametrize("size", [(6, 8), (7, 5)])
def test_halving_on_a_gpu_needs_no_padded_copy(size):
    halving = case(2, 1, size[0] - 1, size[1] - 1, 4, 5, time_taps=1, padding=((0, 0), (0, 1), (0, 1)), **HIGHEST)
    arrays, positions = halving.arrays("float32"), (2, 1, size[0] // 2, size[1] // 2)
    problem = dataclasses.replace(halving.problem("float32", A100), positions=positions, strides=(1, 2, 2))
    assert "padding=((2, 2), (2, 2))" in str(jax.make_jaxpr(solve(choose(problem, "xla")))(*arrays))
    assert_close(solve(choose(problem, "xla"))(*arrays).raw, solve(choose(problem, "reference"))(*arrays).raw, 1e-5)


def test_halving_time_on_a_gpu_needs_no_joined_copy():
    halving = case(2, 7, 3, 5, 4, 5, lead=1, strides=(2, 1, 1), **HIGHEST)
    arrays, problem = halving.arrays("float32"), halving.problem("float32", A100)
    problem = dataclasses.replace(problem, positions=(2, 4, 3, 5))
    ours, expected = (solve(choose(problem, name)) for name in ("xla", "reference"))
    assert "concatenate[dimension=1]" not in str(jax.make_jaxpr(ours)(*arrays))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), ours(*arrays), expected(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_narrow(dtype):
    narrow = case(2, 3, 5, 7, 24, 3, residual=True, norm=NORM, halos=(1, 1), **HIGHEST)
    choice = choose(narrow.problem(dtype, A100), "xla")
    assert isinstance(choice.method, xla.XlaNarrow)
    cases.check(narrow, choice, dtype)


@pytest.mark.parametrize(("frames", "m"), [(2, 2), (4, 4), (7, 4)])
def test_winograd_in_float32(frames, m):
    wide = case(2, frames, 3, 4, 64, 72, residual=True, norm=NORM, halos=(1, 1), **HIGHEST)
    choice = choose(wide.problem("float32", Target("cpu")), "xla")
    assert choice.method == xla.XlaWinograd(choice.method.problem, m)
    cases.check(wide, choice, "float32")


@pytest.mark.parametrize(("dtype", "gain"), [("float16", 1), ("bfloat16", 1), ("bfloat16", 1e6), ("bfloat16", 1e-6)])
def test_winograd_in_half_precision_keeps_accuracy_and_range(dtype, gain):
    wide = case(1, 4, 3, 4, 64, 64, norm=NORM)
    choice = choose(wide.problem(dtype, A100), "xla")
    assert isinstance(choice.method, xla.XlaWinograd)
    cases.check(wide, choice, dtype, gain=gain)


def test_winograd_cannot_overflow_when_everything_lines_up():
    wide = case(1, 4, 3, 3, 1024, 64, norm=NORM)
    operands, weights = jax.tree.map(np.ones_like, wide.arrays("bfloat16"))
    weights = weights._replace(kernel=100 * weights.kernel, gain=100 * weights.gain)
    operands = operands._replace(history=100 * operands.history)
    y = solve(choose(wide.problem("bfloat16", A100), "xla"))(operands, weights).raw
    assert_close(y, cases.truth(wide, operands, weights).raw, cases.TOLERANCE["bfloat16"])


@pytest.mark.parametrize(
    ("dtype", "target", "options"),
    [
        ("float32", A100, {"norm": NORM}),
        ("bfloat16", A100, {}),
        ("bfloat16", A100, {"norm": NORM, **HIGHEST}),
        ("bfloat16", TPU, {"norm": NORM}),
    ],
)
def test_winograd_is_not_used_where_it_would_cost_accuracy(dtype, target, options):
    assert winograd.frames_per_tile(case(1, 4, 3, 4, 64, 64, **options).problem(dtype, target)) is None


@pytest.mark.parametrize(
    "wide",
    [
        case(1, 3, 2, 3, 64, 64, residual=True, norm=NORM, **HIGHEST),
        case(2, 3, 7, 8, 16, 24, strides=(2, 2, 3), dilation=(1, 2, 1), padding=((0, 0), (0, 2), (1, 0)), **HIGHEST),
        case(1, 1, 3, 4, 16, 24, upsample=True, **HIGHEST),
    ],
    ids=["winograd", "strided", "upsample"],
)
def test_gradients_on_a_cpu(wide):
    def gradients(implementation):
        fn = solve(choose(wide.problem("float32", Target("cpu")), implementation))
        return jax.jit(jax.grad(lambda *args: (fn(*args).raw ** 2).sum(), (0, 1)))(*wide.arrays("float32"))

    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), gradients("xla"), gradients("reference"))


def test_large_tensors_are_convolved_in_slices(monkeypatch):
    long = case(2, 5, 3, 4, 2, 3, **HIGHEST)
    method, arrays = xla.XlaDirect(long.problem("float32", default_target())), long.arrays("float32")

    def run(operands, weights):
        return method.run(operands, method.pack(weights)).raw

    monkeypatch.setattr(xla, "MAX_ELEMENTS", 400)
    assert str(jax.make_jaxpr(run)(*arrays)).count("conv_general_dilated") == 6
    assert_close(run(*arrays), cases.truth(long, *arrays).raw, 1e-5)
    monkeypatch.setattr(xla, "MAX_ELEMENTS", 100)
    with pytest.raises(ValueError, match="Split the height or width over a mesh"):
        run(*arrays)
