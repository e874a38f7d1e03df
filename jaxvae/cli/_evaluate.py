"""Implements `jaxvae evaluate`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Exit, Option

from jaxvae.cli._job import guard_for, protect_inputs
from jaxvae.cli._options import (
    MODEL_HELP,
    Data,
    Fps,
    Json,
    LoadOptions,
    RunOptions,
    Sizes,
    Start,
    Vgg,
    grouped,
    list_sources,
    parse_rate,
    parse_size,
    require_package,
)
from jaxvae.cli._report import report, timed
from jaxvae.cli._setup import DIRECTIONS, check_axes, load_model
from jaxvae.cli._table import as_text, score_table
from jaxvae.files import atomic_write
from jaxvae.video import caching, check_round_trips


def evaluate(
    data: Data,
    models: Annotated[list[str], Option("--model", "-m", help=f"{MODEL_HELP} Give several to compare them.")],
    running: RunOptions,
    loading: LoadOptions,
    size: Sizes = None,
    frames: Annotated[
        int | None, grouped("Reading", "The frames to take of each video. Default: all of them.", min=1)
    ] = None,
    start: Start = 0,
    fps: Fps = None,
    lpips: Annotated[bool, Option(help="Score LPIPS too, which downloads VGG-16 once.")] = True,
    vgg: Vgg = None,
    page: Annotated[Path | None, Option("--report", help="An HTML page to write, with a plot and pictures.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the page even if it is not an earlier report on the same data.")
    ] = False,
    json: Json = False,
) -> None:
    """Score how well models reconstruct your videos and pictures: PSNR, SSIM, LPIPS, flicker and speed."""
    # These are slow to import, and the other commands do without them.
    from jaxvae import metrics
    from jaxvae.cli._evaluation import Evaluation

    sizes, rate = tuple(sorted({parse_size(text) for text in size or []})), parse_rate(fps, "--fps")
    if small := [f"{height}x{width}" for height, width in sizes if min(height, width) < metrics.SMALLEST_SIDE]:
        raise ValueError(f"--size {small[0]} is too small; the scores need {metrics.SMALLEST_SIDE} pixels a side")
    inputs = list_sources(data, {"--start": start, "--fps": rate})
    settings, guard = caching.CacheSettings(sizes, float(start), frames, 1, rate), guard_for(data, overwrite)
    if vgg is not None and not lpips:
        raise ValueError("--vgg has no effect with --no-lpips; drop one of them")
    if overwrite and page is None:
        raise ValueError("--overwrite has no effect without --report; drop it")
    if page is not None:
        require_package("matplotlib", "--report")
        for model in models:
            protect_inputs(page, inputs.media, model, loading)
        guard.check(page)
    for model in models:
        _check_model(model, loading, running)

    with timed() as timing:
        evaluation = Evaluation(
            inputs, settings, loading, running, metrics.LPIPS(vgg or metrics.VGG) if lpips else None
        )
        results = evaluation.compare(models)
    device = jax.devices()[0].device_kind
    shape = " or ".join(dict.fromkeys("x".join(map(str, result["timed_shape"])) for result in results))
    notes = [
        f"Speed: of a round trip of {shape} (frames, height, width) on {device}",
        f"Files: {len(results[0]['files'])} scored, {len(evaluation.short)} too short, {len(evaluation.failed)} failed",
    ]
    facts = {"models": results, "short": evaluation.short, "failed": evaluation.failed, "ignored": inputs.ignored}
    failed = [f"  failed: {name}" for name in evaluation.failed]
    lines = [*as_text(score_table(results)), "", *notes, *failed, f"Time: {timing}"]
    report(facts | {"device": device, **vars(timing)}, lines, as_json=json)
    if page is not None:
        from jaxvae.cli._page import render

        html = render(data, results, notes, evaluation, guard.tag)
        with atomic_write(page) as draft:
            draft.write_text(html, encoding="utf-8", errors="backslashreplace")
    if evaluation.failed:
        raise Exit(1)


def _check_model(model: str, loading: LoadOptions, running: RunOptions) -> None:
    """Finds a mistake in the last model before the first has run. It reads no weights."""
    vae, axes, *_ = load_model(model, loading, running)
    check_axes(vae, axes or {})
    running.check_effect(vae, DIRECTIONS)
    try:
        check_round_trips(vae)
    except ValueError as error:
        raise ValueError(f"{model}: {error}") from None
