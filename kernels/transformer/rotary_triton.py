"""Rotary attention in Triton: one pass over the keys, and FlashAttention that embeds its queries as it loads them.

Normalised queries and keys have no score beyond `sqrt(channels)`. So the softmax needs no running maximum and never
rescales its sums, which at narrow heads would take longer than the matrix products.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import ArrayLike

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch
from jaxvae.kernels.attention import Heads


@dataclasses.dataclass(frozen=True)
class _Config:
    """The config of both kernels. Two or more programs fit a multiprocessor, so that one multiplies as another sums."""

    channels: int
    pairs: int
    epsilon: float
    per_sample: bool
    """Whether each sample has rotations of its own."""
    queries: int = 128
    keys: int = 64
    """The keys in one step of the loop."""
    warps: int = 4
    stages: int = 3
    """The steps whose loads are in flight."""
    pass_rows: int = 32
    """The rows, each one head of one token, that a program of the pass over the keys takes."""

    @property
    def run(self) -> int:
        """How many channels in a row have their partners in a row too, and so share a load."""
        return math.gcd(self.pairs, 8)

    @property
    def query_scale(self) -> float:
        """The factor that makes a score the exponent of a power of two."""
        return math.log2(math.e) / math.sqrt(self.channels)


@triton.jit
def _embedded(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, row: tl.tensor, token: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Loads these rows of `x`, which belong to these tokens, and normalises and rotates them in float32."""
    channel = tl.arange(0, config.channels)
    is_first, turns = channel < config.pairs, channel < 2 * config.pairs
    pair = _in_runs(channel % config.pairs, config)[None, :]
    partner = _in_runs(tl.where(turns, (channel + config.pairs) % (2 * config.pairs), channel), config)[None, :]
    start, angle = x + row[:, None] * config.channels, token[:, None] * config.pairs + pair
    own, other = tl.load(start + channel[None, :]).to(tl.float32), tl.load(start + partner).to(tl.float32)
    turned = own * tl.load(cos + angle) + tl.where(is_first[None, :], -other, other) * tl.load(sin + angle)
    inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / config.channels + config.epsilon)
    return tl.where(turns[None, :], turned, own) * inverse_rms


@triton.jit
def _in_runs(channel: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.multiple_of(channel, config.run), config.run)


@triton.jit
def embed_keys(
    k: tl.tensor, cos: tl.tensor, sin: tl.tensor, rows: tl.int32, tokens: tl.int32, heads: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * config.pass_rows + tl.arange(0, config.pass_rows)
    real = tl.minimum(row, rows - 1)
    y = _embedded(k, cos, sin, real, real // heads if config.per_sample else real // heads % tokens, config)
    tl.store(out + row[:, None] * config.channels + tl.arange(0, config.channels)[None, :], y, row[:, None] < rows)


@triton.jit
def attend_to_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    tokens: tl.int32, heads: tl.int32, length: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to keys that are embedded already, on a grid of (queries and head, sample)."""
    blocks = tl.cdiv(tokens, config.queries)
    first_row = tl.program_id(1) * tokens * heads + tl.program_id(0) // blocks
    token = tl.program_id(0) % blocks * config.queries + tl.arange(0, config.queries)
    real = tl.minimum(token, tokens - 1)
    first_token = tl.program_id(1) * tokens if config.per_sample else 0
    queries = _embedded(q, cos, sin, first_row + real * heads, first_token + real, config) * config.query_scale
    queries = queries.to(q.dtype.element_ty)

    channel, stride = tl.arange(0, config.channels)[None, :], heads * config.channels
    k, v = k + first_row * config.channels, v + first_row * config.channels
    # The last block of keys goes first, so that the loop needs no mask.
    key, last = tl.arange(0, config.keys), (length - 1) // config.keys * config.keys
    offsets = tl.minimum(last + key, length - 1)[:, None] * stride + channel
    weights = tl.where(last + key[None, :] < length, tl.exp2(tl.dot(queries, tl.load(k + offsets).T)), 0)
    total, sums = tl.sum(weights, 1), tl.dot(weights.to(queries.dtype), tl.load(v + offsets))
    offsets = key[:, None] * stride + channel
    for start in tl.range(0, last, config.keys, num_stages=config.stages):
        weights = tl.exp2(tl.dot(queries, tl.load(k + start * stride + offsets).T))
        total += tl.sum(weights, 1)
        sums = tl.dot(weights.to(queries.dtype), tl.load(v + start * stride + offsets), sums)

    place = out + first_row * config.channels + token[:, None] * stride + channel
    tl.store(place, sums * (1 / total)[:, None], token[:, None] < tokens)


def by_kernel(
    q: Heads, k: Heads, v: Heads, rotary: Sequence[ArrayLike], *, length: int, epsilon: float, target: Target
) -> Heads:
    (batch, tokens, heads, channels), (cos, sin) = q.shape, map(jnp.asarray, rotary)
    config = _Config(channels=channels, pairs=cos.shape[-1], epsilon=epsilon, per_sample=cos.ndim == 3)

    def run(kernel: Any, grid: tuple[int, ...], **inputs: jax.Array | int) -> Heads:
        inputs.update(cos=cos, sin=sin, tokens=tokens, heads=heads)
        outputs = {"out": jax.ShapeDtypeStruct(q.shape, q.dtype)}
        return launch(kernel, target, grid, inputs, outputs, config=config)["out"]

    rows = batch * tokens * heads
    k = run(embed_keys, (math.ceil(rows / config.pass_rows),), k=k, rows=rows)
    grid = math.ceil(tokens / config.queries) * heads, batch
    return run(attend_to_keys, grid, q=q, k=k, v=v, length=length)
