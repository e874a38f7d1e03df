"""The Triton back end with no GPU: run in Triton's interpreter, and compiled for each architecture."""

import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.compilation.target import Target
from jaxvae.kernels.cat_pad import reference
from jaxvae.kernels.conv import back_end_for, choose, xla
from jaxvae.kernels.conv.back_end import Choice
from jaxvae.kernels.conv.fusion_hints import FusionHints, Moments
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.parallel.mesh import _entry, using
from tests.kernels import cases, interpreter
from tests.kernels.cases import AFTER_GROUP_NORM, NORM, VALID, case
from tests.kernels.interpreter import A100

ONE_CORE = Target("gpu", (8, 0), 1)
"""So that a program takes several tiles."""

CASES = {
    "stacked": case(2, 3, 5, 7, 24, 40, residual=True, norm=NORM),
    "stacked, one frame": case(2, 1, 5, 7, 3, 10, halos=(1, 1), padding=VALID, needs_moments=True),
    "stacked, one frame of history": case(1, 2, 3, 5, 8, 8, lead=1, norm=NORM, halos=(1, 1)),
    "stacked from products": case(1, 2, 3, 5, 8, 8, norm=NORM, source="products"),
    "picture": case(2, 1, 19, 23, 12, 20, time_taps=1, source="affine", residual=True, **AFTER_GROUP_NORM),
    "upsample": case(2, 2, 5, 7, 8, 12, time_taps=1, residual=True, upsample=True, needs_moments=True),
    "upsample with halos": case(1, 2, 3, 5, 8, 12, upsample=True, halos=(1, 1), padding=VALID),
    "narrow": case(2, 3, 5, 7, 24, 3, residual=True, norm=NORM, halos=(1, 1)),
    "winograd": case(2, 7, 3, 5, 96, 72, residual=True, norm=NORM, halos=(1, 1), needs_moments=True),
    "winograd of two": case(1, 2, 3, 5, 64, 64, norm=NORM, normed=True),
    "winograd, one frame of history": case(1, 4, 3, 5, 64, 64, lead=1, norm=NORM),
    "winograd, no history": case(1, 4, 3, 5, 64, 64, lead=2, norm=NORM),
    "winograd from products": case(2, 7, 3, 5, 64, 64, norm=NORM, source=("products", 4)),
    "winograd after a group norm": case(2, 4, 3, 5, 64, 64, source="affine", halos=(1, 1), **AFTER_GROUP_NORM),
    "winograd when modulated": case(2, 3, 4, 6, 64, 64, source=("modulated", 2), **AFTER_GROUP_NORM),
    "winograd, reflected": case(1, 5, 2, 3, 64, 64, lead=1, norm=NORM, border="reflect"),
    "replicated after a group norm": case(2, 2, 2, 3, 8, 8, source="affine", bounded=True, border="replicate"),
    "winograd of an input that is measured": case(1, 2, 1, 2, 256, 256, border="zeros"),
    "generic": case(2, 1, 13, 11, 40, 136, time_taps=1, residual=True, norm=NORM, minor=True),
    "generic, a few channels": case(1, 2, 3, 5, 3, 258, residual=True, halos=(1, 1), padding=VALID),
    "generic, rectified": case(2, 1, 13, 11, 40, 24, time_taps=1, residual=True, fuses_relu=True),
    "generic upsample": case(1, 2, 3, 5, 8, 12, time_taps=1, residual=True, upsample=True, minor=True),
}
TWO_AXES = {
    "picture": case(2, 1, 5, 3, 32, 160, time_taps=1, source="affine", residual=True, **AFTER_GROUP_NORM),
    "picture with halos": case(1, 1, 2, 5, 32, 32, time_taps=1, norm=NORM, halos=(1, 1), padding=VALID),
    "video": case(1, 5, 2, 3, 160, 32, residual=True, norm=NORM, next_norm=NORM),
    "video, one frame of history": case(1, 2, 1, 4, 32, 32, lead=1, norm=NORM),
    "video with halos": case(1, 2, 1, 3, 32, 32, norm=NORM, halos=(1, 1)),
    "video when modulated": case(2, 2, 2, 6, 32, 32, source=("modulated", 2), **AFTER_GROUP_NORM),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(in_triton, name):
    choice = choose(CASES[name].problem("float16", A100))
    assert choice.back_end.name == "triton"
    assert (type(choice.method).__name__ == "TritonWinograd") == ("winograd" in name)
    assert (type(choice.method).__name__ == "ImplicitGemm") == ("generic" in name)
    result = cases.check(CASES[name], choice, "float16")
    assert (result.hints.moments is not None) == choice.method.problem.needs_moments
    assert (np.min(result.raw) == 0) == ("rectified" in name)


@pytest.mark.parametrize(
    "options", [{"norm": NORM, "residual": True}, {"upsample": True, "border": "replicate"}], ids=["normed", "upsample"]
)
def test_what_cudnn_takes_in_slices_is_not_stacked_whole(in_triton, monkeypatch, options):
    from jaxvae.compilation import triton_launch

    long = case(1, 6, 3, 5, 8, 4, **options)
    problem, configs, launch = long.problem("float16", A100), [], triton_launch.launch
    monkeypatch.setattr(xla, "MAX_ELEMENTS", math.prod(problem.positions) * 3 * problem.in_channels - 1)
    monkeypatch.setattr(
        triton_launch, "launch", lambda *args, config: configs.append(config) or launch(*args, config=config)
    )
    cases.check(long, choose(problem), "float16")
    assert configs[0].stacked == 1


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(("options", "kind"), [(AFTER_GROUP_NORM, "TwoAxes"), ({}, "XlaDirect")])
def test_a_wide_picture_takes_two_axes_only_after_a_norm(options, kind):
    wide = case(1, 1, 256, 256, 512, 512, time_taps=1, **options)
    assert type(choose(wide.problem("bfloat16", A100)).method).__name__ == kind


def over_two_axes(problem, m=None):
    """Whatever the layer's width; and with tiles of `m` lines, since the interpreter has no bfloat16."""
    from jaxvae.kernels.conv.triton import direct, two_axes
    from jaxvae.kernels.conv.triton.two_axes import WinogradTiles

    tiling = WinogradTiles.of(problem)
    if m:
        tiling = tiling._replace(m=m, tile=(m, 0, 4) if tiling.is_video else (0, m, 4))
    multiply = direct.TritonRows(problem) if tiling.is_video else two_axes.MatrixProducts()
    return Choice(TRITON, two_axes.TwoAxes(problem, tiling, multiply))


@pytest.mark.parametrize("name", TWO_AXES)
def test_two_axes_match_the_reference(in_triton, name):
    problem = TWO_AXES[name].problem("float16", ONE_CORE)
    result = cases.check(TWO_AXES[name], over_two_axes(problem), "float16")
    assert (result.hints.moments is not None) == problem.needs_moments
    assert (result.hints.squares is not None) == (problem.next_norm is not None)


@pytest.mark.parametrize("name", ["picture", "video"])
def test_bfloat16s_larger_tile_rounds_less_than_bfloat16(in_triton, name):
    arrays = TWO_AXES[name].arrays("float16")
    result = cases.solve(over_two_axes(TWO_AXES[name].problem("float16", A100), m=4))(*arrays)
    cases.assert_close(result.raw, cases.truth(TWO_AXES[name], *arrays).raw, 2.0**-9)


def test_two_axes_take_the_norms_sums_from_the_hints(in_triton):
    small = TWO_AXES["video, one frame of history"]
    (operands, weights), solve = small.arrays("float16"), cases.solve(over_two_axes(small.problem("float16", A100)))
    squares = np.square(np.float32(operands.x)).reshape(*operands.x.shape[:4], 2, -1).sum(-1)
    doubled = operands._replace(x=2 * operands.x)
    expected = solve(doubled, weights).raw
    cases.assert_close(solve(doubled._replace(hints=FusionHints(squares=4 * squares)), weights).raw, expected, 1e-3)
    assert not np.allclose(solve(doubled._replace(hints=FusionHints(squares=squares)), weights).raw, expected, atol=0.1)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].source])
