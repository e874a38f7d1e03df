"""Implements `jaxvae cache`."""

import functools
import math
import sys
from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Exit, Option

from jaxvae.cli._options import (
    Distributed,
    FileFormat,
    Fps,
    Json,
    LoadOptions,
    Model,
    RunOptions,
    Sizes,
    Start,
    grouped,
    list_sources,
    parse_rate,
    parse_size,
)
from jaxvae.cli._report import describe_mesh, long_progress, note, report, say_skipped, timed
from jaxvae.cli._setup import join_job, load_model
from jaxvae.planning import make_mesh
from jaxvae.runtime.options import Options
from jaxvae.video import LatentWriter, caching

_KEPT = "whose sources were skipped, are out of reach, or may lie in another folder"

_IGNORED = "that are neither named like videos or pictures, nor their captions"
_WAIT_FOR_OTHERS = 7 * 24 * 3600  # In seconds. A process that has finished its share waits for the rest.


_reading = functools.partial(grouped, "Reading")


def cache(
    source: Annotated[Path, Argument(metavar="VIDEOS", help="A folder with videos and pictures at any depth.")],
    target: Annotated[Path, Argument(metavar="OUT", help="The folder for the latent files.")],
    model: Model,
    running: RunOptions,
    loading: LoadOptions,
    size: Sizes = None,
    frames: Annotated[int | None, _reading("The length of a clip. Default: the whole video.", min=1)] = None,
    clips: Annotated[str, _reading("The most clips from a video: a number, or all.")] = "1",
    start: Start = 0,
    fps: Fps = None,
    format: FileFormat = None,
    save_dtype: Annotated[str, Option(help="Of the stored latents: float32, bfloat16 or float16.")] = "float32",
    prune: Annotated[bool, Option("--prune", help="Delete files from earlier runs that no source gives now.")] = False,
    adopt: Annotated[
        bool, Option("--adopt", help="Take every file that cache wrote in OUT as made from VIDEOS.")
    ] = False,
    batch: Annotated[int, grouped("Running", "Clips at once on each device.", min=1)] = 1,
    distributed: Distributed = False,
    json: Json = False,
) -> None:
    """Encode every video and picture under a folder, with its caption. A second run does only what has changed."""
    sizes = tuple(sorted({parse_size(text) for text in size or []}))
    most_clips, rate = _parse_clips(clips), parse_rate(fps, "--fps")
    if running.memory is not None or running.timestep is not None:
        raise ValueError("cache takes neither --memory nor --timestep; to use less memory, pass --chunk 1")
    if source.is_file():
        raise ValueError(f"{source} is a file, but cache takes a folder; `jaxvae encode` takes one clip")
    inputs = list_sources(source, {"--start": start, "--fps": rate, "--clips": most_clips != 1})
    settings = caching.CacheSettings(sizes, float(start), frames, most_clips, rate, save_dtype)
    if distributed:
        join_job(shutdown_timeout_seconds=_WAIT_FOR_OTHERS)
    vae, axes, devices, read_weights = load_model(model, loading, running)
    if vae.is_framewise and running.chunk is not None:
        raise ValueError(f"--chunk has no effect here, since {vae.family} takes frames singly; use --batch")
    running.check_effect(vae, ["encode"])
    read_weights()
    if axes is None or running.mesh is None:
        axes = {"batch": running.devices or jax.local_device_count()}
    if math.prod(axes.values()) > jax.local_device_count():
        raise ValueError(f"each process has its own mesh here, of at most {jax.local_device_count()} devices")
    mesh = make_mesh(axes, jax.local_devices())
    options: Options = {"mesh": mesh, "chunk": running.chunk, "implementation": running.implementation}
    with timed() as timing, long_progress("cache", len(inputs.shard), "file") as show:

        def watch(stats: caching.CacheStats, skipped: str | None) -> None:
            if skipped is not None:
                say_skipped(skipped)
            show(math.floor(stats.done), written=stats.written)

        writer = LatentWriter(vae, format or "jaxvae")
        encoder = caching.BatchEncoder(vae, batch, options, running.tiles or None)
        stats = caching.CacheRun(inputs, target, writer, encoder, settings, model, adopt, watch).run(prune=prune)
    if stats.leftovers and not prune:
        count, first = len(stats.leftovers), stats.leftovers[0]
        note(f"no source gives {count} of the files in {target} now, such as {first}; --prune deletes them")
    facts = {
        "output": str(target),
        **{name: getattr(stats, name) for name in ("sources", "written", "current", "short", "failed")},
        "pruned" if prune else "leftovers": len(stats.leftovers),
        "kept": len(stats.kept),
        "mixed": [str(path) for path in stats.mixed],
        "ignored": inputs.ignored,
        "dtype": vae.dtype.name,
        "device": devices[0].device_kind,
        "mesh": describe_mesh(mesh),
        "process": jax.process_index(),
        **vars(timing),
    }
    share = f" (process {jax.process_index()} of {jax.process_count()})" if jax.process_count() > 1 else ""
    lines = [
        f"Cached {source} in {target}{share}: {stats.written} files written, {stats.current} up to date",
        f"Sources: {stats.sources}, of which {len(stats.short)} too short and {len(stats.failed)} failed",
        *(f"  failed: {name}" for name in stats.failed),
        *([f"Ignored: {inputs.ignored} files {_IGNORED}"] if inputs.ignored else []),
        *([f"Deleted: {len(stats.leftovers)} files from earlier runs"] if prune else []),
        *([f"Kept: {len(stats.kept)} files {_KEPT}, such as {stats.kept[0]}"] if stats.kept else []),
        f"Time: {timing}",
    ]
    report(facts, lines, as_json=json)
    if stats.mixed:
        remedy = "--prune deletes them" if set(stats.mixed) <= set(stats.leftovers) else "delete them or move them away"
        raise ValueError(
            f"{target} still holds {len(stats.mixed)} files from another encoder, such as {stats.mixed[0]}, so it "
            f"is not one data set; {remedy}"
        )
    if stats.failed or not (stats.written or stats.current or not stats.sources):
        raise Exit(1)


def _parse_clips(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and 0 < int(text) <= sys.maxsize):
        raise ValueError(f"--clips {text} must be a whole number, at least 1, or all")
    return None if text == "all" else int(text)
