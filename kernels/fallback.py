"""Chooses among an operation's back ends, and falls back to the next when one declines or is broken."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from jaxvae.compilation import versions
from jaxvae.compilation.target import Target

T = TypeVar("T")

_faults: dict[tuple[str, Target], str] = {}
_warned: set[tuple[str, str]] = set()


class Declined(NotImplementedError):
    """A back end does not apply to this device or problem. The message reads on from the back end's name."""


class Unusable(Declined):
    """A back end applies, but cannot run with the packages that are installed. The message ends with the remedy."""


def select(op: str, back_ends: Mapping[str, Callable[[], T]], implementation: str | None) -> T:
    """Returns the result of the named back end, or else of the first that does not decline."""
    if implementation is not None:
        if implementation not in back_ends:
            raise ValueError(f"implementation={implementation!r} is unknown for {op}; choose one of {list(back_ends)}.")
        try:
            return back_ends[implementation]()
        except Declined as reason:
            raise ValueError(
                f"Cannot run {op}: implementation {implementation!r} {str(reason).rstrip('.')}. "
                "Leave `implementation` out to get one that applies."
            ) from reason.__cause__
    for name, back_end in back_ends.items():
        with optional(name):
            return back_end()
    raise ValueError(f"Cannot run {op}: none of {list(back_ends)} applies. Run `jaxvae doctor` for their reasons.")


@contextlib.contextmanager
def optional(name: str) -> Iterator[None]:
    """Leaves the block if the back end `name` declines in it, and warns once if it is unusable."""
    try:
        yield
    except Unusable as reason:
        if (name, str(reason)) not in _warned:
            _warned.add((name, str(reason)))
            message = f"jaxvae's {name!r} back end is not used, so results stay right but take longer. It {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    except Declined:
        pass


@contextlib.contextmanager
def guard(name: str, target: Target, activity: str) -> Iterator[None]:
    """Turns any error in the block into `Unusable`, which holds for that back end from then on.

    `activity` says what the block does, to follow the word "failed": for example "to import".
    """
    if (name, target) in _faults:
        raise Unusable(_faults[name, target])
    try:
        yield
    except (Declined, Warning):
        raise
    except Exception as error:
        packages = ("triton", "jax-triton") if target.platform == "gpu" else ()
        fault = f"failed {activity} on {target}, with {type(error).__name__}: {str(error).strip().rstrip('.')}."
        _faults[name, target] = f"{fault} {versions.remedy(target.platform, *packages)}"
        raise Unusable(_faults[name, target]) from error


def has_faults() -> bool:
    """Returns whether any back end has failed so far."""
    return bool(_faults)
