"""The convolution's back ends, and the choice among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import backward, scaled, self_check
from jaxvae.kernels.conv.back_end import BackEnd, Choice
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.reference import REFERENCE
from jaxvae.kernels.conv.tpu import TPU
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.conv.xla import XLA, XlaDirect
from jaxvae.kernels.fallback import guard, select

T = TypeVar("T")

BACK_ENDS: tuple[BackEnd, ...] = (HOPPER, TRITON, TPU, XLA, REFERENCE)
"""The back ends, in order of preference."""


def back_end_for(target: Target, dtype: DTypeLike, implementation: str | None = None) -> BackEnd:
    """Returns the named back end, or the first that can be used. A named one that cannot raises, with its reason."""
    return _with_first_usable(lambda back_end: back_end, target, dtype, implementation)


def choose(problem: Problem, implementation: str | None = None) -> Choice:
    """Returns the method of the named or first usable back end, or XLA's for a geometry that it leaves out."""
    if problem.scales_to_float16 and scaled.reads_latents(problem):
        return Choice(XLA, XlaDirect(dataclasses.replace(problem, precision="highest")))
    if problem.scales_to_float16:
        half = choose(scaled.in_float16(problem), implementation)
        return Choice(half.back_end, scaled.Scaled(problem, half.method), reference=XlaDirect(problem))

    def plan(back_end: BackEnd) -> Choice:
        with guard(back_end.name, problem.target, "to load or plan its kernels"):
            method, gradient = back_end.plan(problem), backward.plan(back_end, problem)
        if method is None:
            return Choice(XLA, XLA.plan(problem), gradient)
        self_check.require_right(back_end, method)
        return Choice(back_end, method, gradient)

    # A half-precision model may keep a projection in float32, which is no reason to refuse it the kernels.
    dtype = problem.dtype if problem.is_dense_3x3 or problem.is_half else problem.target.fast_dtype
    return _with_first_usable(plan, problem.target, dtype, implementation)


def _with_first_usable(use: Callable[[BackEnd], T], target: Target, dtype: DTypeLike, implementation: str | None) -> T:
    def attempt(back_end: BackEnd) -> T:
        self_check.require_usable(back_end, target, dtype, by_method=back_end.serves_all_sizes)
        return use(back_end)

    offered = [back_end for back_end in BACK_ENDS if implementation is not None or back_end.is_default(target, dtype)]
    attempts = {back_end.name: functools.partial(attempt, back_end) for back_end in offered}
    return select("the convolution", attempts, implementation)
