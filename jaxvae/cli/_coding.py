"""`jaxvae roundtrip`, `encode` and `decode`."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

from jaxvae.cli._options import MODEL_HELP, Json, Loading, Model, Rate, Reading, Running, parse_rate
from jaxvae.cli._report import Fidelity, Timing, describe_mesh, frame_progress, note, report, timed
from jaxvae.cli._runner import Runner
from jaxvae.cli._setup import DIRECTIONS, explaining_memory_errors, fit_in_memory, load_model, make_runner
from jaxvae.video import Clip, LatentReader, VideoReader, video_writer
from jaxvae.video.latents import latent_writer
from jaxvae.video.overlap import ahead, behind
from jaxvae.video.paths import check_output, check_spares
from jaxvae.video.sinks import check_target, is_media

Source = Annotated[Path, Argument(metavar="IN", help="A video file, a picture or a folder of frames.")]
Target = Annotated[
    Path,
    Argument(metavar="OUT", help="A .mp4, .mov, .webm, .mkv, .gif, .png or .jpg; with no suffix, a folder of frames."),
]

# The most that waits between the model and the thread that reads for it, or the one that writes.
_WAITING_FRAMES, _WAITING_BYTES = 64, 256 << 20


def roundtrip(
    source: Source,
    target: Target,
    model: Model,
    reading: Reading,
    running: Running,
    loading: Loading,
    json: Json = False,
) -> None:
    """Encode and decode a clip, write the result with its sound, and print its PSNR."""
    reader, fidelity, originals, frames = reading.open(source), Fidelity(), deque[np.ndarray](), 0
    _protect_inputs(target, reader.files, model, loading)
    check_target(target, reader.expected_frames, reader.clip.rate)
    runner = make_runner(load_model(model, loading, running), running, _size(reader.expected_frames, reader.clip))
    reader.alpha = _has_alpha(runner)

    def remembered(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for frame in source_frames:
            originals.append(frame)
            yield frame

    def finish(original: np.ndarray, frame: np.ndarray) -> None:
        fidelity.add(original, frame)
        write(frame[None])

    with (
        _job("roundtrip", runner, DIRECTIONS, running) as (runner, timing, show),
        video_writer(target, reader.clip, alpha=reader.alpha, audio=reader) as write,
        ahead(reader, _depth(reader.clip)) as source_frames,
        behind(finish, _depth(reader.clip)) as finish_later,
    ):
        for frame in runner.decode(runner.encode(remembered(source_frames))):
            if originals:  # Frames beyond the source's are padding.
                finish_later(originals.popleft(), frame)
                frames += 1
                show(frames)
    _note_shortfall(reader, reading, frames)
    facts, lines = _summary(target, model, runner, DIRECTIONS, frames, reader.clip, timing)
    report(facts | {"psnr": fidelity.psnr}, [*lines, f"PSNR: {fidelity.psnr:.2f} dB"], as_json=json)


def encode(
    source: Source,
    target: Annotated[Path, Argument(metavar="OUT", help="The latent file to write, like clip.safetensors.")],
    model: Model,
    reading: Reading,
    running: Running,
    loading: Loading,
    json: Json = False,
) -> None:
    """Encode a clip to a latent file."""
    reader, frames = reading.open(source), 0
    _protect_inputs(target, reader.files, model, loading)
    if is_media(target):
        raise ValueError(f"{target} is named like a video or an image, but encode writes latents; use .safetensors")
    check_output(target)
    runner = make_runner(load_model(model, loading, running), running, _size(reader.expected_frames, reader.clip))
    reader.alpha = _has_alpha(runner)

    def counted(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal frames
        for frame in source_frames:
            frames += 1
            yield frame

    with (
        _job("encode", runner, ["encode"], running) as (runner, timing, show),
        latent_writer(
            target, reader.clip, family=runner.vae.family, model=model, frame_axes=runner.frame_axes
        ) as write,
        ahead(reader, _depth(reader.clip)) as source_frames,
        behind(write, _depth(reader.clip)) as write_later,
    ):
        for latent in runner.encode(counted(source_frames)):
            write_later(latent[None], frames)
            show(frames)
    _note_shortfall(reader, reading, frames)
    if reader.has_audio:
        note("the audio is dropped, because latents hold only the picture")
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
    clip = dataclasses.replace(header.clip, rate=parse_rate(rate) or header.clip.rate)
    check_target(target, header.frames, clip.rate)
    try:
        _protect_inputs(target, [source], model, loading)
        runner = make_runner(load_model(model, loading, running), running, _size(header.frames, clip))
    except FileNotFoundError as error:
        if is_named:
            raise
        raise ValueError(f"{source} was encoded by {model}, which is not here; name it with --model") from error
    _check_decodes(runner, reader, model)
    with (
        _job("decode", runner, ["decode"], running) as (runner, timing, show),
        video_writer(target, clip, alpha=_has_alpha(runner)) as write,
        ahead(reader, _depth(clip)) as latents,
        behind(write, _depth(clip)) as write_later,
    ):
        for done, frame in enumerate(itertools.islice(runner.decode(latents), header.frames), start=1):
            write_later(frame[None])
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
        note(f"these latents came from {header.model}, and {model} will decode them")


def _protect_inputs(target: Path, sources: list[Path], model: str, loading: Loading) -> None:
    check_spares(target, sources)
    if target.exists():
        check_spares(target, loading.files(model))


def _note_shortfall(reader: VideoReader, reading: Reading, frames: int) -> None:
    if frames < (reading.frames or 0):
        note(f"{reader.path} ended after {frames} of the {reading.frames} frames asked for")


def _has_alpha(runner: Runner) -> bool:
    return runner.vae.pixel_channels == 4


def _depth(clip: Clip) -> int:
    return max(min(_WAITING_FRAMES, _WAITING_BYTES // (3 * clip.height * clip.width)), 1)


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
