"""Implements `jaxvae roundtrip` and `jaxvae encode`."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from jaxvae import video
from jaxvae.cli._job import Output, guard_for, protect_inputs, queue_depth, running_clip, summary
from jaxvae.cli._options import FileFormat, Json, LoadOptions, Model, Overwrite, ReadOptions, RunOptions
from jaxvae.cli._report import PSNRMeter, note, report
from jaxvae.cli._setup import DIRECTIONS, load_model, make_runner

Input = Annotated[Path, Argument(metavar="IN", help="A video file, a picture or a folder of frames.")]


def roundtrip(
    source: Input,
    target: Output,
    model: Model,
    reading: ReadOptions,
    running: RunOptions,
    loading: LoadOptions,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Encode and decode a clip, write the result with its sound, and print its PSNR."""
    reader, meter, originals, frames = reading.open(source), PSNRMeter(), deque[np.ndarray](), 0
    protect_inputs(target, reader.files, model, loading)
    guard = guard_for(source, overwrite)
    video.check_target(target, reader.expected_frames, reader.clip.rate, guard)
    if reading.rate and not (video.holds_rate(target) or reading.start or reading.fps):
        raise ValueError(f"--rate has no effect on {target}, which has no rate; drop it, or resample with --fps")
    runner = make_runner(load_model(model, loading, running), running, reader.expected_frames, reader.clip)
    reader.alpha = runner.has_alpha

    def remembered(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for frame in source_frames:
            originals.append(frame)
            yield frame

    def finish(original: np.ndarray, frame: np.ndarray) -> None:
        meter.add(original, frame)
        write(frame[None])

    with (
        running_clip("roundtrip", runner, DIRECTIONS) as (runner, timing, show),
        video.video_writer(
            target, reader.clip, alpha=reader.alpha, audio=reader, origin=guard.origin, overwrite=overwrite
        ) as write,
        video.prefetch(reader, queue_depth(reader.clip)) as source_frames,
        video.in_background(finish, queue_depth(reader.clip)) as finish_later,
    ):
        for frame in runner.decode(runner.encode(remembered(source_frames))):
            if originals:  # Frames beyond the source's are padding.
                finish_later(originals.popleft(), frame)
                frames += 1
                show(frames)
    _note_shortfall(reader, reading, frames)
    facts, lines = summary(target, model, runner, DIRECTIONS, frames, timing)
    report(facts | {"psnr": meter.psnr}, [*lines, f"PSNR: {meter.psnr:.2f} dB"], as_json=json)


def encode(
    source: Input,
    target: Annotated[
        Path, Argument(metavar="OUT", help="The latent file to write, like clip.safetensors or clip.latent.")
    ],
    model: Model,
    reading: ReadOptions,
    running: RunOptions,
    loading: LoadOptions,
    format: FileFormat = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Encode a clip to a latent file."""
    reader, frames = reading.open(source), 0
    protect_inputs(target, reader.files, model, loading)
    format, guard = video.format_for(target, format), guard_for(source, overwrite)
    guard.check(target)
    runner = make_runner(load_model(model, loading, running), running, reader.expected_frames, reader.clip)
    reader.alpha = runner.has_alpha
    if format != "jaxvae":
        runner.read_weights()  # Some families keep their latents' statistics among them.
    writer = video.LatentWriter(runner.vae, format)
    writer.check_clip(source, reader.clip, reader.expected_frames)

    def header(frames: int) -> video.LatentHeader:
        return writer.header(reader.clip, frames, model, {video.ORIGIN_KEY: guard.tag})

    def write(latent: np.ndarray, frames: int) -> None:
        append(header(frames), latent[None], None)

    def counted(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal frames
        for frame in source_frames:
            frames += 1
            yield frame

    with (
        running_clip("encode", runner, ["encode"]) as (runner, timing, show),
        writer.appending(target, guard.check) as append,
        # A video may decode more slowly than an accelerator encodes it, so it gets a long start while programs load.
        video.prefetch(reader, 3 * queue_depth(reader.clip)) as source_frames,
        video.in_background(write, queue_depth(reader.clip)) as write_later,
    ):
        for latent in runner.encode(counted(source_frames)):
            write_later(latent, frames)
            show(frames)
    _note_shortfall(reader, reading, frames)
    if reader.has_audio:
        note("the audio is dropped, because latents hold only the picture")
    shape = runner.vae.latent_shape(runner.pixel_shape(frames))
    facts, lines = summary(target, model, runner, ["encode"], frames, timing)
    lines.append(f"Latents: {shape}")
    if format == "musubi":
        facts["musubi_name"] = name = writer.name(source.name, 0, header(frames), is_picture=frames == 1)
        lines += [f"musubi-tuner finds it in a cache folder under the name {name}"] if name != target.name else []
    report(facts | {"latent_shape": shape}, lines, as_json=json)


def _note_shortfall(reader: video.VideoReader, reading: ReadOptions, frames: int) -> None:
    if frames < (reading.frames or 0):
        note(f"{reader.path} ended after {frames} of the {reading.frames} frames asked for")
