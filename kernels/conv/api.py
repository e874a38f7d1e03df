"""Chooses a method for a convolution."""

import functools
from typing import Any

import jax

from jaxvae.kernels._dispatch import select
from jaxvae.kernels.conv import xla
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.conv.reference import Reference

IMPLEMENTATIONS = ("mosaic_gpu", "xla", "reference")


def choose(problem: Problem, implementation: str | None = None) -> Method:
    """The named back end's method, or the fastest that applies."""
    back_ends = {"xla": lambda: xla.plan(problem), "reference": lambda: Reference(problem)}
    return select("the convolution", back_ends, implementation)


def pack(method: Method, weights: Weights) -> Any:
    return _pack(method, weights)


def run(method: Method, operands: Operands, weights: Weights, packed: Any) -> Result:
    """Runs `method` on `packed = pack(method, weights)`."""
    return _run(method, operands, packed)


# Behind `jit`, the many layers of one shape share a trace, and a kernel is compiled once.
@functools.partial(jax.jit, static_argnums=0)
def _pack(method: Method, weights: Weights) -> Any:
    return method.pack(weights)


@functools.partial(jax.jit, static_argnums=0)
def _run(method: Method, operands: Operands, packed: Any) -> Result:
    return method.run(operands, packed)
