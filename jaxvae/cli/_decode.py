"""Implements `jaxvae decode`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from jaxvae import video
from jaxvae.cli._job import Output, guard_for, protect_inputs, queue_depth, running_clip, summary
from jaxvae.cli._options import MODEL_HELP, Json, LoadOptions, Overwrite, Rate, RunOptions, grouped, parse_rate
from jaxvae.cli._report import note, report
from jaxvae.cli._setup import LoadedModel, load_model, make_runner
from jaxvae.models import VAE

_flag = functools.partial(grouped, "Other tools' latents")


@dataclasses.dataclass(frozen=True)
class ForeignOptions:
    """What a file from another tool may leave unsaid."""

    layout: Annotated[str | None, _flag("The axes, like bcthw: batch, channels, time, height, width.")] = None
    normalized: Annotated[
        bool | None, _flag("As a diffusion model gives them, or as an encoder does.", "--normalized/--raw")
    ] = None
    tensor: Annotated[str | None, _flag("Which tensor, if the file has several.")] = None
    item: Annotated[int | None, _flag("Which clip of a batch, from 0.", min=0)] = None


def decode(
    source: Annotated[
        Path, Argument(metavar="IN", help="A latent file from jaxvae, ComfyUI or musubi-tuner, or a tensor in a file.")
    ],
    target: Output,
    foreign: ForeignOptions,
    running: RunOptions,
    loading: LoadOptions,
    model: Annotated[str | None, Option("--model", "-m", help=f"{MODEL_HELP} Default: the one that encoded.")] = None,
    rate: Rate = None,
    any_encoder: Annotated[
        bool, Option("--any-encoder", help="Decode another encoder's latents, if the two share one latent space.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Decode latents to a clip, of the original size, length and rate if the file states them."""
    new_rate, is_own = parse_rate(rate), video.is_latent_file(source)
    video.check_not_an_input(target, [source])
    if model is not None:
        protect_inputs(target, [], model, loading)
    guard = guard_for(source, overwrite)
    video.check_target(target, 1, new_rate or Fraction(1), guard)
    if new_rate and not video.holds_rate(target):
        raise ValueError(f"--rate has no effect on {target}, which has no rate; drop it, or write a video")

    latents: Iterable[np.ndarray]
    if is_own:
        latents = reader = video.LatentReader(source)
        if foreign != ForeignOptions():
            remedy = "drop the options for other tools' latents"
            raise ValueError(f"{source} is jaxvae's own, and says what it holds; {remedy}")
        loaded = load_model(model, loading, running) if model else _load_recorded(reader, target, loading, running)
        header, model = reader.header, model or reader.header.model
        _check_decodes(reader, loaded.vae, model)
    else:
        file = video.ForeignLatents(source, foreign.tensor)
        if model is None:
            raise ValueError(f"{source} is from another tool, and does not name its model; pass --model")
        loaded = load_model(model, loading, running)
        loaded.read_weights()  # Some families keep their latents' statistics among them.
        z, header = file.latents(loaded.vae, layout=foreign.layout, normalized=foreign.normalized, item=foreign.item)
        latents = z.reshape(-1, *z.shape[-3:])
    clip = dataclasses.replace(header.clip, rate=new_rate or header.clip.rate)
    video.check_target(target, header.frames, clip.rate, guard)

    @functools.cache
    def read_and_check_weights() -> None:
        loaded.read_weights()
        if not any_encoder:
            _check_encoder(source, header, loaded.vae, model)

    runner = make_runner(loaded._replace(read_weights=read_and_check_weights), running, header.frames, clip)
    with (
        running_clip("decode", runner, ["decode"]) as (runner, timing, show),
        video.video_writer(target, clip, alpha=runner.has_alpha, origin=guard.origin, overwrite=overwrite) as write,
        video.prefetch(latents, queue_depth(clip)) as latent_frames,
        video.in_background(write, queue_depth(clip)) as write_later,
    ):
        for done, frame in enumerate(itertools.islice(runner.decode(latent_frames), header.frames), start=1):
            write_later(frame[None])
            show(done)
    report(*summary(target, model, runner, ["decode"], header.frames, timing), as_json=json)


def _load_recorded(reader: video.LatentReader, target: Path, loading: LoadOptions, running: RunOptions) -> LoadedModel:
    """Loads the model that a latent file names."""
    source, model, family = reader.path, reader.header.model, reader.header.family
    if not model:
        raise ValueError(f"{source} does not name its model, which is of the family {family}; pass --model")
    try:
        protect_inputs(target, [], model, loading)
        return load_model(model, loading, running)
    except FileNotFoundError as error:
        raise ValueError(f"{source} was encoded by {model}, which is not here; name it with --model") from error


def _check_decodes(reader: video.LatentReader, vae: VAE, model: str) -> None:
    header, encoder = reader.header, reader.header.model or "an unnamed model"
    if header.family != vae.family and video.interop_of(vae).distilled_on == "normalized":
        raise ValueError(
            f"{reader.path} holds raw {header.family} latents, but {model} is a {vae.family}, which takes only "
            "normalised ones; decode them with the model that encoded them"
        )
    if header.family != vae.family:
        raise ValueError(
            f"{reader.path} holds {header.family} latents from {encoder}, but {model} is {vae.family}; "
            "name the model that encoded them with --model, or its family with --family"
        )
    expected = video.latent_shape(vae, header.frames, header.clip)
    if header.shape != expected:
        raise ValueError(
            f"{reader.path} holds latents of shape {header.shape} from {encoder}, but for that clip {model} takes "
            f"{expected}; name the model that encoded them with --model"
        )


def _check_encoder(source: Path, header: video.LatentHeader, vae: VAE, model: str) -> None:
    """Refuses a model whose encoder did not make the latents. A fine-tuned decoder comes with the same encoder."""
    if video.is_preview(header.family, vae):
        return
    own = video.fingerprint(vae) if header.encoder else ""
    if video.are_other_encoders(header.encoder, own):
        raise ValueError(
            f"{source} was made by the encoder of {header.model or f'another {header.family}'}, and {model} has "
            "another; name the model that encoded it with --model, or if the two share one latent space, pass "
            "--any-encoder"
        )
    if not own and header.model not in (model, ""):
        note(f"these latents came from {header.model}, and no fingerprint can show that {model} belongs to them")
