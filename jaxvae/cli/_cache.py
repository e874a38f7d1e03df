"""Implements `jaxvae cache`."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import jax
from tqdm import tqdm
from typer import Argument, Exit, Option

from jaxvae.cli._options import (
    FileFormat,
    Fps,
    Json,
    LoadOptions,
    Model,
    RunOptions,
    Start,
    grouped,
    parse_rate,
    parse_size,
)
from jaxvae.cli._report import describe_mesh, note, progress, report, say, timed
from jaxvae.cli._setup import load_model
from jaxvae.planning import make_mesh
from jaxvae.runtime.options import Options
from jaxvae.video import LatentWriter, caching

_KEPT = "whose sources were skipped, are out of reach, or may lie in another folder"

_IGNORED = "that are neither named like videos or pictures, nor their captions"
_SECONDS_BETWEEN_LINES = 30
_WAIT_FOR_OTHERS = 7 * 24 * 3600  # In seconds. A process that has finished its share waits for the rest.


_reading = functools.partial(grouped, "Reading")


def cache(
    source: Annotated[Path, Argument(metavar="VIDEOS", help="A folder with videos and pictures at any depth.")],
    target: Annotated[Path, Argument(metavar="OUT", help="The folder for the latent files.")],
    model: Model,
    running: RunOptions,
    loading: LoadOptions,
    size: Annotated[list[str] | None, _reading("HEIGHTxWIDTH. Give several, and each file takes the nearest.")] = None,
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
    distributed: Annotated[bool, grouped("Running", "Join a job of several processes first.", "--distributed")] = False,
    json: Json = False,
) -> None:
    """Encode every video and picture under a folder, with its caption. A second run does only what has changed."""
    sizes = tuple(sorted({parse_size(text) for text in size or []}))
    most_clips, rate = _parse_clips(clips), parse_rate(fps, "--fps")
    if running.memory is not None or running.timestep is not None:
        raise ValueError("cache takes neither --memory nor --timestep; to use less memory, pass --chunk 1")
    inputs = caching.SourceFolder(source)
    for flag, is_given in {"--start": start, "--fps": rate, "--clips": most_clips != 1}.items():
        if is_given and inputs.holds_only_pictures:
            raise ValueError(f"{flag} is for videos, and has no effect on {source}, which holds only pictures; drop it")
    settings = caching.CacheSettings(sizes, float(start), frames, most_clips, rate, save_dtype)
    if distributed:
        jax.distributed.initialize(shutdown_timeout_seconds=_WAIT_FOR_OTHERS)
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
    with timed() as timing, _watching(len(inputs.shard)) as watch:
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


@contextmanager
def _watching(sources: int) -> Iterator[Callable[[caching.CacheStats, str | None], None]]:
    """Yields a function that shows progress: as a bar on a terminal, and in a log as a line now and then."""
    started = said = time.monotonic()
    with progress("cache", sources, "file") as bar:

        def watch(stats: caching.CacheStats, skipped: str | None) -> None:
            nonlocal said
            if skipped is not None:
                say(f"skipped: {' '.join(skipped.splitlines())}")
            done, now = math.floor(stats.done), time.monotonic()
            if not bar.disable:
                bar.set_postfix(written=stats.written, refresh=False)
                bar.update(done - bar.n)
            elif now - said > _SECONDS_BETWEEN_LINES:
                said = now
                say(f"{done} of {stats.sources} done after {tqdm.format_interval(now - started)}")

        yield watch
