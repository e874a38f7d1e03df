"""Runs Hopper's direct kernel on float32, with the accuracy of TensorFloat-32 and twice its rate.

TensorFloat-32 rounds both operands to 10 bits, and so does float16. Powers of two make up for its narrower exponent:
each filter and each sample is scaled to the top of float16's range, where a value that is 2**-28 of the largest still
keeps all its bits. The sums are float32, and the kernel's epilogue scales them back and writes them unrounded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv.hopper.direct_kernel import DirectKernel
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import ConvShape
from jaxvae.kernels.conv.problem import Operands
from jaxvae.kernels.float16 import PEAK, peak, power_of_two

_LEAST = 2.0**-100
"""The smallest peak that is scaled all the way up, which keeps the factor and its inverse within float32."""


class Float32Kernel(DirectKernel):
    """The direct kernel for float32 operands, which applies the bias and the residual but no norm or activation."""

    def pack(self, kernel: jax.Array, bias: Any = None, next_gain: Any = None, gain: Any = None) -> Filters:
        scale = _scale(jnp.abs(kernel).max(range(5), keepdims=True))
        bound = None if gain is None else math.sqrt(len(gain)) * jnp.abs(gain.astype(jnp.float32)).max()
        return self.lay_out((kernel * scale).astype(jnp.float16), bias, 1 / scale)._replace(extra=bound)

    def __call__(self, operands: Operands, filters: Filters) -> tuple[jax.Array | None, jax.Array | None]:
        videos, bound = operands[:4], filters.extra
        scale = _scale(_largest(videos) if bound is None else jnp.full((len(operands.x), 1, 1, 1, 1), bound))
        halves = Operands(*jax.tree.map(lambda video: (video * scale).astype(jnp.float16), videos))
        bias, inverse = jnp.split(filters.vectors[None], 2, 2)
        vectors = jnp.concatenate(jnp.broadcast_arrays(bias, inverse / scale[..., 0]), 2)
        return super().__call__(halves._replace(residual=operands.residual), Filters(filters.kernel, vectors))


def kernel_for(conv: ConvShape) -> type[DirectKernel]:
    """Returns the form of the direct kernel that takes this convolution's dtype."""
    return Float32Kernel if conv.float32 else DirectKernel


def _largest(videos: Any) -> jax.Array:
    """Returns each sample's largest finite magnitude, so that a NaN or an infinity spoils only its neighbours."""
    return jnp.stack([peak(jnp.where(jnp.isfinite(video), video, 0)) for video in jax.tree.leaves(videos)]).max(0)


def _scale(largest: jax.Array) -> jax.Array:
    return power_of_two(PEAK, largest, _LEAST)
