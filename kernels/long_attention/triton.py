"""Attention as two matrix products in Triton, between which only the softmax's weights pass through memory.

A head of several hundred channels is too wide for FlashAttention, whose sums would not fit in registers. So the first
kernel writes weights in half precision, each tile of keys relative to its own largest score. The second takes its sums
from each tile's scale to the next one's, by a power of two. Both skip the tiles that a causal mask hides.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch

_SPAN = 256
"""The queries that skip a tile together, so that the second kernel reads only what the first has written."""
_MAX_WEIGHTS = 2**29
"""The most weights held at a time: 1 GiB."""
_EXPONENT_RANGE = 40
"""A tile further below a query's largest counts as this far below, which float32 cannot tell from its true share."""


@dataclasses.dataclass(frozen=True)
class _Config:
    """A program multiplies (queries, depth) by (depth, columns), with `stages` loads in flight."""

    channels: int
    queries: int
    stages: int
    warps: int
    columns: int = 128
    """The keys of a tile, and the channels of a program of the second kernel."""
    depth: int = 64
    span: int = _SPAN


@triton.jit
def weigh_keys(
    q: tl.tensor, k: tl.tensor, scale: tl.tensor, visible: tl.tensor, keys: tl.int32,
    weights: tl.tensor, exponents: tl.tensor, sums: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `2 ** (scale * q kᵀ - exponents)` and its sums, on a grid of (queries, tile of keys)."""
    first, first_key = tl.program_id(0) * config.queries, tl.program_id(1) * config.columns
    query, column, depth = (
        first + tl.arange(0, config.queries),
        tl.arange(0, config.columns),
        tl.arange(0, config.depth),
    )
    row = tl.program_id(1) * tl.num_programs(0) * config.queries + query
    lowest: tl.constexpr = -3e38
    if first_key >= _seen_by_span(visible, first, config):
        tl.store(exponents + row, lowest)
        tl.store(sums + row, 0.0)
        return

    seen, factor = tl.load(visible + query[:, None]) - first_key, tl.load(scale)
    q += query[:, None] * config.channels + depth[None, :]
    k += tl.minimum(first_key + column, keys - 1)[:, None] * config.channels + depth[None, :]
    scores = tl.zeros((config.queries, config.columns), tl.float32)
    for start in tl.range(0, config.channels, config.depth, num_stages=config.stages):
        scores = tl.dot(tl.load(q + start), tl.load(k + start).T, scores)

    scores = tl.where(column[None, :] < seen, scores * factor, -float("inf"))
    exponent = tl.floor(tl.maximum(tl.max(scores, 1), lowest))
    y = tl.exp2(scores - exponent[:, None]).to(weights.dtype.element_ty)
    tl.store(weights + row[:, None] * config.columns + column[None, :], y)
    tl.store(exponents + row, exponent)
    tl.store(sums + row, tl.sum(y.to(tl.float32), 1))


@triton.jit
def average_values(
    weights: tl.tensor, drops: tl.tensor, totals: tl.tensor, v: tl.tensor, visible: tl.tensor, keys: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `weights v / totals` on a grid of (channels, queries). The exponent `drops` from each tile to the next.

    Scaling the weights instead would put them in registers, which Triton 3.6 overwrites too early on Hopper.
    """
    first, queries = tl.program_id(1) * config.queries, tl.num_programs(1) * config.queries
    query, depth = first + tl.arange(0, config.queries)[:, None], tl.arange(0, config.depth)
    channel = tl.program_id(0) * config.columns + tl.arange(0, config.columns)[None, :]
    weights += query * config.columns + depth[None, :]
    steps: tl.constexpr = config.columns // config.depth
    tiles = tl.cdiv(_seen_by_span(visible, first, config), config.columns)

    y = tl.zeros((config.queries, config.columns), tl.float32)
    for step in tl.range(tiles * steps, num_stages=config.stages):
        row, key = step // steps * queries, tl.minimum(step * config.depth + depth, keys - 1)[:, None]
        block = tl.load(weights + (row * config.columns + step % steps * config.depth))
        drop = tl.load(drops + row + query)
        y = tl.dot(block, tl.load(v + key * config.channels + channel), y)
        if step % steps == steps - 1:
            y *= tl.exp2(drop)
    tl.store(out + query * config.channels + channel, y * (1 / tl.load(totals + query)))


@triton.jit
def _seen_by_span(visible: tl.tensor, query: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.load(visible + query // config.span * config.span + config.span - 1)


def attend(
    target: Target,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_frames: jax.Array | None = None,
    k_frames: jax.Array | None = None,
    factors: jax.Array | None = None,
) -> jax.Array:
    """Does `attention`, on as many queries at a time as give each multiprocessor one program of the second kernel."""
    (batch, queries, channels), keys = q.shape, k.shape[1]
    # Two programs of the first kernel fit a multiprocessor, so that one multiplies as the other takes exponentials.
    # On four warps, it takes three times as long to assemble.
    first, second = _Config(channels, queries=128, stages=3, warps=8), _Config(channels, queries=256, stages=4, warps=8)
    slices, key_tiles = channels // second.columns, math.ceil(keys / first.columns)
    spans = max(1, min(target.cores // slices * second.queries, _MAX_WEIGHTS // keys) // _SPAN)
    blocks = math.ceil(queries / (spans * _SPAN))
    block = _SPAN * math.ceil(queries / blocks / _SPAN)

    visible = jnp.full(queries, keys, jnp.int32)
    if q_frames is not None and k_frames is not None:
        visible = jnp.searchsorted(k_frames, q_frames, "right", method="scan_unrolled")
    visible = jnp.pad(visible, (0, blocks * block - queries), constant_values=keys).reshape(blocks, block)
    q = jnp.pad(q, ((0, 0), (0, blocks * block - queries), (0, 0))).reshape(batch, blocks, block, channels)
    scales = math.log2(math.e) / math.sqrt(channels) * (jnp.ones(batch, jnp.float32) if factors is None else factors)

    def one_block(q: jax.Array, visible: jax.Array, k: jax.Array, v: jax.Array, scale: jax.Array) -> jax.Array:
        inputs: dict[str, Any] = {"q": q, "k": k, "scale": scale, "visible": visible, "keys": keys}
        outputs = {
            "weights": jax.ShapeDtypeStruct((key_tiles, block, first.columns), v.dtype),
            **dict.fromkeys(("exponents", "sums"), jax.ShapeDtypeStruct((key_tiles, block), jnp.float32)),
        }
        grid = block // first.queries, key_tiles
        weights, exponents, sums = launch(weigh_keys, target, grid, inputs, outputs, config=first).values()
        exponents = jnp.maximum(exponents - exponents.max(0, keepdims=True) + _EXPONENT_RANGE, 0)
        drops, totals = -jnp.diff(exponents, axis=0, append=0), (jnp.exp2(exponents) * sums).sum(0)
        inputs = {"weights": weights, "drops": drops, "totals": totals, "v": v, "visible": visible, "keys": keys}
        grid, outputs = (slices, block // second.queries), {"out": jax.ShapeDtypeStruct(q.shape, v.dtype)}
        return launch(average_values, target, grid, inputs, outputs, config=second)["out"]

    def one_sample(sample: tuple[jax.Array, ...]) -> jax.Array:
        return lax.map(lambda rows: one_block(*rows, *sample[1:]), (sample[0], visible))

    return lax.map(one_sample, (q, k, v, scales)).reshape(batch, -1, channels)[:, :queries]
