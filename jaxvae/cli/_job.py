"""Holds what the commands that take one clip through a model share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import jax
from typer import Argument

from jaxvae.cli._options import LoadOptions
from jaxvae.cli._report import Timing, describe_mesh, frame_progress, timed
from jaxvae.cli._runner import ClipRunner
from jaxvae.cli._setup import explaining_memory_errors, fit_in_memory
from jaxvae.runtime.options import Direction
from jaxvae.video import Clip, OverwriteGuard, check_not_an_input

Output = Annotated[
    Path,
    Argument(metavar="OUT", help="A .mp4, .mov, .webm, .mkv, .gif, .png or .jpg; with no suffix, a folder of frames."),
]

_WAITING_FRAMES, _WAITING_BYTES = 64, 192 << 20


def protect_inputs(target: Path, sources: list[Path], model: str, loading: LoadOptions) -> None:
    check_not_an_input(target, sources)
    if target.exists():
        check_not_an_input(target, loading.files(model))


def guard_for(source: Path, overwrite: bool) -> OverwriteGuard:
    return OverwriteGuard(os.path.realpath(source), overwrite)


def queue_depth(clip: Clip) -> int:
    """Returns how many frames may wait between the model and a thread that reads or writes for it."""
    return max(min(_WAITING_FRAMES, _WAITING_BYTES // (3 * clip.height * clip.width)), 1)


@contextmanager
def running_clip(
    label: str, runner: ClipRunner, directions: Sequence[Direction]
) -> Iterator[tuple[ClipRunner, Timing, Callable[[int], None]]]:
    """Fits the work in memory, and surrounds it with a clock, a progress bar and advice for running out."""
    runner.running.check_effect(runner.vae, directions)
    with timed() as timing, frame_progress(label, runner.frames) as show:
        with explaining_memory_errors(runner, directions):
            runner = fit_in_memory(runner, directions, runner.running.memory)
        with explaining_memory_errors(runner, directions):
            yield runner, timing, show


def summary(
    target: Path, model: str, runner: ClipRunner, directions: Sequence[Direction], frames: int, timing: Timing
) -> tuple[dict[str, object], list[str]]:
    """Returns the facts for `--json` and the lines for a person, once a clip has been written."""
    axes, device, vae, clip = describe_mesh(runner.mesh), jax.devices()[0], runner.vae, runner.clip
    facts: dict[str, object] = {
        "output": str(target),
        "frames": frames,
        "height": clip.height,
        "width": clip.width,
        "rate": str(clip.rate),
        "model": model,
        "family": vae.family,
        "dtype": vae.dtype.name,
        "device": device.device_kind,
        "mesh": axes,
        "mode": {direction: runner.mode(direction) for direction in directions},
        "chunk": {direction: runner.chunks[direction] for direction in directions},
        "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
        **vars(timing),
    }
    where = "".join(f", {name}={count}" for name, count in axes.items())
    modes = " then ".join(dict.fromkeys(map(runner.mode, directions)))
    length = "1 frame" if frames == 1 else f"{frames} frames at {clip.rate} fps"
    return facts, [
        f"Wrote {target}: {length}, height {clip.height}, width {clip.width}",
        f"Model: {vae.family} in {vae.dtype.name}, {modes}, on {device.device_kind}{where}",
        f"Time: {timing}",
    ]
