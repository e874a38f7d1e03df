"""Chooses between the kernels for long attention and XLA's attention, whose derivatives serve both."""

import functools

import jax
import numpy as np

from jaxvae.compilation.autodiff import opaque, with_gradient_of
from jaxvae.compilation.target import Target
from jaxvae.kernels.attention import attention
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.table import LONG_ATTENTION

_KEYS = range(2**13 + 1, 2**16 + 1)
"""Fewer keys do not repay compiling the kernels. With more, the queries that fill a GPU would take too much memory."""
_LEAST_RESULTS = 2**21
"""A result with fewer elements leaves most of a large GPU idle in the second kernel."""
_CHANNEL_MULTIPLE = 128


def long_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array | None, target: Target, implementation: str | None
) -> jax.Array:
    """Does `attention`, in Triton where that is quicker. Any frame numbers must be in ascending order."""
    if not (_suits(q, k, v) and LONG_ATTENTION.is_usable(target, q.dtype, implementation)):
        return attention(q, k, v, *rest)
    from jaxvae.kernels.long_attention import triton  # Triton takes a while to import.

    return with_gradient_of(attention, opaque(functools.partial(triton.attend, target)), q, k, v, *rest)


def _suits(q: jax.Array, k: jax.Array, v: jax.Array) -> bool:
    (batch, queries, channels), keys = q.shape, k.shape[1]
    is_half = q.dtype.itemsize == 2 and q.dtype == k.dtype == v.dtype
    fits = channels % _CHANNEL_MULTIPLE == 0 and batch > 0 and keys * channels < 2**31
    return is_half and fits and keys in _KEYS and queries * channels >= _LEAST_RESULTS


def trial(device: jax.Device) -> None:
    from jaxvae.kernels.long_attention import triton

    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 128)).astype(np.float16)
    frames = np.arange(300, dtype=np.int32) // 100
    both = functools.partial(triton.attend, Target.of(device)), attention
    self_check.compare("long attention", *self_check.results(both, (4 * q, k, v, frames, frames), device))
