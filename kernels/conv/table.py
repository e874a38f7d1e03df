"""The convolution's back ends, and the choice among them."""

import functools

from jax.typing import DTypeLike

from jaxvae.kernels.conv import backward, trust
from jaxvae.kernels.conv.back_end import BackEnd, Choice
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.reference import REFERENCE
from jaxvae.kernels.conv.tpu import TPU
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.conv.xla import XLA
from jaxvae.kernels.dispatch import Target, select

BACK_ENDS: tuple[BackEnd, ...] = (HOPPER, TRITON, TPU, XLA, REFERENCE)
"""In order of preference."""


def back_end_for(target: Target, dtype: DTypeLike, implementation: str | None = None) -> BackEnd:
    """The named back end, or the first that applies. A named one that does not apply raises, with its reason."""

    def checked(back_end: BackEnd) -> BackEnd:
        back_end.require(target, dtype)
        trust.require(back_end, target)
        return back_end

    offered = [back_end for back_end in BACK_ENDS if implementation is not None or back_end.is_default(target, dtype)]
    entries = {back_end.name: functools.partial(checked, back_end) for back_end in offered}
    return select("the convolution", entries, implementation)


def choose(problem: Problem, implementation: str | None = None) -> Choice:
    """That back end's method for `problem`, or XLA's for a geometry that it leaves out."""
    # A half-precision model may keep a projection in float32, which is no reason to refuse it the kernels.
    dtype = problem.dtype if problem.is_dense_3x3 or problem.is_half else problem.target.fast_dtype
    back_end = back_end_for(problem.target, dtype, implementation)
    method, gradient = back_end.plan(problem), backward.plan(back_end, problem)
    return Choice(XLA, XLA.plan(problem), gradient) if method is None else Choice(back_end, method, gradient)
