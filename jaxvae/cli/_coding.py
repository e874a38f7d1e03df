"""`jaxvae roundtrip`, `encode` and `decode`."""

import dataclasses
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

from jaxvae.cli._options import MODEL_HELP, Json, Loading, Model, Rate, Running, parse_rate
from jaxvae.cli._report import Fidelity, Timing, describe_mesh, frame_progress, report, timed
from jaxvae.cli._runner import Runner
from jaxvae.cli._setup import DIRECTIONS, explaining_memory_errors, fit_in_memory, make_runner
from jaxvae.video import Clip, LatentReader, VideoReader, video_writer
from jaxvae.video._encode import check_holds, is_media
from jaxvae.video._latents import latent_writer
from jaxvae.video._paths import check_distinct, check_output

Source = Annotated[Path, Argument(metavar="IN", help="A video file, an image or a folder of frames.")]
Target = Annotated[
    Path, Argument(metavar="OUT", help="A .mp4, .mov, .webm, .mkv, .png or .jpg; with no suffix, a folder of frames.")
]


def roundtrip(
    source: Source,
    target: Target,
    model: Model,
    running: Running,
    loading: Loading,
    rate: Rate = None,
    json: Json = False,
) -> None:
    """Encode and decode a clip, write the result, and print its PSNR."""
    _protect_inputs(target, source, model)
    reader, fidelity, waiting, frames = VideoReader(source, rate=parse_rate(rate)), Fidelity(), deque[np.ndarray](), 0
    check_holds(target, reader.expected_frames)

    def remembered() -> Iterator[np.ndarray]:
        for frame in reader:
            waiting.append(frame)
            yield frame

    with video_writer(target, reader.clip) as write:
        runner = make_runner(model, loading, running, _size(reader.expected_frames, reader.clip))
        with _job("roundtrip", runner, DIRECTIONS, running) as (runner, timing, show):
            for frame in runner.decode(runner.encode(remembered())):
                if waiting:  # Frames beyond the source's are padding.
                    fidelity.add(waiting.popleft(), frame)
                    write(frame[None])
                    frames += 1
                    show(frames)
    facts, lines = _summary(target, model, runner, DIRECTIONS, frames, reader.clip, timing)
    report(facts | {"psnr": fidelity.psnr}, [*lines, f"PSNR: {fidelity.psnr:.2f} dB"], as_json=json)


def encode(
    source: Source,
    target: Annotated[Path, Argument(metavar="OUT", help="The latent file to write, like clip.safetensors.")],
    model: Model,
    running: Running,
    loading: Loading,
    rate: Rate = None,
    json: Json = False,
) -> None:
    """Encode a clip to a latent file."""
    _protect_inputs(target, source, model)
    if is_media(target):
        raise ValueError(f"{target} is named like a video or an image, but encode writes latents; use .safetensors")
    reader, frames = VideoReader(source, rate=parse_rate(rate)), 0
    check_output(target)
    runner = make_runner(model, loading, running, _size(reader.expected_frames, reader.clip))

    def counted() -> Iterator[np.ndarray]:
        nonlocal frames
        for frame in reader:
            frames += 1
            yield frame

    writer = latent_writer(target, reader.clip, family=runner.vae.family, model=model, frame_axes=runner.frame_axes)
    with writer as write, _job("encode", runner, ["encode"], running) as (runner, timing, show):
        for latent in runner.encode(counted()):
            write(latent[None], frames)
            show(frames)
    shape = runner.vae.latent_shape(runner.pixel_shape(frames))
    facts, lines = _summary(target, model, runner, ["encode"], frames, reader.clip, timing)
    report(facts | {"latent_shape": shape}, [*lines, f"Latents: {shape}"], as_json=json)


def decode(
    source: Annotated[Path, Argument(metavar="IN", help="A latent file from `jaxvae encode`.")],
    target: Target,
    running: Running,
    loading: Loading,
    model: Annotated[str | None, Option("--model", "-m", help=f"{MODEL_HELP} Default: the one that encoded.")] = None,
    rate: Rate = None,
    json: Json = False,
) -> None:
    """Decode a latent file to a clip of the original size, length and rate."""
    reader = LatentReader(source)
    header = reader.header
    model, is_named = model or header.model, model is not None
    _protect_inputs(target, source, model)
    check_holds(target, header.frames)
    clip = dataclasses.replace(header.clip, rate=parse_rate(rate) or header.clip.rate)
    with video_writer(target, clip) as write:
        try:
            runner = make_runner(model, loading, running, _size(header.frames, clip))
        except FileNotFoundError as error:
            if is_named:
                raise
            raise ValueError(f"{source} was encoded by {model}, which is not here; name it with --model") from error
        _check_decodes(runner, reader, model)
        with _job("decode", runner, ["decode"], running) as (runner, timing, show):
            for done, frame in enumerate(itertools.islice(runner.decode(reader), header.frames), start=1):
                write(frame[None])
                show(done)
    report(*_summary(target, model, runner, ["decode"], header.frames, clip, timing), as_json=json)


def _check_decodes(runner: Runner, reader: LatentReader, model: str) -> None:
    header, family = reader.header, runner.vae.family
    if header.family != family:
        raise ValueError(
            f"{reader.path} holds {header.family} latents from {header.model}, but {model} is {family}; "
            "name the model that encoded them with --model, or its family with --family"
        )
    expected = runner.vae.latent_shape(runner.pixel_shape())
    if header.shape != expected:
        raise ValueError(
            f"{reader.path} holds latents of shape {header.shape} from {header.model}, but for that clip {model} takes "
            f"{expected}; name the model that encoded them with --model"
        )
    if model != header.model:  # A fine-tuned decoder, or a copy under another name, is fine.
        print(f"jaxvae: note: these latents came from {header.model}, and {model} will decode them", file=sys.stderr)


def _protect_inputs(target: Path, source: Path, model: str) -> None:
    check_distinct(source, target)
    if Path(model).is_file() or target.name.startswith("diffusion_pytorch_model"):
        check_distinct(Path(model), target)
        check_distinct(Path(model, "vae"), target)


def _size(frames: int, clip: Clip) -> tuple[int, int, int]:
    return frames, clip.height, clip.width


@contextmanager
def _job(
    label: str, runner: Runner, directions: Sequence[str], running: Running
) -> Iterator[tuple[Runner, Timing, Callable[[int], None]]]:
    """Fits the work in memory, and surrounds it with a clock, a progress bar and advice for running out."""
    with timed() as timing, frame_progress(label, runner.size[0]) as show:
        with explaining_memory_errors(runner, directions):
            runner = fit_in_memory(runner, directions, running.memory)
        with explaining_memory_errors(runner, directions):
            yield runner, timing, show


def _summary(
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
