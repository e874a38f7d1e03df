"""The Hopper convolution's addressing and synchronisation, with no GPU."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import scaled
from jaxvae.kernels.conv.fusion_hints import known_relu
from jaxvae.kernels.conv.hopper import methods
from tests.kernels import cases, emulator, interpreter
from tests.kernels.cases import NORM, TOLERANCE, VALID, assert_close, case

# Two multiprocessors, so that each gets several tiles and the ring of stages wraps around between them.
SMALL_GPU = Target("gpu", (9, 0), 2)

CASES = {
    "fused": case(2, 3, 19, 21, 40, 96, residual=True, norm=NORM, next_norm=NORM),
    "several channel blocks": case(1, 1, 9, 11, 32, 320, time_taps=1, residual=True),
    "odd channels": case(1, 2, 5, 7, 3, 10, residual=True, next_norm=NORM),
    "rectified": case(1, 1, 9, 11, 48, 144, time_taps=1, residual=True, fuses_relu=True),
    "upsample onto a residual": case(1, 1, 5, 7, 32, 48, time_taps=1, residual=True, upsample=True),
    "narrow": case(1, 2, 37, 21, 32, 3, norm=NORM),
    "minor": case(1, 1, 9, 11, 32, 32, time_taps=1, residual=True, norm=NORM, next_norm=NORM, minor=True),
    "narrow with halos": case(1, 2, 37, 9, 32, 3, halos=(1, 1), padding=VALID),
    "halos": case(2, 2, 21, 20, 32, 64, residual=True, halos=(1, 1), next_norm=NORM, keep_raw=False),
    "thin halos": case(1, 2, 2, 9, 32, 32, halos=(1, 1)),
    "upsample": case(2, 2, 9, 11, 32, 64, residual=True, upsample=True, halos=(1, 1), next_norm=NORM),
    "one frame of history": case(1, 2, 9, 11, 32, 32, lead=1, norm=NORM, halos=(1, 1)),
    "winograd with one frame of history": case(1, 4, 9, 11, 32, 32, lead=1, norm=NORM),
    "winograd": case(2, 7, 13, 9, 32, 32, residual=True, norm=NORM, halos=(1, 1)),
    "winograd combined": case(2, 8, 19, 9, 64, 192, norm=NORM),
    "winograd combined with halos": case(1, 6, 19, 21, 32, 64, residual=True, norm=NORM, halos=(1, 1)),
    "winograd of two combined": case(1, 4, 16, 17, 32, 96, residual=True, norm=NORM, halos=(1, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(monkeypatch, name):
    problem, (operands, weights) = CASES[name].problem("float16", SMALL_GPU), CASES[name].arrays("float16")
    expected = cases.truth(CASES[name], operands, weights)
    emulator.install(monkeypatch)
    if "winograd" in name:
        method = methods.HopperWinograd.of(problem, 2 if "of two" in name else 4, combines="combined" in name)
    else:
        method = methods.plan(problem)
    result = method.run(operands, jax.jit(method.pack)(weights))
    assert (result.activated is not None) == (name in ("fused", "halos", "upsample"))
    if name == "rectified":
        expected = expected._replace(raw=np.maximum(expected.raw, 0))
    assert (result.raw is None) == (name == "halos")
    for actual, wanted in zip(result[:3], expected[:3], strict=True):
        if actual is not None:
            assert_close(actual, wanted, TOLERANCE["float16"])


def test_the_last_layer_of_taesds_encoder_is_rounded_once(monkeypatch):
    """Rounding its three column taps apart would make that encoder less accurate than diffusers'."""
    layer = case(1, 1, 9, 11, 64, 4, time_taps=1)
    operands, weights = layer.arrays("float16")
    expected = np.asarray(cases.truth(layer, operands, weights).raw)
    emulator.install(monkeypatch)
    method = methods.plan(layer.problem("float16", SMALL_GPU))
    actual = np.asarray(method.run(operands, jax.jit(method.pack)(weights)).raw)
    assert np.mean(actual == expected.astype(np.float16)) > 0.98


@pytest.mark.parametrize("name", ["fused", "winograd combined with halos"])
def test_scaled_float16_keeps_float32s_range(monkeypatch, name):
    problem = dataclasses.replace(CASES[name].problem("float32", SMALL_GPU), scales_to_float16=True, keep_raw=False)
    (operands, weights), half = CASES[name].arrays("float32"), scaled.in_float16(problem)
    operands = operands._replace(x=1e6 * operands.x, residual=1e6 * operands.residual)
    weights = weights._replace(kernel=1e6 * weights.kernel, bias=1e6 * weights.bias)
    expected = cases.truth(CASES[name], operands, weights).raw
    emulator.install(monkeypatch)
    inner = methods.HopperWinograd.of(half, 4, combines=True) if "winograd" in name else methods.plan(half)
    method = scaled.Scaled(problem, inner)
    result = method.run(operands, jax.jit(method.pack)(weights))
    assert result.activated is None
    assert_close(result.raw, expected, TOLERANCE["float16"])


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
def test_the_rows_that_two_axes_leave(monkeypatch):
    from jaxvae.kernels.conv.hopper.with_triton import HopperRows
    from jaxvae.kernels.conv.triton.two_axes import WinogradTiles

    problem = case(1, 2, 5, 9, 32, 64, norm=NORM).problem("float16", SMALL_GPU)
    tiling, rng = WinogradTiles.of(problem), np.random.default_rng(0)
    inputs = rng.standard_normal((tiling.products, tiling.rows, tiling.tiles, 32)).astype(np.float16)
    filters = rng.standard_normal((tiling.products, 3, 32, 64)).astype(np.float16)
    padded = np.pad(np.float32(inputs), [(0, 0), (1, 1), (0, 0), (0, 0)])
    expected = sum(padded[:, tap : tap + tiling.rows] @ np.float32(filters[:, tap, None]) for tap in range(3))
    multiply, _ = HopperRows.of(problem, tiling)
    packed = jax.jit(multiply.pack)(filters)
    emulator.install(monkeypatch)
    assert_close(multiply(inputs, packed), expected, TOLERANCE["float16"])


def test_a_relu_that_the_kernel_has_applied_keeps_its_gradient():
    y, tangent = np.float32([-1, 0, 2]), np.float32([3, 4, 5])
    actual = jax.jvp(known_relu, (np.maximum(y, 0),), (tangent,))
    np.testing.assert_array_equal(actual, jax.jvp(jax.nn.relu, (y,), (tangent,)))
