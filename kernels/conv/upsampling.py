"""Folds nearest 2x upsampling into the 3x3 kernel that follows it.

Of the three upsampled rows under the kernel, two are always the same row, so their taps add up::

    even output rows:  k0 | k1 + k2     on rows  i-1 | i
    odd output rows:   k0 + k1 | k2     on rows  i   | i+1

Columns do likewise, which leaves four 2x2 kernels and 2.25 times fewer multiplications.
"""

import jax
import jax.numpy as jnp


def fold_kernel(kernel: jax.Array) -> jax.Array:
    """Turns (t, 3, 3, in, out) into (t, 2, 2, in, row parity, column parity, out), in float32 or wider."""

    def fold(k: jax.Array, axis: int) -> list[jax.Array]:
        first, middle, last = jnp.unstack(k, axis=axis)
        return [jnp.stack([first, middle + last], axis), jnp.stack([first + middle, last], axis)]

    kernel = kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32))
    return jnp.stack([jnp.stack(fold(rows, 2), -2) for rows in fold(kernel, 1)], -3)


def interleave(y: jax.Array) -> jax.Array:
    """Turns the four kernels' results, (batch, time, h + 1, w + 1, 4 * out), into (batch, time, 2h, 2w, out)."""
    batch, frames, height, width = y.shape[0], y.shape[1], y.shape[2] - 1, y.shape[3] - 1
    y = y.reshape(*y.shape[:4], 2, 2, -1)
    rows = [jnp.stack([y[:, :, a : a + height, b : b + width, a, b] for b in (0, 1)], 4) for a in (0, 1)]
    return jnp.stack(rows, 3).reshape(batch, frames, 2 * height, 2 * width, -1)
