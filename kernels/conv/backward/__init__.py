"""Kernels for the convolution's backward pass: the problems that they take, and their check before first use."""

import dataclasses
import functools
import importlib
import math

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvae.compilation.target import MAX_GRID, Target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.conv.back_end import BackEnd, Choice
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights
from jaxvae.kernels.conv.triton import MAX_CHANNELS, TRITON
from jaxvae.kernels.conv.xla import XLA, XlaDirect
from jaxvae.kernels.fallback import Declined, guard, optional
from jaxvae.kernels.norm import Norm

_NAME = "backward"
_LARGE = 2**35
"""The multiplications from which a layer gains more by faster kernels of its own than compiling them costs."""


@dataclasses.dataclass(frozen=True)
class BackwardKernels:
    """One problem's backward pass. It imports, checks and traces nothing until a gradient is taken."""

    problem: Problem
    back_end: BackEnd
    is_large: bool

    @property
    def modules(self) -> tuple[str, ...]:
        return self.back_end.modules

    def residuals(self, results: Result) -> Video | None:
        return None if results.activated is None else results.raw

    def is_usable(self) -> bool:
        with optional(TRITON.name):
            self_check.require_usable(TRITON, self.problem.target, self.problem.dtype)
            with optional(_NAME):
                require_usable(self.back_end, self.problem.target)
                return True
        return False

    def __call__(self, args: PyTree, kept: Video | None, cotangents: Result, wanted: PyTree) -> PyTree:
        from jaxvae.kernels.conv.backward.gradient import Gradient  # Triton takes a while to import.

        return Gradient(self.problem, self.back_end, self.is_large)(args, kept, cotangents, wanted)


def plan(back_end: BackEnd, problem: Problem) -> BackwardKernels | None:
    """Returns the backward kernels under a back end, also for what it leaves to XLA, or None for JAX's gradient."""
    if back_end not in (HOPPER, TRITON) or not _covers(problem):
        return None
    try:
        TRITON.require(problem.target, problem.dtype)
    except Declined:
        return None
    return BackwardKernels(problem, back_end, math.prod(problem.positions) * math.prod(problem.kernel_shape) >= _LARGE)


def _covers(problem: Problem) -> bool:
    is_plain = problem.dilation == (1, 1, 1) and problem.groups == 1 and set(problem.strides) <= {1, 2}
    has_matrix_units = problem.is_half and problem.target.capability >= (8, 0)  # Triton does not use older GPUs'.
    channels, (batch, frames, *sides) = max(problem.in_channels, problem.out_channels), problem.out_positions
    # The kernels count the elements under all time taps in 32 bits.
    windows = zip(sides, problem.strides[1:], problem.taps[1:], strict=True)
    reach = problem.taps[0] * math.prod(size * stride + taps for size, stride, taps in windows) * (channels + 7)
    fits = channels <= MAX_CHANNELS and max(reach, 2 * math.prod(problem.kernel_shape)) < 2**31
    return is_plain and has_matrix_units and fits and batch * (2 * frames + problem.taps[0]) <= MAX_GRID


def require_usable(back_end: BackEnd, target: Target, *, always_check: bool = False) -> None:
    """Raises `Unusable` unless the backward kernels import, and are either tested here or pass their check."""
    with guard(_NAME, target, "the check of its gradients"):
        importlib.import_module("jaxvae.kernels.conv.backward.gradient")
        if always_check or not back_end.is_tested(target):
            name = f"gradients of {back_end.name}"
            self_check.require_passed(name, target, lambda: _trials(back_end, target), always_check)


def _trials(back_end: BackEnd, target: Target) -> list[self_check.Trial]:
    """Returns trials that compare every kernel of the backward pass with JAX's own gradient on a small problem."""
    half = jnp.dtype(jnp.float16)
    trials = [
        BackwardKernels(Problem((1, 4, 12, 20), (3, 3, 3, width, width), half, target, norm=Norm()), back_end, is_large)
        for width, is_large in ((96, True), (128, False))
    ]
    return [functools.partial(_try, kernels) for kernels in trials]


def _try(kernels: BackwardKernels, device: jax.Device) -> None:
    problem = kernels.problem

    def both(operands: Operands, weights: Weights) -> PyTree:
        results, pull_back = jax.vjp(Choice(XLA, XlaDirect(problem)).solve, operands, weights)
        wanted = jax.tree.map(lambda _: True, (operands, weights, None))
        return kernels((operands, weights, None), None, results, wanted)[:2], pull_back(results)

    ((actual, expected),) = self_check.results([both], self_check.random_arrays(problem), device)
    for part, name in (0, "x"), (0, "history"), (1, "kernel"), (1, "gain"):
        what = f"the gradient of the {name} for a convolution of {problem.kernel_shape}"
        self_check.compare(what, getattr(actual[part], name), getattr(expected[part], name))
