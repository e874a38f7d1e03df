"""Turns a command's options into devices, and a model that is ready for one clip and fits in memory."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax

from jaxvae.cli._options import LoadOptions, RunOptions
from jaxvae.cli._runner import ClipRunner
from jaxvae.models import VAE
from jaxvae.parallel.mesh import DIMENSIONS, Placement
from jaxvae.planning import DoesNotFit, Plan, choose_axes, format_bytes, make_mesh, parse_bytes, plan
from jaxvae.runtime.options import Direction
from jaxvae.video import Clip

MAX_CPU_DEVICES = 256
DIRECTIONS: tuple[Direction, ...] = ("encode", "decode")

# More than any model takes for each pixel of a step. What fits even at this rate is not planned, to save compiling.
_BYTES_PER_PIXEL_AT_MOST = 8192


class LoadedModel(NamedTuple):
    """A model, and the devices for it. `axes` is None if the mesh is to be chosen for the clip.

    Its weights are shapes until the first call of `read_weights`, so that programs can be compiled while they are read.
    """

    vae: VAE
    axes: dict[str, int] | None
    devices: list[jax.Device]
    read_weights: Callable[[], None]


def load_model(model: str, loading: LoadOptions, running: RunOptions) -> LoadedModel:
    if running.memory is not None:
        parse_bytes(running.memory)  # Every option is checked before a download starts.
    axes, devices = requested_devices(running.mesh, running.devices)
    dtype = running.dtype or "auto"
    vae, read_weights = loading.load_later(model, dtype=dtype, precision=running.precision)
    return LoadedModel(vae, axes, devices, read_weights)


def join_job(**options: Any) -> None:
    """Joins a `jax.distributed` job, unless the caller of `main` has done that."""
    if jax.distributed.is_initialized():
        return
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"--distributed could not join a job ({error}). On one machine, drop it; on a cluster that JAX does not "
            "detect, call jax.distributed.initialize(...) first, and then jaxvae.cli.main([...])"
        ) from error


def check_axes(vae: VAE, axes: Mapping[str, int]) -> None:
    """Refuses to split a dimension that one clip does not have for this model."""
    absent = "time" if vae.is_framewise else "batch"
    if axes.get(absent, 1) > 1:
        reason = "takes frames singly, so use batch" if absent == "time" else "takes one clip, so use time"
        raise ValueError(f"--mesh cannot split {absent} here: {vae.family} {reason}, height or width")


def make_runner(loaded: LoadedModel, running: RunOptions, frames: int, clip: Clip) -> ClipRunner:
    """Places the model on a mesh that suits the clip."""
    vae, axes, devices, read_weights = loaded
    if axes is None:
        height, width = (math.ceil(side / vae.space_ratio) for side in (clip.height, clip.width))
        axes = choose_axes(frames if vae.is_framewise else 1, height, width, len(devices))
    check_axes(vae, axes)
    mesh = make_mesh(axes, devices)
    if mesh is not None:
        read_weights()
        vae = Placement.find(mesh, None, vae).replicate(vae)
    return ClipRunner(vae, read_weights, frames, clip, mesh, dict.fromkeys(DIRECTIONS, running.chunk), running)


def plan_run(runner: ClipRunner, direction: Direction, budget: int | None = None, *, whole: bool = False) -> Plan:
    """Returns the cost of the runner's calls, or of one `whole` call, with any open chunk chosen from `budget`."""
    mode = "whole" if whole else runner.mode(direction)
    planned = functools.partial(plan, runner.vae, direction=direction, memory=budget, tiles=runner.tiles)
    if mode != "frame by frame":
        return planned(runner.pixel_shape(), stream=mode == "streamed", **runner.options(direction))
    frames, at_once = runner.frames, runner.frames_per_call(direction)
    one = planned(runner.pixel_shape(at_once), **runner.options(direction) | {"chunk": None})
    return dataclasses.replace(
        one,
        chunk=runner.chunks[direction],
        input_shape=(frames, *one.input_shape[1:]),
        output_shape=(frames, *one.output_shape[1:]),
        exchanged_bytes=one.exchanged_bytes * math.ceil(frames / at_once),
    )


