"""Describes the device that a program is traced for."""

import dataclasses
import functools
from typing import Any

import jax

MAX_GRID = 2**16 - 1
"""The most programs along the second and third axes of a GPU's grid."""

_ARCHITECTURES = (
    ((10, 0), "Blackwell"),
    ((9, 0), "Hopper"),
    ((8, 9), "Ada"),
    ((8, 0), "Ampere"),
    ((7, 5), "Turing"),
    ((0,), "Volta or older"),
)
"""The first compute capability of each of NVIDIA's architectures."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a program is traced for."""

    platform: str
    """The kind of device: "cpu", "gpu" or "tpu"."""
    capability: tuple[int, ...] = ()
    """The CUDA compute capability, which is empty on other devices."""
    cores: int = 1
    """The number of a GPU's streaming multiprocessors."""
    generation: str = ""
    """A TPU's generation, such as "v5e" or "v6e"."""

    @classmethod
    @functools.cache
    def of(cls, device: Any) -> "Target":
        """Describes a device, or a mesh's abstract one."""
        if device.platform == "tpu":
            return cls("tpu", generation=device.device_kind.removeprefix("TPU").replace(" lite", "e").strip())
        capability = str(getattr(device, "compute_capability", ""))
        if device.platform != "gpu" or not capability.replace(".", "").isdigit():
            return cls(device.platform)
        return cls("gpu", tuple(int(part) for part in capability.split(".")), device.core_count)

    @property
    def architecture(self) -> str:
        """An NVIDIA GPU's architecture, such as "Hopper", or "" on other devices."""
        return next((name for first, name in _ARCHITECTURES if self.capability >= first), "")

    @property
    def fast_dtype(self) -> str:
        """The fastest dtype. On an accelerator that is bfloat16, which cannot overflow, or float16 on older GPUs."""
        if self.platform == "cpu":
            return "float32"
        return "float16" if () < self.capability < (8, 0) else "bfloat16"

    def __str__(self) -> str:
        if self.capability:
            return f"a GPU of compute capability {'.'.join(map(str, self.capability))} ({self.architecture})"
        return f"a {self.platform.upper()} {self.generation}".strip()


def default_target() -> Target:
    """Describes the device on which JAX would run a program whose inputs are not committed to one."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Target.of(device)
