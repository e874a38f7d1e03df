"""Attention whose queries and keys are divided by their root mean square and given rotary position embeddings."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxvae.compilation.autodiff import opaque, with_gradient_of
from jaxvae.compilation.target import MAX_GRID, Target
from jaxvae.kernels.attention import Heads, attend_by_heads
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.table import ROTARY_ATTENTION

_HEAD_WIDTHS = (16, 32, 64)
"""The widths that the kernel takes. With wider heads, the exponential of a score could overflow float16."""


class Rotary(NamedTuple):
    """Each token's rotations. With `n` pairs, channel `i` of a head turns with channel `n + i`, and the rest stay."""

    cos: Float[Array | np.ndarray, "*batch tokens pairs"]
    sin: Float[Array | np.ndarray, "*batch tokens pairs"]

    def __call__(self, x: Heads) -> Heads:
        pairs = self.cos.shape[-1]
        cos, sin = (jnp.asarray(table, x.dtype).reshape(-1, x.shape[1], 1, pairs) for table in self)
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def rotary_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    rotary: Rotary,
    length: int,
    epsilon: float,
    target: Target,
    implementation: str | None,
) -> Heads:
    """Attends from every token to the first `length`, after an RMS norm without a gain and `rotary` on `q` and `k`."""
    reference = functools.partial(by_reference, length=length, epsilon=epsilon, target=target)
    if not (_fits(q) and ROTARY_ATTENTION.is_usable(target, q.dtype, implementation)):
        return reference(q, k, v, rotary)
    from jaxvae.kernels.transformer.rotary_triton import by_kernel

    kernel = functools.partial(by_kernel, length=length, epsilon=epsilon, target=target)
    return with_gradient_of(reference, opaque(kernel), q, k, v, rotary)


def by_reference(q: Heads, k: Heads, v: Heads, rotary: Rotary, *, length: int, epsilon: float, target: Target) -> Heads:
    def embedded(x: Heads) -> Heads:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        # A rotation keeps lengths, so the norm may as well come after it.
        return (rotary(wide) * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)

    return attend_by_heads(embedded(q), embedded(k)[:, :length], v[:, :length], target)


def _fits(q: Heads) -> bool:
    return q.dtype.itemsize == 2 and q.shape[3] in _HEAD_WIDTHS and 0 < q.size < 2**31 and len(q) <= MAX_GRID


def trial(device: jax.Device) -> None:
    from jaxvae.kernels.transformer.rotary_triton import by_kernel

    rng = np.random.default_rng(0)
    angles = rng.uniform(-np.pi, np.pi, (152, 24)).astype(np.float32)
    arrays = *rng.standard_normal((3, 2, 152, 3, 64)).astype(np.float16), Rotary(np.cos(angles), np.sin(angles))
    both = [
        functools.partial(fn, length=149, epsilon=1e-5, target=target)
        for fn, target in ((by_kernel, Target.of(device)), (by_reference, Target("gpu")))  # The second spares cuDNN.
    ]
    self_check.compare("rotary attention", *self_check.results(both, arrays, device))
