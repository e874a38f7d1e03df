"""Blockwise attention against the dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxvae import nn
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels import attention
from jaxvae.parallel.mesh import using
from tests.kernels.cases import assert_close


def dense(q, k, v, q_frames, k_frames):
    scores = jnp.einsum("bqc,bkc->bqk", q, k) / q.shape[-1] ** 0.5
    if q_frames is not None:
        scores = jnp.where(k_frames[None, None] <= q_frames[None, :, None], scores, -jnp.inf)
    return jax.nn.softmax(scores) @ v


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("max_keys", "max_normalized_keys"), [(64, 64), (64, 16), (16, 16)])
@jax.default_matmul_precision("highest")
def test_values_and_gradients(monkeypatch, causal, max_keys, max_normalized_keys):
    monkeypatch.setattr(attention, "MAX_SCORES", 200)
    monkeypatch.setattr(attention, "MAX_KEYS", max_keys)
    monkeypatch.setattr(attention, "MAX_NORMALIZED_KEYS", max_normalized_keys)
    rng = np.random.default_rng(0)
    arrays = [2 * rng.standard_normal((2, count, 6), np.float32) for count in (27, 45, 45)]
    frames = (jnp.arange(27) // 9 + 1, jnp.arange(45) // 9) if causal else (None, None)

    def results(fn):
        y, backward = jax.vjp(lambda *arrays: fn(*arrays, *frames), *arrays)
        return y, backward(y)

    jax.tree.map(
        lambda a, b: assert_close(a, b, 1e-5), *jax.jit(lambda: (results(attention.attention), results(dense)))()
    )


def test_a_large_frame_never_holds_its_score_matrix():
    frame = jax.ShapeDtypeStruct((1, 160 * 160, 64), "float32")
    memory = jax.jit(attention.attention).lower(frame, frame, frame).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * (160 * 160) ** 2 / 4


@pytest.mark.parametrize("kernel", ["mock", pytest.param("cudnn", marks=pytest.mark.gpu)])
def test_cudnns_heads_have_both_derivatives_at_an_odd_length(monkeypatch, kernel):
    def by_formula(q, k, v):
        return jax.vmap(lambda *head: dense(*head, None, None), 2, 2)(q, k, v)

    def without_derivatives(q, k, v, implementation):
        return jax.pure_callback(lambda y: y, q, by_formula(q, k, v))

    target = Target("gpu", (9, 0), 132) if kernel == "mock" else default_target()
    if kernel == "mock":
        monkeypatch.setattr(jax.nn, "dot_product_attention", without_derivatives)
    elif target.capability < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    rng = np.random.default_rng(0)
    arrays = tuple(rng.standard_normal((2, count, 3, 16)).astype(np.float16) for count in (24, 21, 21))

    def results(fn, arrays):
        y, backward = jax.vjp(fn, *arrays)
        return fn(*arrays), y, backward(y), jax.jvp(fn, arrays, arrays)[1]

    ours = jax.jit(lambda x: results(lambda *x: attention.attend_by_heads(*x, target), x))(arrays)
    expected = jax.jit(lambda x: results(by_formula, x))(tuple(x.astype(np.float32) for x in arrays))
    jax.tree.map(lambda a, b: assert_close(a, b, 5e-3), ours, expected)


@pytest.mark.parametrize("kernel", ["mock", pytest.param("cudnn", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("over", "causal"), [("frame", False), ("clip", False), ("clip", True)])
def test_many_heads_without_a_mask_are_fused(monkeypatch, kernel, over, causal):
    calls, library = [], jax.nn.dot_product_attention

    def counted(q, k, v, implementation):
        calls.append(implementation)
        if kernel == "mock":
            return library(*(x.astype("float32") for x in (q, k, v))).astype(q.dtype)
        return library(q, k, v, implementation=implementation)

    def attend(target, dtype):
        with using(target=target):
            return jax.jit(lambda x: nn.attend(*x.astype(dtype), num_heads=2, over=over, causal=causal))(arrays)

    target = Target("gpu", (9, 0), 132) if kernel == "mock" else default_target()
    if target.capability < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    monkeypatch.setattr(jax.nn, "dot_product_attention", counted)
    arrays = np.random.default_rng(0).standard_normal((3, 1, 2, 23, 23, 32), np.float32)
    assert_close(attend(target, "float16"), attend(Target("cpu"), "float32"), 5e-3)
    assert calls == ([] if causal else ["cudnn"])
