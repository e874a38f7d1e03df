"""The Hopper convolution: what it chooses, and that it lowers, with no GPU."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import choose, hopper
from tests.kernels import cases, interpreter
from tests.kernels.cases import AFTER_GROUP_NORM, CASES, H100, case, in_shard_map, loss, needs_mosaic_gpu, solve


def kernels_in(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2")


@pytest.mark.parametrize(
    ("target", "dtype", "reason"),
    [
        (Target("cpu"), "bfloat16", "needs a Hopper GPU .* not a CPU"),
        (Target("gpu", (8, 0), 108), "bfloat16", r"not a GPU of compute capability 8.0 \(Ampere\)"),
        (H100, "float64", "not float64"),
    ],
)
def test_declines_with_a_reason(target, dtype, reason):
    problem = CASES["ragged"].problem(dtype, target)
    with pytest.raises(ValueError, match=reason):
        choose(problem, "mosaic_gpu")
    assert choose(problem).back_end.name != "mosaic_gpu"


@needs_mosaic_gpu
@pytest.mark.parametrize("name", CASES)
def test_lowers_without_triton(monkeypatch, name):
    monkeypatch.setattr(hopper, "_has_triton", lambda _: False)
    choice = choose(CASES[name].problem("bfloat16", H100))
    kinds = "HopperWinograd", "Projected", "HopperNarrow", "Stacked"
    kind = next((kind for kind in kinds if kind.removeprefix("Hopper").lower() in name), "HopperDirect")
    launches = 1 if kind != "HopperWinograd" or "odd" in name else 2 if "combined" in name else 3
    assert type(choice.method).__name__ == kind
    assert kernels_in(solve(choice), *CASES[name].arrays("bfloat16")) == launches


@needs_mosaic_gpu
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("minor", "ImplicitGemm"),
        ("winograd over two axes", "TwoAxes"),
        ("winograd of two over two axes", "TwoAxes"),
        ("wide picture", "TwoAxes"),
        ("winograd combined", "HopperWinograd"),
        ("winograd combined, reflected", "WithPrologue"),
        ("upsample, replicated", "WithMoments"),
    ],
)
def test_what_it_takes_from_triton(name, kind):
    choice = choose(CASES[name].problem("bfloat16", H100))
    assert type(choice.method).__name__ == kind


@needs_mosaic_gpu
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(
    ("name", "frames_per_tile"),
    [("winograd of two", 2), ("winograd combined of two", 2), ("winograd with halos", 4), ("winograd combined", 4)],
)
def test_the_gpu_cases_reach_every_kind_of_winograd_along_time(name, frames_per_tile):
    """The GPU tests run whichever method is chosen, so a change of the cost model could leave one untested."""
    method = choose(CASES[name].problem("bfloat16", H100)).method
    assert type(method).__name__ == "HopperWinograd"
    assert (method.m, method.kernel.conv.combines) == (frames_per_tile, "combined" in name)


@needs_mosaic_gpu
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(("side", "kind"), [(128, "WithMoments"), (256, "TwoAxes")])
def test_a_picture_smaller_than_two_axes_filters_keeps_the_direct_kernel(side, kind):
    wide = case(1, 1, side, side, 512, 512, time_taps=1, source="affine", **AFTER_GROUP_NORM)
    assert type(choose(wide.problem("bfloat16", H100)).method).__name__ == kind


@needs_mosaic_gpu
def test_a_projection_in_float32_goes_to_xla_under_the_kernels_name():
    problem = dataclasses.replace(CASES["ragged"].problem("float32", H100), kernel_shape=(1, 1, 1, 96, 96))
    assert choose(problem, "mosaic_gpu").back_end.name == "xla"


@needs_mosaic_gpu
def test_highest_precision_rules_out_winograd():
    problem = dataclasses.replace(CASES["winograd"].problem("bfloat16", H100), precision="highest")
    assert type(choose(problem).method).__name__ == "HopperDirect"


@needs_mosaic_gpu
@pytest.mark.parametrize(("follower", "fuses"), [((1, 3, 3, 96, 96), True), ((3, 3, 3, 96, 96), False)])
def test_a_norm_is_left_to_a_follower_that_makes_a_pass_anyway(follower, fuses):
    problem = dataclasses.replace(CASES["fused"].problem("bfloat16", H100), next_kernel_shape=follower)
    assert (choose(problem).method.kernel.next_norm is not None) == fuses


@needs_mosaic_gpu
@pytest.mark.parametrize("name", cases.WITH_HALOS)
def test_gradient_lowers_inside_shard_map(name):
    operands, weights = CASES[name].arrays("bfloat16")
    fn = in_shard_map(choose(CASES[name].problem("bfloat16", H100)), jax.devices("cpu")[:2])
    operands = jax.tree.map(lambda x: np.concatenate([x, x]), operands)
    assert kernels_in(jax.grad(lambda *args: loss(result := fn(*args), result), (0, 1)), operands, weights) > 0