def plan_within(runner: ClipRunner, directions: Sequence[Direction], budget: int) -> list[Plan]:
    """Returns plans that fit `budget`. Streams that run together each leave room for the other's state."""
    states = {d: plan_run(runner, d).state_bytes for d in directions} if len(directions) > 1 else {}
    plans = []
    for direction in directions:
        others = sum(size for name, size in states.items() if name != direction)
        try:
            plans.append(plan_run(runner, direction, budget - others))
        except DoesNotFit as error:
            raise ValueError(
                f"to {direction} this takes {format_bytes(error.smallest.memory_bytes + others)} on each device, and "
                f"there is room for {format_bytes(budget)}. {runner.call(direction).memory_advice(as_flags=True)}"
            ) from None
    return plans


def fit_in_memory(runner: ClipRunner, directions: Sequence[Direction], memory: str | None) -> ClipRunner:
    """Chooses chunks from `--memory`. Without it, refuses at once what could only fail slowly.

    That is a whole clip, which is read first, and work on the CPU, where the system kills a greedy process.
    """
    if memory is not None:
        plans = plan_within(runner, directions, parse_bytes(memory))
        return dataclasses.replace(runner, chunks=runner.chunks | {plan.direction: plan.chunk for plan in plans})
    devices = list(runner.mesh.devices.flat) if runner.mesh else jax.devices()[:1]
    room = capacity(devices)
    for direction in directions:
        is_whole, chunk = runner.mode(direction) == "whole", runner.chunks[direction] or 1
        frames = runner.frames if is_whole else min(chunk * runner.vae.time_ratio, runner.frames)
        at_most = _BYTES_PER_PIXEL_AT_MOST * frames * runner.clip.height * runner.clip.width // len(devices)
        if room is not None and at_most > room and (is_whole or devices[0].platform == "cpu"):
            plan_within(dataclasses.replace(runner, chunks={direction: chunk}), [direction], room)
    return runner


@contextmanager
def explaining_memory_errors(runner: ClipRunner, directions: Sequence[Direction]) -> Iterator[None]:
    """Turns running out of memory, on the host or a device, into a MemoryError that says what to change."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(f"out of memory. {runner.call(directions[-1]).memory_advice(as_flags=True)}") from error


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def parse_mesh(text: str) -> dict[str, int]:
    """Reads a mesh's axes, such as `height=2,width=2`."""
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


def find_devices(count: int | None, backend: str | None = None) -> list[jax.Device]:
    """Returns `count` devices, or all there are. A CPU is divided into as many as are asked for."""
    if count is not None and 1 < count <= MAX_CPU_DEVICES:
        with suppress(RuntimeError):  # JAX has started already, and has the devices that it has.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices(backend)
    if count is not None and count > len(devices):
        platform = devices[0].platform
        way_out = "ask for fewer" + ("" if platform == "cpu" else ", or set JAX_PLATFORMS=cpu to try it on the CPU")
        raise ValueError(f"the mesh needs {count} devices, but there are {len(devices)} {platform.upper()}; {way_out}")
    return devices[:count]


def requested_devices(mesh: str | None, count: int | None) -> tuple[dict[str, int] | None, list[jax.Device]]:
    """Returns the axes that the options name, or None if they are to be chosen, and the devices for them."""
    if mesh == "auto" or (mesh is None and count is not None):
        return None, find_devices(count)
    axes = {} if mesh is None else parse_mesh(mesh)
    if count not in (None, math.prod(axes.values())):
        raise ValueError(f"--mesh {mesh} takes {math.prod(axes.values())} devices, not {count}; drop --devices")
    return axes, find_devices(math.prod(axes.values()))


def capacity(devices: list[jax.Device]) -> int | None:
    """Returns the bytes that each of `devices` can hold, if that is known. CPU devices share the host's memory."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
