"""Convolutions with the pointwise layers around them, and linear attention: the kernels that DC-AE is made of."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.families.dc_ae.attention import MultiscaleAttention
from jaxvae.families.dc_ae.network import _blocks, _DCStage
from jaxvae.kernels.conv import choose
from jaxvae.kernels.conv.hopper import methods
from jaxvae.kernels.conv.pointwise import Pointwise, swiglu
from jaxvae.kernels.conv.problem import Operands, Problem, Weights
from jaxvae.kernels.fused_conv import fuse
from jaxvae.kernels.linear_attention import LinearAttention, Scale
from jaxvae.kernels.norm import Norm
from jaxvae.parallel.mesh import _entry
from jaxvae.runtime.config import Config
from tests import reference
from tests.kernels import cases, emulator, interpreter
from tests.kernels.cases import TOLERANCE, assert_close, case
from tests.kernels.interpreter import A100

GATED = Pointwise(silu_before=True, after="swiglu")
RMS = Norm(epsilon=1e-5, silu=False)


def draw(*shape, scale=1.0):
    return (scale * np.random.default_rng(sum(shape)).standard_normal(shape)).astype(np.float16)


def silu(x):
    return x * (0.5 + 0.5 * np.tanh(x / 2))


def gate(x):
    return x[..., : x.shape[-1] // 2] * silu(x[..., x.shape[-1] // 2 :])


@pytest.mark.parametrize(
    ("size", "taps", "halo", "pointwise"),
    [
        ((1, 1, 9, 7, 144), 3, 0, GATED),
        ((2, 1, 2, 5, 8), 5, 2, Pointwise()),
        ((1, 2, 1, 1, 8), 3, 0, Pointwise(after="silu")),
    ],
    ids=["gated", "five taps with halos", "one pixel"],
)
def test_depthwise(in_triton, size, taps, halo, pointwise):
    (batch, frames, height, width, channels), border = size, (taps // 2,) * 2
    padding = (0, 0), (0, 0) if halo else border, border
    shape = 1, taps, taps, 1, channels
    problem = Problem(size[:4], shape, np.dtype(np.float16), A100, padding, (halo, halo), groups=channels)
    picture, kernel, bias = draw(batch, frames, height + 2 * halo, width, channels), draw(*shape), draw(channels)
    above, x, below = np.split(picture, [halo, halo + height], 2)
    fused = fuse(choose(problem), pointwise)
    assert type(fused.kernel).__name__ == "Depthwise"
    operands = Operands(x, None, above, below) if halo else Operands(x)
    actual = fused.solve(operands, Weights(kernel, None if halo else bias)).raw

    picture = np.pad(np.float64(picture), [(0, 0), *padding, (0, 0)])
    picture = silu(picture) if pointwise.silu_before else picture
    y = sum(picture[:, :, i : i + height, j : j + width] * kernel[0, i, j, 0] for i, j in np.ndindex(taps, taps))
    after = {"swiglu": gate, "silu": silu, None: np.asarray}[pointwise.after]
    assert_close(actual, after(y if halo else y + bias), 2.0**-11)


def test_a_scaled_float16_models_activations_keep_float32s_range(in_triton):
    x, kernel = 1e6 * np.float32(draw(1, 1, 3, 2, 192)), draw(1, 3, 3, 1, 192)
    problem = Problem(x.shape[:4], kernel.shape, x.dtype, A100, groups=192, scales_to_float16=True)
    fused, attention = fuse(choose(problem), GATED), LinearAttention.of(x, 32, A100, None, scaled=True)
    assert fused.kernel is not None and attention.target is not None
    y = fused.solve(Operands(x), Weights(kernel)).raw
    picture = silu(np.pad(np.float64(x), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]))
    assert_close(
        y, gate(sum(picture[:, :, i : i + 3, j : j + 2] * kernel[0, i, j, 0] for i, j in np.ndindex(3, 3))), 1e-5
    )
    scales = [Scale(x, np.float32(draw(32, 192)))]
    assert_close(attend(attention, scales), attend(LinearAttention(32), scales), TOLERANCE["float16"])


@pytest.mark.parametrize(("after", "residual"), [("silu", None), (RMS, np.float16), (RMS, np.float32)])
def test_hoppers_epilogue(monkeypatch, after, residual):
    plain = case(1, 1, 9, 11, 32, 64, time_taps=1)
    (operands, weights), skip, gain = plain.arrays("float16"), draw(1, 1, 9, 11, 64), draw(1, 64)[0]
    y = np.float64(cases.truth(plain, operands, weights._replace(bias=0 * weights.bias)).raw)
    normed = y / np.sqrt(np.square(y).mean(-1, keepdims=True) + RMS.epsilon) * gain
    expected = silu(y + weights.bias) if after == "silu" else normed + weights.bias + skip
    emulator.install(monkeypatch)
    method = methods.plan(plain.problem("float16", Target("gpu", (9, 0), 2))).absorbing(Pointwise(after=after))
    packed = jax.jit(method.pack)(weights._replace(next_gain=gain))
    actual = method.run(operands._replace(residual=residual and skip.astype(residual)), packed).raw
    assert actual.dtype == np.float16
    assert_close(actual, expected, TOLERANCE["float16"])


def attend(attention, scales):
    return attention.attend(scales, [attention.summarize(scale) for scale in scales])


def test_linear_attention(in_triton):
    """The first sample's values are so large that their sums pass float16's range."""
    x, mixing = draw(2, 1, 13, 11, 192), draw(32, 192, scale=32**-0.5)
    x[0].reshape(-1, 3, 32)[:, 2] += 2000
    attention = LinearAttention.of(x, 32, A100, None)
    assert attention.target == A100
    actual = attend(attention, [Scale(x), Scale(x, mixing)])

    runs = np.float64(x).reshape(2, -1, 6, 32)
    for y, parts in zip(
        np.split(actual, 2, -1), (runs, np.einsum("bpri,iro->bpro", runs, mixing.reshape(32, 6, 32))), strict=True
    ):
        scores = np.einsum("bqnc,bknc->bnqk", np.maximum(parts[:, :, 0::3], 0), np.maximum(parts[:, :, 1::3], 0))
        expected = np.einsum("bnqk,bknc->bqnc", scores / scores.sum(-1, keepdims=True), parts[:, :, 2::3])
        for ours, theirs in zip(y, expected.reshape(y.shape), strict=True):
            assert_close(ours, theirs, TOLERANCE["float16"])


@pytest.mark.parametrize(
    ("target", "dtype", "implementation"),
    [
        (Target("cpu"), "float16", None),
        (Target("gpu", (7, 5), 40), "float16", None),
        (A100, "float32", None),
        (A100, "float16", "xla"),
    ],
)
def test_linear_attention_leaves_the_rest_to_xla(target, dtype, implementation):
    assert LinearAttention.of(np.zeros((1, 1, 2, 2, 96), dtype), 32, target, implementation).target is None


def test_kernels_that_fail_their_check_are_left_out(in_triton, monkeypatch):
    def fail(*_):
        raise ArithmeticError("it is off")

    monkeypatch.setattr("jaxvae.kernels.fallback._faults", {})
    monkeypatch.setattr("jaxvae.kernels.conv.self_check.require_passed", fail)
    with pytest.warns(RuntimeWarning, match="'linear attention' back end is not used.*it is off"):
        assert LinearAttention.of(draw(1, 1, 2, 2, 96), 32, A100, None).target is None


def test_a_chain_gives_what_its_layers_give_one_by_one():
    rngs, x = nnx.Rngs(0), reference.random(1, 5, 4, 4)
    first = nn.Conv(4, 8, (1, 1), rngs=rngs)
    second = nn.Conv(8, 8, (3, 3), feature_group_count=8, padding_mode="reflect", rngs=rngs)
    third = nn.Conv(4, 4, (3, 3), rngs=rngs)

    def pool(x):
        return x.mean((1, 2), keepdims=True)

    block = nn.Residual(first, jax.nn.silu, second, swiglu, third, jax.nn.silu, shortcut=pool)
    assert [(link.silu_before, link.epilogue) for link in block._links()] == [
        (False, None),
        (True, nn.Epilogue("swiglu")),
        (False, nn.Epilogue("silu")),
    ]
    expected = pool(x) + silu(third(gate(second(silu(first(x))))))
    reference.assert_exact(jaxvae.shard(block, reference.mesh(height=2))(x), expected)


def test_attention_calls_the_layers_that_replace_its_projections():
    ours, doubled = (MultiscaleAttention(4, 2, (3,), nnx.Rngs(0)) for _ in range(2))
    ours.to_v = nn.Chain(ours.to_v, lambda y: 2 * y)
    ours.to_qkv_multiscale[0].proj_out = nn.Chain(ours.to_qkv_multiscale[0].proj_out, lambda y: -y)
    doubled.to_v.kernel[...] *= 2
    doubled.to_qkv_multiscale[0].proj_out.kernel[...] *= -1
    x = reference.random(1, 3, 2, 4)
    reference.assert_exact(jaxvae.shard(ours)(x), jaxvae.shard(doubled)(x))


def check_a_block(kind, width, size, dtype, mesh=None):
    """Compares its result and its gradient with float32's."""
    stage = _DCStage(width, 1, kind, (5,), "rms_norm", "silu")
    (block,), x = _blocks(Config({"attention_head_dim": 32}), stage, nnx.Rngs(0)), draw(1, *size, width)
    run = jaxvae.shard(block, mesh)

    @jax.jit
    def results(x):
        return run(x), jax.grad(lambda x: (run(x).astype("float32") ** 2).sum())(x)

    for actual, expected in zip(results(x.astype(dtype)), results(np.float32(x)), strict=True):
        assert reference.relative_error(np.float32(actual), expected) < 8 * TOLERANCE[dtype]


