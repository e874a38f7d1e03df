"""Chooses a method for a convolution, and runs it so that it can be differentiated and mapped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvae.kernels.autodiff import with_gradient_of
from jaxvae.kernels.conv import xla
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.conv.reference import Reference
from jaxvae.kernels.dispatch import Declined, Target, require_mosaic_gpu, select

IMPLEMENTATIONS = ("mosaic_gpu", "xla", "reference")


def choose(problem: Problem, implementation: str | None = None) -> Method:
    """The named back end's method, or the fastest that applies.

    The Hopper kernel is for dense 3x3 kernels with stride 1, which do nearly all of an autoencoder's work. Under its
    name, those run on it or raise, and other geometries go to XLA.
    """

    def mosaic_gpu() -> Method:
        _require_kernel(problem.target, problem.dtype)
        if not problem.is_dense or problem.taps[1:] != (3, 3) or problem.padding[0] != (0, 0):
            return xla.plan(problem)
        from jaxvae.kernels.conv import mosaic_gpu  # Pallas takes a while to import.

        return mosaic_gpu.plan(problem)

    back_ends = {"mosaic_gpu": mosaic_gpu, "xla": lambda: xla.plan(problem), "reference": lambda: Reference(problem)}
    return select("the convolution", back_ends, implementation)


def uses_kernel(target: Target, dtype: Any, implementation: str | None) -> bool:
    """Whether a model's 3x3 convolutions will run on the Hopper kernel."""
    try:
        _require_kernel(target, dtype)
    except Declined:
        return False
    return implementation in (None, "mosaic_gpu")


def _require_kernel(target: Target, dtype: Any) -> None:
    require_mosaic_gpu(target)
    if jnp.dtype(dtype).itemsize != 2:
        raise Declined(f"multiplies bfloat16 or float16, not {dtype}")


# Behind `jit`, the many layers of one shape share a trace, and a kernel is compiled once.
@functools.partial(jax.jit, static_argnums=0)
def pack(method: Method, weights: Weights) -> Any:
    return method.pack(weights if _is_plain_jax(method) else lax.stop_gradient(weights))


@functools.partial(jax.jit, static_argnums=0)
def run(method: Method, operands: Operands, weights: Weights, packed: Any) -> Result:
    """Runs `method` on `packed = pack(method, weights)`."""
    if _is_plain_jax(method):
        return method.run(operands, packed)
    kernel = jax.custom_batching.sequential_vmap(method.run)

    def in_xla(operands: Operands, weights: Weights, _: Any) -> Result:
        problem, twin = method.problem, xla.Direct(method.problem)
        raw, _, history = twin.run(operands, twin.pack(weights))
        activated = None if problem.next_norm is None or raw is None else problem.next_norm(raw, weights.next_gain)
        return Result(raw, activated, history)

    return with_gradient_of(in_xla, lambda operands, _, packed: kernel(operands, packed), operands, weights, packed)


def _is_plain_jax(method: Method) -> bool:
    return isinstance(method, Reference | xla.Direct | xla.Narrow | xla.Winograd)
