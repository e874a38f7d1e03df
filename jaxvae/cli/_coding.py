"""`jaxvae roundtrip` and `encode`."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from jaxvae.cli._job import Target, depth, has_alpha, job, protect_inputs, reading_depth, runner_for, summary
from jaxvae.cli._options import FileFormat, Json, Loading, Model, Reading, Running
from jaxvae.cli._report import Fidelity, note, report
from jaxvae.cli._setup import DIRECTIONS, load_model
from jaxvae.video import VideoReader, video_writer
from jaxvae.video.exchange import Writer
from jaxvae.video.overlap import ahead, behind
from jaxvae.video.paths import check_output
from jaxvae.video.sinks import check_target, is_media

Source = Annotated[Path, Argument(metavar="IN", help="A video file, a picture or a folder of frames.")]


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
    protect_inputs(target, reader.files, model, loading)
    check_target(target, reader.expected_frames, reader.clip.rate)
    runner = runner_for(load_model(model, loading, running), running, reader.expected_frames, reader.clip)
    reader.alpha = has_alpha(runner)

    def remembered(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for frame in source_frames:
            originals.append(frame)
            yield frame

    def finish(original: np.ndarray, frame: np.ndarray) -> None:
        fidelity.add(original, frame)
        write(frame[None])

    with (
        job("roundtrip", runner, DIRECTIONS, running) as (runner, timing, show),
        video_writer(target, reader.clip, alpha=reader.alpha, audio=reader) as write,
        ahead(reader, depth(reader.clip)) as source_frames,
        behind(finish, depth(reader.clip)) as finish_later,
    ):
        for frame in runner.decode(runner.encode(remembered(source_frames))):
            if originals:  # Frames beyond the source's are padding.
                finish_later(originals.popleft(), frame)
                frames += 1
                show(frames)
    _note_shortfall(reader, reading, frames)
    facts, lines = summary(target, model, runner, DIRECTIONS, frames, reader.clip, timing)
    report(facts | {"psnr": fidelity.psnr}, [*lines, f"PSNR: {fidelity.psnr:.2f} dB"], as_json=json)


def encode(
    source: Source,
    target: Annotated[
        Path, Argument(metavar="OUT", help="The latent file to write, like clip.safetensors or clip.latent.")
    ],
    model: Model,
    reading: Reading,
    running: Running,
    loading: Loading,
    format: FileFormat = None,
    json: Json = False,
) -> None:
    """Encode a clip to a latent file."""
    reader, frames = reading.open(source), 0
    protect_inputs(target, reader.files, model, loading)
    if is_media(target):
        raise ValueError(f"{target} is named like a video or an image, but encode writes latents; use .safetensors")
    check_output(target)
    runner = runner_for(load_model(model, loading, running), running, reader.expected_frames, reader.clip)
    reader.alpha = has_alpha(runner)
    format = format or ("comfyui" if target.suffix.lower() == ".latent" else "jaxvae")
    if format != "jaxvae":
        runner.read_weights()  # Some families keep their latents' statistics among them.
    writer = Writer(runner.vae, format)

    def counted(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal frames
        for frame in source_frames:
            frames += 1
            yield frame

    with (
        job("encode", runner, ["encode"], running) as (runner, timing, show),
        writer.appending(target, reader.clip, model) as write,
        ahead(reader, reading_depth(reader.clip)) as source_frames,
        behind(write, depth(reader.clip)) as write_later,
    ):
        for latent in runner.encode(counted(source_frames)):
            write_later(latent[None], frames)
            show(frames)
    _note_shortfall(reader, reading, frames)
    if reader.has_audio:
        note("the audio is dropped, because latents hold only the picture")
    shape = runner.vae.latent_shape(runner.pixel_shape(frames))
    facts, lines = summary(target, model, runner, ["encode"], frames, reader.clip, timing)
    report(facts | {"latent_shape": shape}, [*lines, f"Latents: {shape}"], as_json=json)


def _note_shortfall(reader: VideoReader, reading: Reading, frames: int) -> None:
    if frames < (reading.frames or 0):
        note(f"{reader.path} ended after {frames} of the {reading.frames} frames asked for")
