"""Decides whether a transformer's kernel runs, by the convolution's back end and a check before first use."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import BackEnd, back_end_for, self_check
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.fallback import guard, optional


class Kernel(NamedTuple):
    """A kernel that runs under its own back end, and under Hopper's, which borrows Triton's kernels."""

    name: str
    back_end: BackEnd
    module: str
    """The module that holds it, which takes a while to import."""
    trial: Callable[[jax.Device], None]
    """Raises an error unless it agrees with its reference on a small problem."""

    def is_usable(self, target: Target, dtype: DTypeLike, implementation: str | None) -> bool:
        """Returns whether the kernel may run, and warns once if it is broken."""
        if back_end_for(target, dtype, implementation) not in (self.back_end, HOPPER):
            return False
        with optional(self.back_end.name):
            self_check.require_usable(self.back_end, target, dtype, by_method=True)  # It has a trial of its own.
            with optional(self.name), guard(self.name, target, "its check against XLA"):
                _check(self, target)
                return True
        return False


@functools.cache
def _check(kernel: Kernel, target: Target) -> None:
    importlib.import_module(kernel.module)
    if not kernel.back_end.is_tested(target):
        self_check.run_trials(kernel.name, target, [kernel.trial], afresh=False)
