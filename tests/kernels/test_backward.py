"""The backward pass's kernels: in Triton's interpreter, compiled for each architecture, and on a GPU."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import backward, choose, self_check
from jaxvae.kernels.conv.back_end import Choice
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Operands, Problem, Result
from jaxvae.kernels.conv.reference import REFERENCE, Reference
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.fallback import Declined
from jaxvae.parallel.mesh import _entry
from tests import reference
from tests.compilation.test_autodiff import TRANSFORMS, grad
from tests.kernels import cases, emulator, interpreter
from tests.kernels.cases import AFTER_GROUP_NORM, NORM, TOLERANCE, VALID, assert_close, case
from tests.kernels.interpreter import A100

SMALL_HOPPER = Target("gpu", (9, 0), 2)
"""Has Hopper's tiles, and so few multiprocessors that a program takes several steps."""


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution of any window, over `size` frames, rows and columns, of which `past` frames are history."""

    size: tuple
    kernel_shape: tuple
    strides: tuple = (1, 1, 1)
    padding: tuple = VALID
    past: int = 0

    def problem(self, dtype, target):
        sides = zip(self.size, self.kernel_shape, self.strides, self.padding, strict=False)
        positions = (2, *((size + sum(border) - taps) // stride + 1 for size, taps, stride, border in sides))
        return Problem(positions, self.kernel_shape, jnp.dtype(dtype), target, self.padding, strides=self.strides)

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        video = rng.standard_normal((2, *self.size, self.kernel_shape[3])).astype(dtype)
        kernel = rng.standard_normal(self.kernel_shape) * np.prod(self.kernel_shape[:4]) ** -0.5
        history = video[:, : self.past] if self.past else None
        return Operands(video[:, self.past :], history), cases.Weights(kernel.astype(dtype))


CASES = {
    "fused": case(2, 2, 2, 3, 8, 12, residual=True, norm=NORM, next_norm=NORM),
    "one frame with halos": case(1, 1, 2, 3, 4, 5, norm=NORM, halos=(1, 1), padding=VALID),
    "one frame, normed": case(1, 1, 2, 3, 8, 8, norm=NORM, normed=True),
    "wide picture": case(1, 1, 9, 17, 136, 96, time_taps=1),
    "narrow": case(1, 2, 3, 9, 24, 3, lead=1, norm=NORM),
    "upsample": case(1, 2, 3, 5, 8, 12, time_taps=1, residual=True, upsample=True),
    "upsample with halos": case(1, 1, 2, 3, 4, 3, upsample=True, halos=(1, 1), padding=VALID),
    "halved picture": Geometry((1, 6, 7), (1, 3, 3, 8, 8), (1, 2, 2), ((0, 0), (0, 1), (0, 1))),
    "halved time": Geometry((5, 2, 3), (3, 1, 1, 8, 16), (2, 1, 1), past=1),
    "projection": Geometry((2, 2, 3), (1, 1, 1, 40, 6)),
    "winograd": case(2, 8, 1, 2, 32, 32, residual=True, norm=NORM),
    "winograd of two with halos": case(1, 2, 2, 3, 32, 32, norm=NORM, halos=(1, 1)),
    "winograd after a group norm": case(1, 4, 2, 3, 32, 32, source="affine", **AFTER_GROUP_NORM),
}
AT_FULL_WIDTH = {
    "fused": case(2, 3, 21, 37, 96, 96, residual=True, norm=NORM, next_norm=NORM, keep_raw=False),
    "picture": case(1, 1, 30, 41, 256, 512, time_taps=1),
    "narrow": case(2, 2, 24, 40, 96, 3, norm=NORM),
    "upsample": case(2, 2, 19, 23, 64, 96, time_taps=1, residual=True, upsample=True),
    "halved picture": Geometry((2, 46, 77), (1, 3, 3, 96, 96), (1, 2, 2), ((0, 0), (0, 1), (0, 1))),
    "winograd": case(2, 8, 21, 37, 96, 96, residual=True, norm=NORM),
    "winograd of two with halos": case(1, 2, 13, 21, 384, 384, norm=NORM, halos=(1, 1)),
    "winograd after a group norm": case(1, 4, 16, 24, 128, 128, source="affine", **AFTER_GROUP_NORM),
}


@dataclasses.dataclass(frozen=True)
class Plain(Reference):
    """Stands for a forward kernel that fuses the next norm."""

    def run(self, operands, packed):
        result = super().run(operands, packed)
        if self.problem.next_norm is None:
            return result
        activated = self.problem.next_norm(result.raw, packed.next_gain)
        return result._replace(raw=result.raw if self.problem.keep_raw else None, activated=activated)


class PlainBackEnd(type(REFERENCE)):
    def plan(self, problem):
        return Plain(problem)


def with_kernels(problem, is_large=False, back_end=TRITON):
    """Only the backward pass is interpreted, which keeps these tests short."""
    return Choice(PlainBackEnd(), Plain(problem), backward.BackwardKernels(problem, back_end, is_large)).solve


def truth(problem):
    exact = dataclasses.replace(problem, dtype=jnp.dtype("float32"), precision="highest", keep_raw=True)
    return lambda *arrays: Plain(exact).run(*jax.tree.map(lambda x: x.astype("float32"), arrays))


def random_cotangents(results, scale=1.0):
    rng = np.random.default_rng(1)
    return Result(*jax.tree.map(lambda y: (scale * rng.standard_normal(y.shape)).astype(y.dtype), tuple(results[:3])))


def untuned(fn):
    """On a GPU, cuDNN would try its slowest candidates for the reference."""
    return jax.jit(fn, compiler_options={"xla_gpu_autotune_level": 0})


def gradients(fn, arrays, cotangents):
    def loss(operands, weights, cotangents):
        pairs = zip(fn(operands, weights)[:3], cotangents[:3], strict=True)
        return sum((y.astype("float32") * c.astype("float32")).sum() for y, c in pairs if c is not None)

    operands, weights = untuned(grad(loss))(*arrays, cotangents)
    return operands[:5], weights


def assert_all_close(actual, expected, tolerance):
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance), actual, expected)


def check(fn, problem, arrays, scale=1.0):
    cotangents = random_cotangents(jax.eval_shape(fn, *arrays), scale)
    actual, expected = (gradients(one, arrays, cotangents) for one in (fn, truth(problem)))
    unscaled = jax.tree.map(lambda y: np.float64(y) / scale, (actual, expected))
    assert_all_close(*unscaled, 2 * TOLERANCE[problem.dtype.name])


@pytest.fixture
def launched(in_triton, monkeypatch):
    """Interprets the kernels, and collects their names."""
    from jaxvae.compilation import triton_launch

    names, call = set(), triton_launch._call
    monkeypatch.setattr(triton_launch, "_call", lambda job, x: names.add(job.kernel.partition(":")[2]) or call(job, x))
    return names


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(launched, name):
    problem = CASES[name].problem("float16", A100 if "halos" in name else SMALL_HOPPER)
    check(with_kernels(problem, is_large=True), problem, CASES[name].arrays("float16"))
    assert {"transposed_conv", "correlate"} <= launched
    assert ("gather_tiles" in launched) == ("winograd" in name)


@pytest.mark.parametrize("frames", [2, 3], ids=["winograd", "direct"])
def test_hoppers_convolution_gives_a_large_layers_input_gradient(launched, monkeypatch, frames):
    one = case(1, frames, 2, 3, 32, 64, norm=NORM)
    problem, arrays = one.problem("float16", SMALL_HOPPER), one.arrays("float16")
    cotangents = random_cotangents(jax.eval_shape(truth(problem), *arrays))
    cotangents = jax.tree.map(np.float16, cotangents._replace(history=None))
    expected, _ = gradients(truth(problem), arrays, cotangents)
    emulator.install(monkeypatch)
    args = jax.device_put((*arrays, None))
    actual, *_ = backward.BackwardKernels(problem, HOPPER, True)(
        args, None, cotangents, jax.tree.map(lambda _: False, args)
    )
    assert_all_close(actual[:2], expected[:2], 2 * TOLERANCE["float16"])


def test_a_method_that_drops_raw_keeps_it_for_the_gradient(launched):
    one = case(1, 1, 2, 3, 8, 8, time_taps=1, next_norm=NORM, keep_raw=False)
    problem = one.problem("float16", A100)
    assert jax.eval_shape(with_kernels(problem), *one.arrays("float16")).raw is None
    check(with_kernels(problem), problem, one.arrays("float16"))


def test_winograd_scales_a_cotangent_that_would_overflow_its_products(launched):
    one = case(1, 4, 1, 2, 32, 32, norm=NORM)
    problem, (operands, weights) = one.problem("float16", A100), one.arrays("float16")
    cotangents = Result(np.full((1, 4, 1, 2, 32), 10_000, "float16"), None, None)
    weights = jax.tree.map(np.float32, weights)
    actual, expected = (
        gradients(fn, (operands, weights), cotangents) for fn in (with_kernels(problem, True), truth(problem))
    )
    assert_all_close(actual, expected, 2 * TOLERANCE["float16"])


@pytest.mark.parametrize("is_large", [False, True])
def test_frozen_weights_cost_no_product(launched, is_large):
    one = case(1, 2, 1, 2, 32, 32, norm=NORM)
    problem, (operands, weights) = one.problem("float16", A100), one.arrays("float16")

    def gradient(fn):
        return jax.jit(jax.grad(lambda x: jnp.sin(fn(operands._replace(x=x), weights).raw).sum()))(operands.x)

    assert_close(gradient(with_kernels(problem, is_large)), gradient(truth(problem)), 2 * TOLERANCE["float16"])
    assert "transposed_conv" in launched and "correlate" not in launched


@pytest.mark.parametrize("name", ["vmap of grad", "reverse over reverse"])
def test_under_other_transformations(launched, name):
    one = case(1, 1, 2, 3, 8, 8, time_taps=1, norm=NORM)
    problem, (operands, weights) = one.problem("float16", A100), one.arrays("float16")

    def transformed(fn):
        def loss(x, weights):
            return jnp.square(fn(Operands(x), weights).raw.astype("float32")).mean()

        return jax.jit(TRANSFORMS[name](loss))(operands.x, weights)

    assert_all_close(transformed(with_kernels(problem)), transformed(truth(problem)), 4 * TOLERANCE["float16"])
    assert "transposed_conv" in launched


def test_a_residual_block_split_by_height_with_remat(launched, monkeypatch):
    monkeypatch.setattr(_entry, "_target", lambda *_: A100)
    block = nn.Residual(nn.RMSNorm(8, silu=True), nn.CausalConv(8, 8, (2, 3, 3), rngs=nnx.Rngs(0)))
    x = reference.random(1, 2, 3, 2, 8).astype("float16")

    def gradient(**options):
        step = grad(lambda block, x: jnp.sin(block(x).astype("float32")).sum())
        return jaxvae.shard(step, **options)(block, x)

    actual = gradient(mesh=reference.mesh(height=2), remat=True)
    assert_all_close(actual, gradient(implementation="reference"), 2 * TOLERANCE["float16"])
    assert {"transposed_conv", "correlate", "norm_gradient"} <= launched


@pytest.fixture
def unproven(monkeypatch, no_known_faults):
    """Makes this machine's device pass for a GPU on which the kernels have never run."""
    monkeypatch.setattr(self_check.Target, "of", lambda _: A100)


