"""`jaxvae roundtrip` and `encode`."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from jaxvae.cli._job import Target, claim_for, depth, has_alpha, job, protect_inputs, reading_depth, runner_for, summary
from jaxvae.cli._options import FileFormat, Json, Loading, Model, Overwrite, Reading, Running
from jaxvae.cli._report import Fidelity, note, report
from jaxvae.cli._setup import DIRECTIONS, load_model
from jaxvae.video import (
    MARK_KEY,
    LatentHeader,
    VideoReader,
    ahead,
    behind,
    check_target,
    holds_rate,
    latent_shape,
    video_writer,
)
from jaxvae.video.exchange import Writer, format_for

Source = Annotated[Path, Argument(metavar="IN", help="A video file, a picture or a folder of frames.")]


def roundtrip(
    source: Source,
    target: Target,
    model: Model,
    reading: Reading,
    running: Running,
    loading: Loading,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Encode and decode a clip, write the result with its sound, and print its PSNR."""
    reader, fidelity, originals, frames = reading.open(source), Fidelity(), deque[np.ndarray](), 0
    protect_inputs(target, reader.files, model, loading)
    claim = claim_for(source, overwrite)
    check_target(target, reader.expected_frames, reader.clip.rate, claim)
    if reading.rate and not (holds_rate(target) or reading.start or reading.fps):
        raise ValueError(f"--rate has no effect on {target}, which has no rate; drop it, or resample with --fps")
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
        video_writer(
            target, reader.clip, alpha=reader.alpha, audio=reader, origin=claim.origin, overwrite=overwrite
        ) as write,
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
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Encode a clip to a latent file."""
    reader, frames = reading.open(source), 0
    protect_inputs(target, reader.files, model, loading)
    format, claim = format_for(target, format), claim_for(source, overwrite)
    claim.check(target)
    runner = runner_for(load_model(model, loading, running), running, reader.expected_frames, reader.clip)
    reader.alpha = has_alpha(runner)
    if format != "jaxvae":
        runner.read_weights()  # Some families keep their latents' statistics among them.
    vae, writer = runner.vae, Writer(runner.vae, format)
    writer.check_clip(source, reader.clip, reader.expected_frames)

    def header(frames: int) -> LatentHeader:
        shape, notes = latent_shape(vae, frames, reader.clip), {MARK_KEY: claim.mark}
        return LatentHeader(reader.clip, frames, vae.family, model, shape, notes=notes, encoder=writer.encoder)

    def write(latent: np.ndarray, frames: int) -> None:
        append(header(frames), latent[None], None)

    def counted(source_frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal frames
        for frame in source_frames:
            frames += 1
            yield frame

    with (
        job("encode", runner, ["encode"], running) as (runner, timing, show),
        writer.appending(target, claim.check) as append,
        ahead(reader, reading_depth(reader.clip)) as source_frames,
        behind(write, depth(reader.clip)) as write_later,
    ):
        for latent in runner.encode(counted(source_frames)):
            write_later(latent, frames)
            show(frames)
    _note_shortfall(reader, reading, frames)
    if reader.has_audio:
        note("the audio is dropped, because latents hold only the picture")
    shape = runner.vae.latent_shape(runner.pixel_shape(frames))
    facts, lines = summary(target, model, runner, ["encode"], frames, reader.clip, timing)
    lines.append(f"Latents: {shape}")
    if format == "musubi":
        facts["musubi_name"] = name = writer.name(source.name, 0, header(frames), is_picture=frames == 1)
        lines += [f"musubi-tuner finds it in a cache folder under the name {name}"] if name != target.name else []
    report(facts | {"latent_shape": shape}, lines, as_json=json)


def _note_shortfall(reader: VideoReader, reading: Reading, frames: int) -> None:
    if frames < (reading.frames or 0):
        note(f"{reader.path} ended after {frames} of the {reading.frames} frames asked for")
