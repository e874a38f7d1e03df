"""The Triton back end with no card: run in Triton's interpreter, and compiled for each architecture."""

import os
import subprocess
import sys

import numpy as np
import pytest

from jaxvae.kernels.cat_pad import reference
from jaxvae.kernels.conv import back_end_for, choose
from jaxvae.kernels.dispatch import Target
from tests.kernels import cases, interpreter
from tests.kernels.cases import AFTER_GROUP_NORM, NORM, VALID, case
from tests.kernels.interpreter import A100

CASES = {
    "stacked": case(2, 3, 5, 7, 24, 40, residual=True, norm=NORM),
    "stacked, one frame": case(2, 1, 5, 7, 3, 10, halos=(1, 1), padding=VALID, measures=True),
    "stacked, one frame of history": case(1, 2, 3, 5, 8, 8, lead=1, norm=NORM, halos=(1, 1)),
    "stacked from products": case(1, 2, 3, 5, 8, 8, norm=NORM, source="products"),
    "picture": case(2, 1, 19, 23, 12, 20, time_taps=1, source="affine", residual=True, **AFTER_GROUP_NORM),
    "upsample": case(2, 2, 5, 7, 8, 12, time_taps=1, residual=True, upsample=True, measures=True),
    "upsample with halos": case(1, 2, 3, 5, 8, 12, upsample=True, halos=(1, 1), padding=VALID),
    "narrow": case(2, 3, 5, 7, 24, 3, residual=True, norm=NORM, halos=(1, 1)),
    "winograd": case(2, 7, 3, 5, 96, 72, residual=True, norm=NORM, halos=(1, 1), measures=True),
    "winograd of two": case(1, 2, 3, 5, 64, 64, norm=NORM, normed=True),
    "winograd, one frame of history": case(1, 4, 3, 5, 64, 64, lead=1, norm=NORM),
    "winograd, no history": case(1, 4, 3, 5, 64, 64, lead=2, norm=NORM),
    "winograd from products": case(2, 7, 3, 5, 64, 64, norm=NORM, source=("products", 4)),
    "winograd after a group norm": case(2, 4, 3, 5, 64, 64, source="affine", halos=(1, 1), **AFTER_GROUP_NORM),
    "winograd when guided": case(2, 3, 4, 6, 64, 64, source=("guided", 2), **AFTER_GROUP_NORM),
    "winograd in space": case(2, 1, 5, 2, 256, 256, time_taps=1, source="affine", residual=True, **AFTER_GROUP_NORM),
    "winograd in space with halos": case(1, 1, 3, 5, 256, 256, time_taps=1, norm=NORM, halos=(1, 1), padding=VALID),
}


@pytest.fixture
def interpreted(monkeypatch):
    interpreter.install(monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(interpreted, name):
    choice = choose(CASES[name].problem("float16", A100))
    assert choice.back_end.name == "triton"
    assert (type(choice.method).__name__ == "Winograd") == ("winograd" in name)
    result = cases.check(CASES[name], choice, "float16")
    assert (result.notes.moments is not None) == choice.method.problem.measures


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].source])
def test_a_source_is_read_in_place_of_the_input(interpreted, name):
    operands, weights = CASES[name].arrays("float16")
    solve = cases.solve(choose(CASES[name].problem("float16", A100)))
    spoilt = operands._replace(x=np.full_like(operands.x, np.nan))
    np.testing.assert_array_equal(solve(spoilt, weights).raw, solve(operands, weights).raw)


@pytest.mark.parametrize(("cached", "padding"), [(2, ((2, 0), (1, 1), (1, 1))), (1, ((3, 1), (0, 2), (3, 0)))])
def test_the_input_pass_alone_is_the_causal_cat_pad(interpreted, cached, padding):
    from jaxvae.kernels.conv.triton import passes

    x, cache = (np.random.default_rng(n).standard_normal((2, n, 3, 5, 6), np.float32) for n in (3, cached))
    np.testing.assert_array_equal(passes.cat_pad(A100, x, cache, padding), reference.cat_pad(x, cache, padding))


@pytest.mark.parametrize(
    ("target", "dtype", "reason"),
    [
        (Target("cpu"), "float16", "needs an NVIDIA GPU .* not a CPU"),
        (Target("gpu", (7, 0), 80), "float16", "7.5 or later"),
        (Target("gpu", (7, 5), 40), "bfloat16", "not bfloat16" if interpreter.has_triton else "extras bring"),
    ],
)
def test_declines_with_a_reason(target, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        back_end_for(target, dtype, "triton")
    assert back_end_for(target, dtype).name == "xla"


def compile_for(capability):
    target = Target("gpu", divmod(capability, 10), 40)
    dtype = target.fast_dtype
    for name in (
        "stacked",
        "upsample",
        "winograd",
        "winograd from products",
        "winograd when guided",
        "winograd in space",
    ):
        traced = cases.solve(choose(CASES[name].problem(dtype, target))).trace(*CASES[name].arrays(dtype))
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
    assert {path.stem for path in kernels} == {
        "causal_cat_pad",
        "finish_convolution",
        "transform_tiles",
        "finish_tiles",
    }
    for path in kernels:
        command = get_ptxas(capability).path, f"--gpu-name={sm_arch_from_capability(capability)}", "-v", path
        report = subprocess.run([*command, "-o", tmp_path / "cubin"], check=True, capture_output=True, text=True)
        assert " 0 bytes spill stores" in report.stderr