def test_the_trials_reach_every_kernel(launched, unproven, monkeypatch):
    """They are only traced here, and run on a GPU."""
    monkeypatch.setattr(self_check, "results", lambda fns, arrays, _: [jax.eval_shape(fn, *arrays) for fn in fns])
    monkeypatch.setattr(self_check, "compare", lambda *_: None)
    backward.require_usable(TRITON, A100)
    assert launched == {"norm_gradient", "spread_tiles", "gather_tiles", "transposed_conv", "correlate"}


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
def test_faulty_kernels_are_found_at_the_first_gradient_and_not_used(monkeypatch, unproven):
    monkeypatch.setattr(type(TRITON), "trials", lambda *_: [])
    monkeypatch.setattr(backward.BackwardKernels, "__call__", lambda self, args, *_: args)
    one = case(1, 1, 1, 2, 3, 2, norm=NORM)
    problem, arrays = one.problem("float16", A100), one.arrays("float16")
    with_kernels(problem)(*arrays)
    assert ("gradients of triton", A100) not in self_check._checks
    with pytest.warns(RuntimeWarning, match="'backward' .* the check of its gradients .* the gradient of the x"):
        check(with_kernels(problem), problem, arrays)


@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(
    "change",
    [
        {"groups": 2},
        {"dilation": (1, 2, 2)},
        {"strides": (1, 3, 3)},
        {"dtype": "float32"},
        {"target": Target("gpu", (7, 5))},
    ],
)
def test_other_problems_keep_xlas_gradient(change):
    problem = CASES["projection"].problem("float16", A100)
    assert choose(problem, "triton").backward is not None
    assert choose(dataclasses.replace(problem, **change), "triton").backward is None


