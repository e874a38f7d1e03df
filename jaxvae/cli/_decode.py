"""Implements `jaxvae decode`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from typer import Argument, Option

from jaxvae.cli._job import Output, guard_for, protect_inputs, queue_depth, running_clip, summary
from jaxvae.cli._options import MODEL_HELP, Json, LoadOptions, Overwrite, Rate, RunOptions, grouped, parse_rate
from jaxvae.cli._report import note, report
from jaxvae.cli._setup import LoadedModel, load_model, make_runner
from jaxvae.models import VAE
from jaxvae.video import (
    ForeignLatents,
    LatentHeader,
    LatentReader,
    are_other_encoders,
    check_not_an_input,
    check_target,
    fingerprint,
    holds_rate,
    in_background,
    interop_of,
    is_latent_file,
    is_preview,
    latent_shape,
    prefetch,
    video_writer,
)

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


class _OpenedLatents(NamedTuple):
    model: str
    loaded: LoadedModel
    header: LatentHeader
    latents: Iterable[np.ndarray]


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
    new_rate, opener = parse_rate(rate), _open_own if is_latent_file(source) else _open_foreign
    check_not_an_input(target, [source])
    if model is not None:
        protect_inputs(target, [], model, loading)
    guard = guard_for(source, overwrite)
    check_target(target, 1, new_rate or Fraction(1), guard)
    if new_rate and not holds_rate(target):
        raise ValueError(f"--rate has no effect on {target}, which has no rate; drop it, or write a video")

    def load(name: str) -> LoadedModel:
        protect_inputs(target, [], name, loading)
        return load_model(name, loading, running)

    model, loaded, header, latents = opener(source, model, foreign, load)
    clip = dataclasses.replace(header.clip, rate=new_rate or header.clip.rate)
    check_target(target, header.frames, clip.rate, guard)

    @functools.cache
    def read_and_check_weights() -> None:
        loaded.read_weights()
        if not any_encoder:
            _check_encoder(source, header, loaded.vae, model)

    runner = make_runner(loaded._replace(read_weights=read_and_check_weights), running, header.frames, clip)
    with (
        running_clip("decode", runner, ["decode"]) as (runner, timing, show),
        video_writer(target, clip, alpha=runner.has_alpha, origin=guard.origin, overwrite=overwrite) as write,
        prefetch(latents, queue_depth(clip)) as latent_frames,
        in_background(write, queue_depth(clip)) as write_later,
    ):
        for done, frame in enumerate(itertools.islice(runner.decode(latent_frames), header.frames), start=1):
            write_later(frame[None])
            show(done)
    report(*summary(target, model, runner, ["decode"], header.frames, timing), as_json=json)


def _open_own(
    source: Path, named: str | None, foreign: ForeignOptions, load: Callable[[str], LoadedModel]
) -> _OpenedLatents:
    reader = LatentReader(source)
    header, model = reader.header, named or reader.header.model
    if foreign != ForeignOptions():
        raise ValueError(f"{source} is jaxvae's own, and says what it holds; drop the options for other tools' latents")
    if not model:
        raise ValueError(f"{source} does not name its model, which is of the family {header.family}; pass --model")
    try:
        loaded = load(model)
    except FileNotFoundError as error:
        if named:
            raise
        raise ValueError(f"{source} was encoded by {model}, which is not here; name it with --model") from error
    _check_decodes(reader, loaded.vae, model)
    return _OpenedLatents(model, loaded, header, reader)


def _open_foreign(
    source: Path, model: str | None, foreign: ForeignOptions, load: Callable[[str], LoadedModel]
) -> _OpenedLatents:
    file = ForeignLatents(source, foreign.tensor)
    if model is None:
        raise ValueError(f"{source} is from another tool, and does not name its model; pass --model")
    loaded = load(model)
    loaded.read_weights()  # Some families keep their latents' statistics among them.
    latents, header = file.latents(loaded.vae, layout=foreign.layout, normalized=foreign.normalized, item=foreign.item)
    return _OpenedLatents(model, loaded, header, latents.reshape(-1, *latents.shape[-3:]))


def _check_decodes(reader: LatentReader, vae: VAE, model: str) -> None:
    header, encoder = reader.header, reader.header.model or "an unnamed model"
    if header.family != vae.family and interop_of(vae).distilled_on == "normalized":
        raise ValueError(
            f"{reader.path} holds raw {header.family} latents, but {model} is a {vae.family}, which takes only "
            "normalised ones; decode them with the model that encoded them"
        )
    if header.family != vae.family:
        raise ValueError(
            f"{reader.path} holds {header.family} latents from {encoder}, but {model} is {vae.family}; "
            "name the model that encoded them with --model, or its family with --family"
        )
    expected = latent_shape(vae, header.frames, header.clip)
    if header.shape != expected:
        raise ValueError(
            f"{reader.path} holds latents of shape {header.shape} from {encoder}, but for that clip {model} takes "
            f"{expected}; name the model that encoded them with --model"
        )


def _check_encoder(source: Path, header: LatentHeader, vae: VAE, model: str) -> None:
    """Refuses a model whose encoder did not make the latents. A fine-tuned decoder comes with the same encoder."""
    if is_preview(header.family, vae):
        return
    own = fingerprint(vae) if header.encoder else ""
    if are_other_encoders(header.encoder, own):
        raise ValueError(
            f"{source} was made by the encoder of {header.model or f'another {header.family}'}, and {model} has "
            "another; name the model that encoded it with --model, or if the two share one latent space, pass "
            "--any-encoder"
        )
    if not own and header.model not in (model, ""):
        note(f"these latents came from {header.model}, and no fingerprint can show that {model} belongs to them")
