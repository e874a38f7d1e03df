"""What a kernel may know of the device, and how an op picks its back end."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")

_ARCHITECTURES = (
    ((10, 0), "Blackwell"),
    ((9, 0), "Hopper"),
    ((8, 9), "Ada"),
    ((8, 0), "Ampere"),
    ((7, 5), "Turing"),
    ((0,), "Volta or older"),
)
"""The first compute capability of each."""


class Declined(NotImplementedError):
    """A back end cannot do this job. Raised while tracing, with the reason."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a program is traced for."""

    platform: str
    """"cpu", "gpu" or "tpu"."""
    capability: tuple[int, ...] = ()
    """CUDA compute capability; empty on other devices."""
    cores: int = 1
    """Streaming multiprocessors of a GPU."""
    generation: str = ""
    """Of a TPU, such as "v5e" or "v6e"."""

    @classmethod
    def of(cls, device: Any) -> "Target":
        """For a device, or a mesh's abstract one."""
        if device.platform == "tpu":
            return cls("tpu", generation=device.device_kind.removeprefix("TPU").replace(" lite", "e").strip())
        capability = str(getattr(device, "compute_capability", ""))
        if device.platform != "gpu" or not capability.replace(".", "").isdigit():
            return cls(device.platform)
        return cls("gpu", tuple(int(part) for part in capability.split(".")), device.core_count)

    @property
    def architecture(self) -> str:
        """Of an NVIDIA GPU, such as "Hopper"; empty on other devices."""
        return next((name for first, name in _ARCHITECTURES if self.capability >= first), "")

    @property
    def fast_dtype(self) -> str:
        """Half precision on an accelerator: bfloat16, which cannot overflow, except on GPUs too old to have it."""
        if self.platform == "cpu":
            return "float32"
        return "float16" if () < self.capability < (8, 0) else "bfloat16"

    def __str__(self) -> str:
        if self.capability:
            return f"a GPU of compute capability {'.'.join(map(str, self.capability))} ({self.architecture})"
        return f"a {self.platform.upper()} {self.generation}".strip()


def default_target() -> Target:
    """The device on which JAX would run a program whose inputs are not committed to one."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Target.of(device)


def require_mosaic_gpu(target: Target) -> None:
    """Declines unless the Mosaic GPU kernels can run."""
    if target.architecture != "Hopper":
        raise Declined(f"needs a Hopper GPU (H100, H200), not {target}")
    if jax.__version_info__ < (0, 11, 2):
        raise Declined(f"needs JAX 0.11.2 or later, not {jax.__version__}")


def require_triton(target: Target, dtype: DTypeLike) -> None:
    """Declines unless the Triton kernels can run."""
    if target.capability < (7, 5):
        raise Declined(f"needs an NVIDIA GPU of compute capability 7.5 or later, not {target}")
    if not all(map(importlib.util.find_spec, ("triton", "jax_triton"))):
        raise Declined("needs Triton and jax-triton, which jaxvae's `cuda` and `cuda12` extras bring")
    dtypes = sorted({"float32", "float16", target.fast_dtype})
    if jnp.dtype(dtype).name not in dtypes:
        raise Declined(f"takes {' or '.join(dtypes)} on {target}, not {jnp.dtype(dtype)}")


def select(op: str, back_ends: Mapping[str, Callable[[], T]], implementation: str | None) -> T:
    """The result of the named back end, or of the first that does not decline."""
    if implementation is not None and implementation not in back_ends:
        raise ValueError(f"implementation={implementation!r} is unknown for {op}; choose one of {list(back_ends)}.")
    reasons = []
    for name in back_ends if implementation is None else [implementation]:
        try:
            return back_ends[name]()
        except Declined as reason:
            reasons.append(f"{name!r} {reason}")
    raise ValueError(
        f"Cannot run {op}: implementation {'; '.join(reasons)}. Leave `implementation` out to get one that applies."
    )
