"""Decides whether Triton kernels that only some models need may run, and checks them before their own first use."""

import functools
import importlib

from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.table import back_end_for
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.fallback import guard, optional


def may_run(name: str, module: str, target: Target, dtype: DTypeLike, implementation: str | None) -> bool:
    """Returns whether the back end uses Triton, and `module` imports and is tested here or passes its `trial`."""
    if back_end_for(target, dtype, implementation) not in (HOPPER, TRITON):
        return False
    with optional(TRITON.name):
        self_check.require_usable(TRITON, target, dtype, by_method=True)
        with optional(name), guard(name, target, "its check against XLA"):
            importlib.import_module(module)
            if not TRITON.is_tested(target):
                _check(name, module, target)
            return True
    return False


@functools.cache
def _check(name: str, module: str, target: Target) -> None:
    self_check.run_trials(
        name, target, [functools.partial(importlib.import_module(module).trial, target)], afresh=False
    )
