"""From a command's options to a model that is ready for one clip and fits in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from jaxvae.cli._devices import capacity, requested
from jaxvae.cli._options import Loading, Running
from jaxvae.cli._runner import Runner
from jaxvae.models import VAE
from jaxvae.parallel.mesh import Placement
from jaxvae.planning import DoesNotFit, Plan, choose_axes, format_bytes, make_mesh, parse_bytes, plan

DIRECTIONS = ("encode", "decode")

# More than any model takes for each pixel of a step. What fits even at this rate is not planned, to save compiling.
_BYTES_PER_PIXEL_AT_MOST = 8192


class Loaded(NamedTuple):
    """A model, and the devices for it. `axes` is None if the mesh is to be chosen for the clip.

    Its weights are shapes until the first call of `read_weights`, so that programs can be compiled while they are read.
    """

    vae: VAE
    axes: dict[str, int] | None
    devices: list[Any]
    read_weights: Callable[[], None]


def load_model(model: str, loading: Loading, running: Running) -> Loaded:
    if running.memory is not None:
        parse_bytes(running.memory)  # Every option is checked before a download starts.
    axes, devices = requested(running.mesh, running.devices)
    dtype = running.dtype or "auto"
    vae, read_weights = loading.load_later(model, dtype=dtype, precision=running.precision)
    return Loaded(vae, axes, devices, read_weights)


def make_runner(loaded: Loaded, running: Running, size: tuple[int, int, int]) -> Runner:
    """Places the model, for a clip of `size`: frames, height and width."""
    vae, axes, devices, read_weights = loaded
    if axes is None:
        height, width = (math.ceil(side / vae.space_ratio) for side in size[1:])
        axes = choose_axes(size[0] if vae.is_framewise else 1, height, width, len(devices))
    absent = "time" if vae.is_framewise else "batch"
    if axes.get(absent, 1) > 1:
        reason = "takes frames singly, so use batch" if absent == "time" else "takes one clip, so use time"
        raise ValueError(f"--mesh cannot split {absent} here: {vae.family} {reason}, height or width")
    mesh = make_mesh(axes, devices)
    if mesh is not None:
        read_weights()
        vae = Placement.find(mesh, None, vae).replicate(vae)
    shared: dict[str, Any] = {"implementation": running.implementation}
    options = {"encode": shared, "decode": {**shared, "timestep": running.timestep}}
    chunks: dict[str, int | None] = dict.fromkeys(DIRECTIONS, running.chunk)
    return Runner(vae, read_weights, size, mesh, chunks, options, running.tiles or None)


def plan_run(runner: Runner, direction: str, budget: int | None = None) -> Plan:
    """The cost of `runner.encode` or `runner.decode`, with a chunk chosen from `budget` if it has none."""
    options: dict[str, Any] = {
        "direction": direction,
        "mesh": runner.mesh,
        "memory": budget,
        "tiles": runner.tiles,
        **runner.options[direction],
    }
    mode, chunk = runner.mode(direction), runner.chunks[direction]
    if mode != "frame by frame":
        return plan(runner.vae, runner.pixel_shape(), stream=mode == "streamed", chunk=chunk, **options)
    frames, at_once = runner.size[0], runner.frames_per_call(direction)
    one = plan(runner.vae, runner.pixel_shape(at_once), **options)
    return dataclasses.replace(
        one,
        chunk=chunk,
        input_shape=(frames, *one.input_shape[1:]),
        output_shape=(frames, *one.output_shape[1:]),
        exchanged_bytes=one.exchanged_bytes * math.ceil(frames / at_once),
    )


def plan_within(runner: Runner, directions: Sequence[str], budget: int, *, together: bool = True) -> list[Plan]:
    """Plans that fit `budget`. Streams that run `together` each leave room for the other's state."""
    states = {d: plan_run(runner, d).state_bytes for d in directions} if together and len(directions) > 1 else {}
    plans = []
    for direction in directions:
        others = sum(size for name, size in states.items() if name != direction)
        try:
            plans.append(plan_run(runner, direction, budget - others))
        except DoesNotFit as error:
            raise ValueError(
                f"to {direction} this takes {format_bytes(error.smallest.memory_bytes + others)} on each device, and "
                f"there is room for {format_bytes(budget)}. {_ways_to_fit(runner, [direction])}"
            ) from None
    return plans


def fit_in_memory(runner: Runner, directions: Sequence[str], memory: str | None) -> Runner:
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
        frames = runner.size[0] if is_whole else min(chunk * runner.vae.time_ratio, runner.size[0])
        at_most = _BYTES_PER_PIXEL_AT_MOST * frames * math.prod(runner.size[1:]) // len(devices)
        if room is not None and at_most > room and (is_whole or devices[0].platform == "cpu"):
            plan_within(dataclasses.replace(runner, chunks={direction: chunk}), [direction], room)
    return runner


@contextmanager
def explaining_memory_errors(runner: Runner, directions: Sequence[str]) -> Iterator[None]:
    """Turns running out of memory, on the host or a device, into a MemoryError that says what to change."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        is_exhaustion = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
        if not (isinstance(error, MemoryError) or is_exhaustion):
            raise
        raise MemoryError(f"out of memory. {_ways_to_fit(runner, directions)}") from error


def _ways_to_fit(runner: Runner, directions: Sequence[Any]) -> str:
    return runner.call(directions[-1]).memory_advice(as_flags=True)
