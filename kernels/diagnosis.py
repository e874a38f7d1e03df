"""Finds out which of the convolution's back ends work on a device, and why the others do not."""

from typing import Literal, NamedTuple

from jax.typing import DTypeLike

from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import backward, self_check, table
from jaxvae.kernels.conv.back_end import BackEnd
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.fallback import Declined, Unusable
from jaxvae.kernels.table import KERNELS


class Verdict(NamedTuple):
    """Says whether one back end can run one dtype on one device."""

    name: str
    status: Literal["default", "usable", "declined", "broken"]
    detail: str


def diagnose(target: Target, dtype: DTypeLike) -> list[Verdict]:
    """Returns a verdict on each back end in order of preference, after running its check even on a tested set-up."""
    verdicts: list[Verdict] = []
    for back_end in table.BACK_ENDS:
        try:
            self_check.require_usable(back_end, target, dtype, always_check=True)
            for kernel in KERNELS:
                if kernel.back_end is back_end and kernel.suits(target):
                    kernel.require_right(target, always_check=True)
            detail = _check_backward_pass(back_end, target, dtype)
        except Declined as reason:
            verdicts.append(
                Verdict(back_end.name, "broken" if isinstance(reason, Unusable) else "declined", str(reason))
            )
            continue
        if not back_end.is_default(target, dtype):
            verdicts.append(Verdict(back_end.name, "usable", f"runs here only when it is named; {detail}"))
        else:
            is_first = all(verdict.status != "default" for verdict in verdicts)
            verdicts.append(Verdict(back_end.name, "default" if is_first else "usable", detail))
    return verdicts


def _check_backward_pass(back_end: BackEnd, target: Target, dtype: DTypeLike) -> str:
    """Checks the back end's kernels for gradients, if it has any, and returns words for all that has been checked."""
    if not back_end.trials(target):
        return "needs no check"
    kernels = backward.plan(back_end, Problem((1, 1, 8, 8), (3, 3, 3, 8, 8), dtype, target))
    if kernels is None:
        return "passed its check against XLA"
    backward.require_usable(back_end, target, always_check=True)
    return "passed its check against XLA, gradients included"