def compile_for(capability):
    target = Target("gpu", divmod(capability, 10), 40)
    for one in case(1, 1, 2, 3, 96, 96, norm=NORM), case(1, 4, 2, 3, 96, 64, norm=NORM):
        fn, arrays = with_kernels(one.problem("float16", target), True), one.arrays("float16")
        traced = jax.jit(grad(lambda *args, fn=fn: fn(*args).raw.astype("float32").sum())).trace(*arrays)
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.slow
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
@pytest.mark.parametrize(("capability", "shared_kib"), [(89, 99), (90, 227), (100, 227)])
def test_compiles_and_assembles(capability, shared_kib, tmp_path):
    """One GPU for each of the three kinds of matrix instruction. The first has the least shared memory of its kind."""
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    script = f"from {__name__} import compile_for; compile_for({capability})"
    environment = os.environ | {"TRITON_INTERPRET": "0", "JAX_TRITON_DUMP_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=environment)
    kernels = list(tmp_path.rglob("*.ptx"))
    assert len({path.stem for path in kernels}) == 5
    for path in kernels:
        command = get_ptxas(capability).path, f"--gpu-name={sm_arch_from_capability(capability)}", "-v", path
        report = subprocess.run([*command, "-o", tmp_path / "cubin"], check=True, capture_output=True, text=True)
        assert " 0 bytes spill stores" in report.stderr
        assert int(path.with_suffix(".compile_info").read_text().split()[-1]) <= 1024 * shared_kib


def on_a_card(one, back_end):
    problem = one.problem("bfloat16", default_target())
    try:
        back_end.require(problem.target, problem.dtype)
    except Declined as reason:
        pytest.skip(f"{back_end.name} {reason}")
    choice = choose(problem, back_end.name)
    if choice.backward is None:
        pytest.skip("needs a GPU on which the backward kernels run")
    return dataclasses.replace(
        choice, backward=backward.BackwardKernels(problem, back_end, is_large=True)
    ).solve, problem


@pytest.mark.gpu
@pytest.mark.parametrize("back_end", [HOPPER, TRITON], ids=lambda entry: entry.name)
class TestOnACard:
    @pytest.mark.parametrize("name", AT_FULL_WIDTH)
    def test_matches_the_reference(self, back_end, name):
        check(*on_a_card(AT_FULL_WIDTH[name], back_end), AT_FULL_WIDTH[name].arrays("bfloat16"))

    @pytest.mark.parametrize("scale", [1e-20, 1e20])
    def test_keeps_bfloat16s_range(self, back_end, scale):
        one = AT_FULL_WIDTH["winograd"]
        check(*on_a_card(one, back_end), one.arrays("bfloat16"), scale)

    def test_a_few_large_channels_leave_the_others_their_digits(self, back_end):
        one, sizes = AT_FULL_WIDTH["winograd"], np.where(np.arange(96) % 50, 1, 30).astype("bfloat16")
        (fn, problem), (operands, weights) = on_a_card(one, back_end), one.arrays("bfloat16")
        arrays = operands, weights._replace(gain=weights.gain * sizes)
        cotangents = random_cotangents(jax.eval_shape(fn, *arrays))
        cotangents = cotangents._replace(raw=cotangents.raw * sizes)
        actual, expected = (gradients(one, arrays, cotangents)[1].kernel for one in (fn, truth(problem)))
        assert_close(actual[..., 1:50, 1:50], expected[..., 1:50, 1:50], 2 * TOLERANCE["bfloat16"])

    def test_passes_its_trials(self, back_end):
        on_a_card(CASES["fused"], back_end)
        backward.require_usable(back_end, default_target(), always_check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cogvideox", "ltx-2"])
def test_a_whole_models_gradient_on_a_card(name):
    """Group norms and fetched borders. The training benchmark checks Wan's, at the published widths."""
    on_a_card(CASES["fused"], TRITON)

    def gradient(dtype, **options):
        vae = jaxvae.models.build(reference.config(name), dtype=dtype, param_dtype="float32", rngs=nnx.Rngs(0))
        x = reference.random(*vae.padded_shape((1, 9, 24, 40, 3)))

        def loss(vae, x):
            return (vae.decode(vae.encode(x, **options).mean, **options).astype("float32") * x).sum()

        return np.concatenate(
            [np.ravel(y) for y in jax.tree.leaves(untuned(jax.grad(loss))(reference.unscaled(vae), x))]
        )

    with jax.default_matmul_precision("highest"):
        expected = gradient("float32", implementation="reference")
    assert reference.relative_error(gradient("float16"), expected) < 2e-2
