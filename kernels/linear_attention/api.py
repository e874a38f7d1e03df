"""Chooses between linear attention's kernels and its reference, whose derivatives serve both."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvae.compilation.autodiff import opaque, with_gradient_of
from jaxvae.compilation.target import MAX_GRID, Target
from jaxvae.kernels.linear_attention import reference
from jaxvae.kernels.linear_attention.reference import Scale, Summary
from jaxvae.kernels.table import LINEAR_ATTENTION

_HEAD_WIDTH = 32
"""The width of the heads that the kernels are tested for, which is that of every published model."""


@dataclasses.dataclass(frozen=True)
class LinearAttention:
    """One device's share of the attention. Positions that hold zeros add nothing to a summary."""

    head_width: int
    target: Target | None = None
    """The GPU on which the kernels run, or None for the reference."""

    @classmethod
    def of(
        cls, x: jax.Array, head_width: int, target: Target, implementation: str | None, *, scaled: bool = False
    ) -> "LinearAttention":
        """Takes the kernels in half precision from the A100 on, where Triton uses tensor cores.

        A `scaled` float16 model has float32 activations, which they multiply in TensorFloat-32.
        """
        dtype = jnp.dtype(jnp.float16) if scaled else x.dtype
        fits = math.prod(x.shape[2:]) < 2**30 and math.prod(x.shape[:2]) <= MAX_GRID
        suits = head_width == _HEAD_WIDTH and dtype.itemsize == 2 and fits
        runs = suits and LINEAR_ATTENTION.is_usable(target, dtype, implementation)
        return cls(head_width, target if runs else None)

    def summarize(self, scale: Scale) -> Summary:
        return self._run("summarize", scale)

    def attend(self, scales: Sequence[Scale], summaries: Sequence[Summary]) -> jax.Array:
        """Returns the results of all scales' heads, side by side in the channels."""
        return self._run("attend", scales, summaries)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _run(self, step: str, *arrays: PyTree) -> jax.Array:
        plain = functools.partial(getattr(reference, step), self.head_width)
        if self.target is None:
            return plain(*arrays)
        from jaxvae.kernels.linear_attention import triton  # Triton takes a while to import.

        kernel = functools.partial(getattr(triton, step), self.target, self.head_width)
        return with_gradient_of(plain, opaque(kernel), *arrays)
