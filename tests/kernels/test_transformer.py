"""The kernels of a transformer's block: their values, their derivatives, and where they are chosen."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels import fallback
from jaxvae.kernels.transformer import gated, gated_hopper, rotary
from jaxvae.parallel.mesh import using
from tests.kernels import emulator, interpreter
from tests.kernels.cases import H100, assert_close, needs_mosaic_gpu, skip_without_hopper
from tests.kernels.interpreter import A100

EPSILON = 1e-5
needs_triton = pytest.mark.skipif(not interpreter.has_triton, reason="needs Triton and jax-triton")


def heads(shape, pairs, dtype="float16"):
    rng = np.random.default_rng(0)
    angles = rng.uniform(-3, 3, (shape[1], pairs)).astype(np.float32)
    return *(3 * rng.standard_normal((3, *shape))).astype(jnp.dtype(dtype)), angles


def attend(q, k, v, angles, *, length, target, implementation=None):
    turns = rotary.Rotary(jnp.cos(angles), jnp.sin(angles))
    return rotary.rotary_attention(q, k, v, turns, length, EPSILON, target, implementation)


@jax.default_matmul_precision("highest")
def by_complex_numbers(q, k, v, angles, *, length):
    def embedded(x):
        first, second, rest = jnp.split(x / jnp.sqrt((x * x).mean(-1, keepdims=True) + EPSILON), [n, 2 * n], -1)
        turned = jax.lax.complex(first, second) * jnp.exp(1j * angles.astype("complex64"))[None, :, None]
        return jnp.concatenate([turned.real, turned.imag, rest], -1)

    n, (q, k, v) = angles.shape[1], (x.astype("float32") for x in (q, k, v))
    return jax.nn.dot_product_attention(embedded(q), embedded(k)[:, :length], v[:, :length])


def check_attention(arrays, length, target, tolerance):
    fn = jax.jit(functools.partial(attend, length=length, target=target))
    assert_close(fn(*arrays), jax.jit(functools.partial(by_complex_numbers, length=length))(*arrays), tolerance)


@pytest.fixture
def no_cudnn(monkeypatch):
    monkeypatch.setattr(rotary, "attend_by_heads", functools.partial(_on_cpu, rotary.attend_by_heads))


def _on_cpu(fn, q, k, v, _):
    return fn(q, k, v, Target("cpu"))


@pytest.mark.parametrize(
    ("shape", "pairs", "length"), [((2, 136, 2, 64), 24, 133), ((1, 64, 3, 16), 6, 64), ((1, 9, 1, 32), 16, 5)]
)
def test_attention_interpreted(in_triton, shape, pairs, length):
    q, k, v, angles = heads(shape, pairs)
    k[:, length:] = v[:, length:] = np.nan
    check_attention((q, k, v, angles), length, A100, 2e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_most_extreme_scores_fit_float16(in_triton, sign):
    _, _, v, angles = heads((1, 8, 1, 64), 24)
    q = np.full_like(v, 6e4)
    check_attention((q, sign * q, v, 0 * angles), 8, A100, 2e-3)


def test_attention_is_differentiated_and_mapped(in_triton, no_cudnn):
    *arrays, angles = heads((1, 8, 2, 16), 6)

    def results(fn, *arrays):
        fn = functools.partial(fn, angles=angles, length=7)
        y, backward = jax.vjp(fn, *arrays)
        return backward(y), jax.jvp(fn, arrays, arrays[::-1])[1], jax.vmap(fn)(*(jnp.stack([x, -x]) for x in arrays))

    ours = jax.jit(functools.partial(results, functools.partial(attend, target=A100)))(*arrays)
    expected = jax.jit(functools.partial(results, by_complex_numbers))(*(x.astype("float32") for x in arrays))
    jax.tree.map(lambda a, b: assert_close(a, b, 5e-3), ours, expected)


def test_the_trial_of_attention_passes_and_can_fail(in_triton, monkeypatch):
    from jaxvae.kernels.transformer import rotary_triton

    monkeypatch.setattr(Target, "of", lambda _: A100)
    rotary.trial(jax.devices()[0])
    monkeypatch.setattr(rotary_triton, "by_kernel", lambda q, *_, **__: q)
    with pytest.raises(ArithmeticError, match="rotary attention is off"):
        rotary.trial(jax.devices()[0])


@needs_triton
@pytest.mark.parametrize(
    ("target", "dtype", "channels", "implementation", "is_chosen"),
    [
        (H100, "bfloat16", 64, None, True),
        (A100, "float16", 32, "triton", True),
        (H100, "bfloat16", 64, "xla", False),
        (H100, "float32", 64, "triton", False),
        (H100, "float16", 128, None, False),
        (Target("gpu", (7, 5), 40), "float16", 64, None, False),
    ],
)
def test_where_the_attention_kernel_is_chosen(no_cudnn, target, dtype, channels, implementation, is_chosen):
    fn = functools.partial(attend, length=8, target=target, implementation=implementation)
    assert ("attend_to_keys" in str(jax.make_jaxpr(fn)(*heads((1, 8, 2, channels), 6, dtype)))) == is_chosen


@needs_triton
def test_a_broken_kernel_warns_and_leaves_the_work_to_xla(monkeypatch, no_cudnn):
    monkeypatch.setattr(fallback, "_faults", {})
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(rotary, "ROTARY_ATTENTION", rotary.ROTARY_ATTENTION._replace(module="no_such_module"))
    with pytest.warns(RuntimeWarning, match="'rotary attention' back end is not used"):
        check_attention(heads((1, 8, 2, 16), 6), 7, A100, 2e-3)


def compile_attention():
    for capability in (8, 0), (9, 0), (10, 0):
        fn = functools.partial(attend, length=8, target=Target("gpu", capability, 40), implementation="triton")
        traced = jax.jit(fn).trace(*heads((1, 8, 2, 64), 24, "bfloat16"))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel_call") == 2


@pytest.mark.slow
@needs_triton
def test_attention_compiles_from_ampere_to_blackwell():
    script = f"from {__name__} import compile_attention; compile_attention()"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=os.environ | {"TRITON_INTERPRET": "0"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "channels", "pairs", "tolerance"), [("bfloat16", 64, 24, 2e-2), ("float16", 16, 6, 2e-3)]
)
def test_attention_on_a_gpu(dtype, channels, pairs, tolerance):
    if default_target().capability < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    check_attention(heads((2, 328, 3, channels), pairs, dtype), 325, default_target(), tolerance)


def feed_forward(features, hidden):
    block = nn.SwiGLU(features, hidden, dtype="float16", rngs=nnx.Rngs(0))
    block.layers[0].bias[...] = jnp.cos(jnp.arange(2.0 * hidden))
    return block


@jax.default_matmul_precision("highest")
def by_formula(block, x):
    up, _, down = block.layers
    value, gate = jnp.split(x @ up.kernel[0, 0] + up.bias[...][None, None, None], 2, -1)
    return (value * gate / (1 + jnp.exp(-gate))) @ down.kernel[0, 0]


def pictures(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("cluster", [(1, 2), (2, 1)])
def test_the_gated_product_emulated(monkeypatch, cluster):
    """Each multiprocessor gets several tiles, the last row of which is ragged, and the ring wraps around."""
    emulator.install(monkeypatch)
    monkeypatch.setattr(gated_hopper, "SCHEDULE", gated_hopper.Schedule(cluster, band=2))
    x, matrix, bias = (pictures(*shape).astype("float16") / 2 for shape in ((136, 192), (192, 1024), (1024,)))
    y = gated_hopper.by_kernel(x, matrix, bias, target=Target("gpu", (9, 0), 2))
    assert_close(y, gated.by_reference(*(array.astype("float32") for array in (x, matrix, bias))), 1e-3)


@needs_mosaic_gpu
def test_where_the_gated_product_is_chosen():
    def trace(fn=lambda block, x: block(x), hidden=256, rows=16, target=H100, implementation=None):
        block = nnx.eval_shape(lambda: nn.SwiGLU(64, hidden, dtype="float16", rngs=nnx.Rngs(0)))
        with using(target=target, implementation=implementation):
            return jax.jit(fn).trace(block, pictures(1, rows, 9, 64))

    mapped = trace(lambda block, x: jax.vmap(block)(jnp.stack([x, x])))
    assert mapped.lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2") == 1
    assert "gated_product" in str(trace().jaxpr)
    differentiated = trace(jax.value_and_grad(lambda block, x: block(x).sum(), 1))
    for other in differentiated, trace(rows=15), trace(hidden=192), trace(target=A100), trace(implementation="xla"):
        assert "gated_product" not in str(other.jaxpr)


@pytest.mark.parametrize("kernel", ["mock", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_feed_forward_block_and_its_gradients(monkeypatch, kernel):
    if kernel == "real":
        skip_without_hopper()
    else:
        monkeypatch.setattr("jaxvae.nn._feed_forward.has_kernel", lambda *_: True)
        monkeypatch.setattr(gated_hopper, "by_kernel", lambda *arrays, target: gated.by_reference(*arrays))
    block, x = (
        (feed_forward(320, 1024), pictures(2, 68, 31, 320))
        if kernel == "real"
        else (feed_forward(8, 12), pictures(2, 3, 5, 8))
    )

    def results(fn):
        gradients = jax.grad(lambda *args: jnp.sin(fn(*args).astype("float32")).sum(), (0, 1))(block, x)
        return fn(block, x), gradients[0].layers[0], gradients[1]

    ours, expected = jax.jit(lambda: (results(lambda block, x: block(x)), results(by_formula)))()
    jax.tree.map(lambda a, b: assert_close(a, b, 5e-3), ours, expected)
