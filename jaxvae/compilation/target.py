"""Describes the device that a program is traced for."""

import dataclasses
from typing import Any

import jax

_ARCHITECTURES = (
    ((10, 0), "Blackwell"),
    ((9, 0), "Hopper"),
    ((8, 9), "Ada"),
    ((8, 0), "Ampere"),
    ((7, 5), "Turing"),
    ((0,), "Volta or older"),
)
"""The first compute capability of each."""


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
