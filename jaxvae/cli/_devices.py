"""From `--mesh`, `--devices` and `--dtype` to devices."""

import math
import os
import re
from contextlib import suppress
from typing import Any

import jax

from jaxvae.parallel.mesh import DIMENSIONS

MAX_CPU_DEVICES = 256


def parse_mesh(text: str) -> dict[str, int]:
    """Reads `height=2,width=2`."""
    axes = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*([a-z]+)\s*=\s*([1-9][0-9]{0,5})\s*", part)
        if match is None or match[1] not in DIMENSIONS or match[1] in axes:
            raise ValueError(
                f"--mesh {text} is not valid; write auto, or a count for any of {', '.join(DIMENSIONS)}, each once, "
                "like height=2,width=2"
            )
        axes[match[1]] = int(match[2])
    return axes


def find_devices(count: int | None, backend: str | None = None) -> list[Any]:
    """`count` devices, or all there are. A CPU is divided into as many as are asked for."""
    if count is not None and 1 < count <= MAX_CPU_DEVICES:
        with suppress(RuntimeError):  # JAX has started already, and has the devices that it has.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices(backend)
    if count is not None and count > len(devices):
        platform = devices[0].platform
        way_out = "ask for fewer" + ("" if platform == "cpu" else ", or set JAX_PLATFORMS=cpu to try it on the CPU")
        raise ValueError(f"the mesh needs {count} devices, but there are {len(devices)} {platform.upper()}; {way_out}")
    return devices[:count]


def requested(mesh: str | None, count: int | None) -> tuple[dict[str, int] | None, list[Any]]:
    """The axes that the options name, or None if they are to be chosen, and the devices for them."""
    if mesh == "auto" or (mesh is None and count is not None):
        return None, find_devices(count)
    axes = {} if mesh is None else parse_mesh(mesh)
    if count not in (None, math.prod(axes.values())):
        raise ValueError(f"--mesh {mesh} takes {math.prod(axes.values())} devices, not {count}; drop --devices")
    return axes, find_devices(math.prod(axes.values()))


def capacity(devices: list[Any]) -> int | None:
    """The bytes that each of `devices` can hold, if that is known. CPU devices share the host's memory."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