def test_a_source_is_read_in_place_of_the_input(in_triton, name):
    operands, weights = CASES[name].arrays("float16")
    solve = cases.solve(choose(CASES[name].problem("float16", A100)))
    spoilt = operands._replace(x=np.full_like(operands.x, np.nan))
    np.testing.assert_array_equal(solve(spoilt, weights).raw, solve(operands, weights).raw)


def test_moments_alone(in_triton):
    from jaxvae.kernels.conv.triton import epilogue

    x = np.random.default_rng(0).standard_normal((2, 3, 7, 9, 136)).astype(np.float16)
    jax.tree.map(lambda a, b: cases.assert_close(a, b, 1e-5), epilogue.measure(ONE_CORE, x), Moments.of(x))


@pytest.mark.parametrize(("time_padding", "border", "interior"), [((1, 1), "reflect", True), ((3, 0), "zeros", False)])
def test_a_layer_whole_and_in_chunks(in_triton, monkeypatch, time_padding, border, interior):
    from jaxvae.compilation import triton_launch

    modes = "replicate", border, border
    conv = nn.Conv(64, 64, (3, 3, 3), padding=(time_padding, 1, 1), padding_mode=modes, rngs=nnx.Rngs(0))
    layer, x = (
        nn.Chain(nn.RMSNorm(64, silu=True), conv),
        np.float16(np.random.default_rng(0).standard_normal((1, 5, 2, 2, 64))),
    )
    expected, configs, launch = layer(np.float32(x)), [], triton_launch.launch
    monkeypatch.setattr(_entry, "_target", lambda *_: A100)
    monkeypatch.setattr(
        triton_launch, "launch", lambda *args, config: configs.append(config) or launch(*args, config=config)
    )

    @jaxvae.shard
    def in_chunks(layer, x):
        first, state = layer.advance(x[:, :3], None, nn.Step(last=False))
        return jax.numpy.concatenate([first, layer.advance(x[:, 3:], state, nn.Step(first=False))[0]], 1)

    cases.assert_close(in_chunks(layer, x), expected, cases.TOLERANCE["float16"])
    assert configs[0].m and (configs[0].border is not None) == interior


