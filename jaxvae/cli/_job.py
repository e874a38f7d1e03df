"""What the commands that take one clip through a model share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
from typer import Argument

from jaxvae.cli._options import Loading, Running
from jaxvae.cli._report import Timing, describe_mesh, frame_progress, timed
from jaxvae.cli._runner import Runner
from jaxvae.cli._setup import Loaded, explaining_memory_errors, fit_in_memory, make_runner
from jaxvae.video import Claim, Clip, check_spares

Target = Annotated[
    Path,
    Argument(metavar="OUT", help="A .mp4, .mov, .webm, .mkv, .gif, .png or .jpg; with no suffix, a folder of frames."),
]

# The most that waits between the model and a thread that works for it.
_WAITING_FRAMES, _WAITING_BYTES = 64, 192 << 20


def protect_inputs(target: Path, sources: list[Path], model: str, loading: Loading) -> None:
    check_spares(target, sources)
    if target.exists():
        check_spares(target, loading.files(model))


def claim_for(source: Path, overwrite: bool) -> Claim:
    return Claim(os.path.realpath(source), overwrite)


def check_running(runner: Runner, directions: Sequence[Any], running: Running) -> None:
    """Refuses the options that would have no effect on this model in these directions."""
    if running.timestep is not None and "decode" not in directions:
        raise ValueError("--timestep is for the decoder, and has no effect on encoding; drop it")
    if running.chunk is not None and not any(map(runner.takes_chunk, directions)):
        raise ValueError(f"--chunk has no effect on {runner.vae.family}, whose steps cannot be chosen; drop it")


def has_alpha(runner: Runner) -> bool:
    return runner.vae.pixel_channels == 4


def depth(clip: Clip) -> int:
    return max(min(_WAITING_FRAMES, _WAITING_BYTES // (3 * clip.height * clip.width)), 1)


def reading_depth(clip: Clip) -> int:
    """A video may decode more slowly than an accelerator encodes it, so it gets a long start while programs load."""
    return 3 * depth(clip)


def runner_for(loaded: Loaded, running: Running, frames: int, clip: Clip) -> Runner:
    return make_runner(loaded, running, (frames, clip.height, clip.width))


@contextmanager
def job(
    label: str, runner: Runner, directions: Sequence[str], running: Running
) -> Iterator[tuple[Runner, Timing, Callable[[int], None]]]:
    """Fits the work in memory, and surrounds it with a clock, a progress bar and advice for running out."""
    check_running(runner, directions, running)
    with timed() as timing, frame_progress(label, runner.size[0]) as show:
        with explaining_memory_errors(runner, directions):
            runner = fit_in_memory(runner, directions, running.memory)
        with explaining_memory_errors(runner, directions):
            yield runner, timing, show


def summary(
    target: Path, model: str, runner: Runner, directions: Sequence[str], frames: int, clip: Clip, timing: Timing
) -> tuple[dict[str, Any], list[str]]:
    axes, device, vae = describe_mesh(runner.mesh), jax.devices()[0], runner.vae
    facts = {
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
