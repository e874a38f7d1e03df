"""`jaxvae cache`."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
from tqdm import tqdm
from typer import Argument, Exit, Option

from jaxvae.cli._job import check_running
from jaxvae.cli._options import FileFormat, Fps, Json, Loading, Model, Running, Start, parse_rate, parse_size
from jaxvae.cli._report import describe_mesh, note, progress, report, say, timed
from jaxvae.cli._runner import Runner
from jaxvae.cli._setup import load_model
from jaxvae.planning import make_mesh
from jaxvae.video import caching
from jaxvae.video.exchange import Writer

_KEPT = "whose sources were skipped, are out of reach, or may lie in another folder"
_SECONDS_BETWEEN_LINES = 30
_WAIT_FOR_OTHERS = 7 * 24 * 3600  # In seconds. A process that has finished its share waits for the rest.


def _reading(description: str, **settings: Any) -> Any:
    return Option(help=description, rich_help_panel="Reading", **settings)


def cache(
    source: Annotated[Path, Argument(metavar="VIDEOS", help="A folder with videos and pictures at any depth.")],
    target: Annotated[Path, Argument(metavar="OUT", help="The folder for the latent files.")],
    model: Model,
    running: Running,
    loading: Loading,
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
    batch: Annotated[int, Option(min=1, help="Clips at once on each device.", rich_help_panel="Running")] = 1,
    distributed: Annotated[
        bool, Option("--distributed", help="Join a job of several processes first.", rich_help_panel="Running")
    ] = False,
    json: Json = False,
) -> None:
    """Encode every video and picture under a folder, with its caption. A second run does only what has changed."""
    sizes = tuple(sorted({parse_size(text) for text in size or []}))
    settings = caching.CacheSettings(
        sizes, float(start), frames, _parse_clips(clips), parse_rate(fps, "--fps"), save_dtype
    )
    if running.memory is not None or running.timestep is not None:
        raise ValueError("cache takes neither --memory nor --timestep; to use less memory, pass --chunk 1")
    inputs = caching.Inputs(source)
    if distributed:
        jax.distributed.initialize(shutdown_timeout_seconds=_WAIT_FOR_OTHERS)
    vae, axes, devices, read_weights = load_model(model, loading, running)
    if vae.is_framewise and running.chunk is not None:
        raise ValueError(f"--chunk has no effect here, since {vae.family} takes frames singly; use --batch")
    check_running(
        Runner(vae, read_weights, (1, 2 * vae.space_ratio, 2 * vae.space_ratio), None, {}, {}), ["encode"], running
    )
    read_weights()
    if axes is None or running.mesh is None:
        axes = {"batch": running.devices or jax.local_device_count()}
    if math.prod(axes.values()) > jax.local_device_count():
        raise ValueError(f"each process has its own mesh here, of at most {jax.local_device_count()} devices")
    mesh = make_mesh(axes, jax.local_devices())
    options = {"chunk": running.chunk, "implementation": running.implementation, "tiles": running.tiles or None}
    with timed() as timing, _watching(len(inputs.share)) as watch:
        writer = Writer(vae, format or "jaxvae")
        tally = caching.cache(
            inputs,
            target,
            writer,
            settings,
            model=model,
            mesh=mesh,
            per_device=batch,
            options=options,
            prune=prune,
            adopt=adopt,
            watch=watch,
        )
    if tally.leftovers and not prune:
        count, first = len(tally.leftovers), tally.leftovers[0]
        note(f"no source gives {count} of the files in {target} now, such as {first}; --prune deletes them")
    facts = {
        "output": str(target),
        **{name: getattr(tally, name) for name in ("sources", "written", "current", "short", "failed")},
        "pruned" if prune else "leftovers": len(tally.leftovers),
        "kept": len(tally.kept),
        "mixed": [str(path) for path in tally.mixed],
        "ignored": inputs.strays,
        "dtype": vae.dtype.name,
        "device": devices[0].device_kind,
        "mesh": describe_mesh(mesh),
        "process": jax.process_index(),
        **vars(timing),
    }
    share = f" (process {jax.process_index()} of {jax.process_count()})" if jax.process_count() > 1 else ""
    lines = [
        f"Cached {source} in {target}{share}: {tally.written} files written, {tally.current} up to date",
        f"Sources: {tally.sources}, of which {len(tally.short)} too short and {len(tally.failed)} failed",
        *(f"  failed: {name}" for name in tally.failed),
        *(
            [f"Ignored: {inputs.strays} files that are neither named like videos or pictures, nor their captions"]
            if inputs.strays
            else []
        ),
        *([f"Deleted: {len(tally.leftovers)} files from earlier runs"] if prune else []),
        *([f"Kept: {len(tally.kept)} files {_KEPT}, such as {tally.kept[0]}"] if tally.kept else []),
        f"Time: {timing}",
    ]
    report(facts, lines, as_json=json)
    if tally.mixed:
        way_out = (
            "--prune deletes them" if set(tally.mixed) <= set(tally.leftovers) else "delete them or move them away"
        )
        raise ValueError(
            f"{target} still holds {len(tally.mixed)} files from another encoder, such as {tally.mixed[0]}, so it "
            f"is not one data set; {way_out}"
        )
    if tally.failed or not (tally.written or tally.current or not tally.sources):
        raise Exit(1)


def _parse_clips(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and 0 < int(text) <= sys.maxsize):
        raise ValueError(f"--clips {text} must be a whole number, at least 1, or all")
    return None if text == "all" else int(text)


@contextmanager
def _watching(sources: int) -> Iterator[Callable[[caching.Tally, str | None], None]]:
    """A bar on a terminal, and in a log a line now and then."""
    started = said = time.monotonic()
    with progress("cache", sources, "file") as bar:

        def watch(tally: caching.Tally, skipped: str | None) -> None:
            nonlocal said
            if skipped is not None:
                say(f"skipped: {' '.join(skipped.splitlines())}")
            done, now = math.floor(tally.done), time.monotonic()
            if not bar.disable:
                bar.set_postfix(written=tally.written, refresh=False)
                bar.update(done - bar.n)
            elif now - said > _SECONDS_BETWEEN_LINES:
                said = now
                say(f"{done} of {tally.sources} done after {tqdm.format_interval(now - started)}")

        yield watch
