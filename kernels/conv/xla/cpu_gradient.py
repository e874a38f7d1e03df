"""A derivative for the 2-D convolution that is fast inside a loop on a CPU.

XLA's CPU compiler brings convolutions into the layout of its fast routine only outside loops. The transposed ones of
a backward pass over chunks miss it and run some thirty times slower. Matrix products have no such problem.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.conv.problem import Problem

Convolution = Callable[[jax.Array, jax.Array], jax.Array]


def pays(problem: Problem) -> bool:
    """With few channels the slow routine takes less time than the longer program takes to compile."""
    return problem.target.platform == "cpu" and problem.groups == 1 and problem.in_channels * problem.out_channels > 256


def differentiated_as_product(conv: Convolution, problem: Problem) -> Convolution:
    """`conv(images, kernel)`, with derivatives taken of the same thing written as patches times a matrix."""

    @jax.checkpoint
    def as_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), *problem.padding[1:], (0, 0)))
        for axis in (2, 1):
            taps, step, stride = kernel.shape[axis - 1], problem.dilation[axis], problem.strides[axis]
            length = x.shape[axis] - (taps - 1) * step
            starts = range(0, taps * step, step)
            x = jnp.concatenate([lax.slice_in_dim(x, i, i + length, stride, axis) for i in starts], 3)
        return jnp.dot(x, kernel.reshape(-1, kernel.shape[3]), precision=problem.precision)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        return op(*primals), jax.jvp(as_product, primals, tangents)[1]

    op: Any = jax.custom_jvp(conv)
    op.defjvp(derivative)
    return op