@pytest.mark.slow
def test_an_attentive_block_on_an_uneven_mesh(in_triton, monkeypatch):
    from jaxvae.compilation import triton_launch

    kernels, launch = set(), triton_launch.launch
    monkeypatch.setattr(_entry, "_target", lambda *_: A100)
    monkeypatch.setattr("jaxvae.kernels.conv.backward.plan", lambda *_: None)
    monkeypatch.setattr(
        triton_launch, "launch", lambda *args, config: kernels.add(args[0].__name__) or launch(*args, config=config)
    )
    jax.clear_caches()
    check_a_block("EfficientViTBlock", 32, (3, 2), "float16", reference.mesh(height=2))
    assert kernels == {"convolve_depthwise", "summarize_keys", "attend_queries"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ResBlock", "EfficientViTBlock"])
def test_a_block_on_a_gpu(kind):
    if default_target().capability < (8, 0):
        pytest.skip("needs a GPU that multiplies bfloat16")
    check_a_block(kind, 128, (21, 19), "bfloat16")


def compile_for(capability):
    """A T4 leaves the attention to XLA."""
    target = Target("gpu", divmod(capability, 10), 40)
    x = np.zeros((1, 1, 8, 8, 192), target.fast_dtype)

    def run(x, filters, mixing):
        problem = Problem(x.shape[:4], filters.shape, x.dtype, target, groups=192)
        y = fuse(choose(problem), GATED).solve(Operands(x), Weights(filters)).raw
        return attend(LinearAttention.of(y, 32, target, None), [Scale(y, mixing)])

    jax.jit(run).trace(x, x[:, :, :3, :3].reshape(1, 3, 3, 1, -1), np.zeros((32, 96), x.dtype)).lower(
        lowering_platforms=("cuda",)
    )


@pytest.mark.slow
@pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")
def test_compiles_for_the_t4_and_the_a100(tmp_path):
    script = f"from {__name__} import compile_for; compile_for(75); compile_for(80)"
    environment = os.environ | {"TRITON_INTERPRET": "0", "JAX_TRITON_DUMP_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=environment)
    kernels = sorted(path.stem for path in tmp_path.rglob("*.ptx"))
    assert kernels == ["attend_queries", "convolve_depthwise", "convolve_depthwise", "summarize_keys"]
