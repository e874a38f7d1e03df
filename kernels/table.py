"""Lists the kernels that only some models need. Each follows the convolution's back end, and has a check of its own."""

import importlib
import pkgutil
from typing import NamedTuple

from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import BackEnd, back_end_for, self_check
from jaxvae.kernels.conv.hopper import HOPPER
from jaxvae.kernels.conv.triton import TRITON
from jaxvae.kernels.fallback import guard, optional


class Kernel(NamedTuple):
    """A kernel that runs under its own back end, and under Hopper's, which borrows Triton's kernels."""

    name: str
    back_end: BackEnd
    least_capability: tuple[int, int]
    module: str
    """The module of `jaxvae.kernels` that holds it, which takes a while to import."""
    checked_by: str
    """The module whose `trial(device)` raises an error unless the kernel agrees with its reference."""
    hopper_only: bool = False
    """Whether only Hopper's back end uses it, even if it is written in Triton."""

    def suits(self, target: Target) -> bool:
        return target.capability >= self.least_capability and (target.architecture == "Hopper" or not self.hopper_only)

    def is_usable(self, target: Target, dtype: DTypeLike, implementation: str | None) -> bool:
        """Returns whether the kernel may run, and warns once if it is broken."""
        users = (HOPPER,) if self.hopper_only else (self.back_end, HOPPER)
        if not self.suits(target) or back_end_for(target, dtype, implementation) not in users:
            return False
        with optional(self.back_end.name):
            self_check.require_usable(self.back_end, target, dtype, by_method=True)
            with optional(self.name):
                self.require_right(target)
                return True
        return False

    def require_right(self, target: Target, *, always_check: bool = False) -> None:
        """Raises `Unusable` unless the kernel imports, and is either tested here or passes its trial."""
        with guard(self.name, target, "its check against XLA"):
            importlib.import_module(f"jaxvae.kernels.{self.module}")
            if always_check or not self.back_end.is_tested(target):
                trial = f"jaxvae.kernels.{self.checked_by}:trial"
                self_check.require_passed(self.name, target, lambda: [pkgutil.resolve_name(trial)], always_check)


# Triton uses tensor cores from compute capability 8.0 on.
DEPTHWISE = Kernel("depthwise", TRITON, (7, 5), "conv.triton.depthwise", "conv.triton.depthwise")
LINEAR_ATTENTION = Kernel("linear attention", TRITON, (8, 0), "linear_attention.triton", "linear_attention.triton")
# Its tiles are sized for Hopper, and it would add half to a first call on the `triton` back end.
LONG_ATTENTION = Kernel(
    "long attention", TRITON, (9, 0), "long_attention.triton", "long_attention.api", hopper_only=True
)
ROTARY_ATTENTION = Kernel("rotary attention", TRITON, (8, 0), "transformer.rotary_triton", "transformer.rotary")
GATED_PRODUCT = Kernel("gated product", HOPPER, (9, 0), "transformer.gated_hopper", "transformer.gated")
KERNELS = DEPTHWISE, LINEAR_ATTENTION, LONG_ATTENTION, ROTARY_ATTENTION, GATED_PRODUCT