@pytest.mark.parametrize(
    ("kernel_size", "strides", "groups", "border"),
    [
        ((3, 3, 3), (1, 2, 2), 1, (2, 0)),
        ((3, 3, 3), (1, 2, 2), 1, (0, 2)),
        ((3, 3, 3), 1, 1, (3, 2)),
        ((1, 3, 3), 1, 1, (3, 2)),
        ((1, 3, 3), 1, 64, (3, 2)),
    ],
)
def test_a_border_of_several_pixels_is_all_zeros(in_triton, kernel_size, strides, groups, border):
    padding = 0, border, border
    conv = nn.Conv(64, 64, kernel_size, strides, padding=padding, feature_group_count=groups, rngs=nnx.Rngs(0))
    layer = nn.Chain(nn.RMSNorm(64), conv) if groups == 1 else conv
    x = np.random.default_rng(0).standard_normal((1, kernel_size[0], 3, 3, 64)).astype(np.float16)
    with using(target=A100, implementation="triton"):
        actual = layer(x)
    cases.assert_close(actual, layer(np.float32(x)), cases.TOLERANCE["float16"])


@pytest.mark.parametrize(("cached", "padding"), [(2, ((2, 0), (1, 1), (1, 1))), (1, ((3, 1), (0, 2), (3, 0)))])
def test_the_input_pass_alone_is_the_causal_cat_pad(in_triton, monkeypatch, cached, padding):
    from jaxvae.kernels.conv.triton import prologue

    monkeypatch.setattr(prologue, "default_target", lambda: A100)
    x, cache = (np.random.default_rng(n).standard_normal((2, n, 3, 5, 6), np.float32) for n in (3, cached))
    np.testing.assert_array_equal(prologue.cat_pad(x, cache, padding), reference.cat_pad(x, cache, padding))


@pytest.mark.parametrize(
    ("target", "dtype", "reason"),
    [
        (Target("cpu"), "float16", "needs an NVIDIA GPU .* not a CPU"),
        (Target("gpu", (7, 0), 80), "float16", "7.5 or later"),
        (Target("gpu", (7, 5), 40), "bfloat16", "not bfloat16"),
    ],
)
def test_declines_with_a_reason(target, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        back_end_for(target, dtype, "triton")
    assert back_end_for(target, dtype).name == "xla"


def compile_for(capability):
    target = Target("gpu", divmod(capability, 10), 40)
    dtype = target.fast_dtype
    multiplies = capability >= 80
    names = [
        "stacked",
        "upsample",
        "winograd",
        "winograd from products",
        "winograd when modulated",
        "winograd, reflected",
    ]
    chosen = [(CASES[name], choose) for name in names + ["generic", "generic, rectified"] * multiplies]
    for one, pick in [*chosen, (TWO_AXES["video" if multiplies else "picture"], over_two_axes)]:
        traced = cases.solve(pick(one.problem(dtype, target))).trace(*one.arrays(dtype))
        assert "triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
def test_compiles_and_assembles(capability, tmp_path):
    """Through jax-triton to PTX, in a process that is not interpreting, and from there through NVIDIA's assembler."""
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    script = f"from {__name__} import compile_for; compile_for({capability})"
    environment = os.environ | {"TRITON_INTERPRET": "0", "JAX_TRITON_DUMP_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=environment)
    kernels = list(tmp_path.rglob("*.ptx"))
    passes = {"causal_cat_pad", "finish_convolution", "transform_tiles", "finish_tiles"}
    assert {path.stem for path in kernels} == passes | ({"convolve_pictures"} if capability >= 80 else set())
    for path in kernels:
        command = get_ptxas(capability).path, f"--gpu-name={sm_arch_from_capability(capability)}", "-v", path
        report = subprocess.run([*command, "-o", tmp_path / "cubin"], check=True, capture_output=True, text=True)
        assert " 0 bytes spill stores" in report.stderr
