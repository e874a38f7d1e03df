"""Computes attention on one device without ever holding a large matrix of scores or a mask."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxvae.compilation.autodiff import with_gradient_of
from jaxvae.compilation.target import Target
from jaxvae.kernels.float16 import PEAK, peak, power_of_two

MAX_SCORES = 64 * 2**20
"""The most scores held at a time: 256 MiB in float32. The 60x104 latents of a 480p frame fit, and need no loop."""
MAX_NORMALIZED_KEYS = 2**13
"""Over more keys XLA's softmax falls well below the speed of memory, so its sums are left to the matrix product."""
MAX_KEYS = 2**15
"""Longer key sequences are visited in blocks too, with a running softmax."""
_ALIGNMENT = 8
"""The multiple that the matrix units want of a dimension."""


Heads = Float[Array, "batch tokens heads channels"]
_Optional = jax.Array | None


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_frames: jax.Array | None = None,
    k_frames: jax.Array | None = None,
    factors: Float[Array, " batch"] | None = None,
) -> jax.Array:
    """Computes one head's `softmax(q kᵀ / sqrt(channels)) v` in blocks, with the softmax in float32 or wider.

    `q` is (batch, queries, channels), and `k` and `v` are (batch, keys, channels). Given each position's frame number
    in `q_frames` and `k_frames`, a query sees the keys whose number is at most its own, and must see at least one.
    Any `factors` multiply each sample's scores.
    """
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    key_block = _even_block(keys, MAX_KEYS)
    if q_frames is None or k_frames is None:
        if batch * queries * keys <= MAX_SCORES:
            return jax.vmap(_attend)(q, k, v, factors)
        # Equal frame numbers hide nothing but the padding of the last key block.
        numbers = (jnp.zeros(queries, jnp.int32), jnp.zeros(keys, jnp.int32)) if key_block < keys else (None, None)
    else:
        numbers = (q_frames, k_frames)
    query_block = _even_block(queries, max(MAX_SCORES // key_block, _ALIGNMENT))
    never = jnp.iinfo(jnp.int32).max

    def one_sample(sample: PyTree) -> jax.Array:
        q, k, v, factor = sample
        q_numbers, k_numbers = numbers
        key_blocks = (_blocks(k, key_block), _blocks(v, key_block), _blocks(k_numbers, key_block, never))
        v_and_ones = jnp.pad(v, ((0, 0), (0, _ALIGNMENT)), constant_values=1)

        @jax.checkpoint
        def one_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
            if key_block < keys:
                return _attend_in_blocks(*block, factor, key_blocks)
            if keys > MAX_NORMALIZED_KEYS:
                return _attend_then_normalize(block[0], k, v_and_ones, factor, block[1], k_numbers)
            return _attend(block[0], k, v, factor, block[1], k_numbers)

        y = lax.map(one_block, (_blocks(q, query_block), _blocks(q_numbers, query_block, never)))
        return y.reshape(-1, y.shape[-1])[:queries]

    return lax.map(one_sample, (q, k, v, factors))


def attention_in_float16(
    q: jax.Array, k: jax.Array, v: jax.Array, *frames: jax.Array, attend: Callable[..., jax.Array]
) -> jax.Array:
    """Does `attention` on float32 arrays, by `attend` on operands scaled into float16. Derivatives stay in float32."""

    def in_float16(q: jax.Array, k: jax.Array, v: jax.Array, *frames: jax.Array) -> jax.Array:
        scales = [power_of_two(PEAK, peak(x)) for x in (q, k, v)]
        q, k, v = ((x * scale).astype(jnp.float16) for x, scale in zip((q, k, v), scales, strict=True))
        q_frames, k_frames = frames or (None, None)
        return attend(q, k, v, q_frames, k_frames, (1 / (scales[0] * scales[1])).ravel()) / scales[2]

    return with_gradient_of(attention, in_float16, q, k, v, *frames)


def _even_block(size: int, limit: int) -> int:
    """Returns an aligned block size, near `limit` or below it, that needs little padding."""
    count = math.ceil(size / limit)
    return size if count == 1 else _ALIGNMENT * math.ceil(size / count / _ALIGNMENT)


def _blocks(x: jax.Array | None, block: int, fill_value: int = 0) -> jax.Array | None:
    if x is None:
        return None
    x = jnp.pad(x, [(0, -len(x) % block)] + [(0, 0)] * (x.ndim - 1), constant_values=fill_value)
    return x.reshape(-1, block, *x.shape[1:])


def _scores(q: jax.Array, k: jax.Array, factor: _Optional, q_frames: _Optional, k_frames: _Optional) -> jax.Array:
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("qc,kc->qk", q, k, preferred_element_type=wide)
    scores *= q.shape[-1] ** -0.5 * (1 if factor is None else factor)
    if q_frames is None or k_frames is None:
        return scores
    return jnp.where(k_frames[None, :] <= q_frames[:, None], scores, jnp.finfo(wide).min)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, factor: _Optional, q_frames: _Optional = None, k_frames: _Optional = None
) -> jax.Array:
    return jax.nn.softmax(_scores(q, k, factor, q_frames, k_frames)).astype(v.dtype) @ v


def _attend_then_normalize(
    q: jax.Array, k: jax.Array, v_and_ones: jax.Array, factor: _Optional, q_frames: _Optional, k_frames: _Optional
) -> jax.Array:
    scores = _scores(q, k, factor, q_frames, k_frames)
    weights = jnp.exp(scores - lax.stop_gradient(scores).max(1, keepdims=True))
    y = jnp.dot(weights.astype(v_and_ones.dtype), v_and_ones, preferred_element_type=scores.dtype)
    weighted, total = y[:, :-_ALIGNMENT], y[:, -1:]
    return (weighted / total).astype(v_and_ones.dtype)


def _attend_in_blocks(q: jax.Array, q_frames: jax.Array, factor: _Optional, key_blocks: PyTree) -> jax.Array:
    Running = tuple[jax.Array, jax.Array, jax.Array]

    @jax.checkpoint
    def absorb(running: Running, block: tuple[jax.Array, ...]) -> Running:
        (largest, total, y), (k, v, k_frames) = running, block
        scores = _scores(q, k, factor, q_frames, k_frames)
        new_largest = lax.stop_gradient(jnp.maximum(largest, scores.max(1, keepdims=True)))
        weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
        y = y * decay + jnp.dot(weights.astype(v.dtype), v, preferred_element_type=y.dtype)
        return new_largest, total * decay + weights.sum(1, keepdims=True), y

    def visit(running: Running, block: tuple[jax.Array, ...]) -> tuple[Running, None]:
        visible = block[2].min() <= q_frames.max()
        return lax.cond(visible, absorb, lambda running, _: running, running, block), None

    y = jnp.zeros_like(q, jnp.promote_types(q.dtype, jnp.float32))
    start = (y[:, :1] + jnp.finfo(y.dtype).min, y[:, :1], y)
    (_, total, y), _ = lax.scan(visit, start, key_blocks)
    return (y / total).astype(q.dtype)


def attend_by_heads(q: Heads, k: Heads, v: Heads, target: Target) -> Heads:
    """Attends from every query to all keys, with many narrow heads, by cuDNN's fused kernel where that applies."""
    channels = q.shape[-1]
    fits = q.dtype.itemsize == 2 and channels % 8 == 0 and channels <= 128
    return (_heads_by_cudnn if fits and target.capability >= (8, 0) else _heads_by_xla)(q, k, v)


def _heads_by_xla(q: Heads, k: Heads, v: Heads) -> Heads:
    batch, tokens, heads, channels = q.shape
    y = attention(*(jnp.swapaxes(x, 1, 2).reshape(batch * heads, -1, channels) for x in (q, k, v)))
    return jnp.swapaxes(y.reshape(batch, heads, tokens, channels), 1, 2)


@jax.custom_jvp
def _heads_by_cudnn(q: Heads, k: Heads, v: Heads) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


# JAX's own derivative of cuDNN's kernel refuses odd lengths, and has no forward mode.
_heads_by_cudnn.defjvp(functools.partial(jax.jvp, _heads_by_xla))
