"""Implements `jaxvae plan`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import jax
from typer import Argument, Option

from jaxvae import planning
from jaxvae.cli._options import Json, LoadOptions, Model, ReadOptions, RunOptions
from jaxvae.cli._report import describe_mesh, progress, report
from jaxvae.cli._setup import DIRECTIONS, explaining_memory_errors, load_model, make_runner, plan_run, plan_within
from jaxvae.planning import parse_bytes
from jaxvae.video import Clip


def plan(
    subject: Annotated[
        str,
        Argument(
            metavar="SIZE", help="FRAMESxHEIGHTxWIDTH like 81x480x832, HEIGHTxWIDTH, or a clip to take the size from."
        ),
    ],
    model: Model,
    reading: ReadOptions,
    running: RunOptions,
    loading: LoadOptions,
    only: Annotated[Literal["encode", "decode"] | None, Option(help="Plan one direction, not both.")] = None,
    whole: Annotated[bool, Option("--whole", help="Plan one call on the whole clip, as vae.decode(z) makes.")] = False,
    json: Json = False,
) -> None:
    """Print the shapes, memory per device and bytes exchanged for a size, without running it."""
    runner = make_runner(load_model(model, loading, running), running, *_parse_size(subject, reading))
    budget = None if running.memory is None else parse_bytes(running.memory)
    directions, plans = [only] if only else list(DIRECTIONS), []
    running.check_effect(runner.vae, directions)
    with progress("compiling", len(directions), "direction") as bar, explaining_memory_errors(runner, directions):
        for direction in directions:
            if whole or budget is None:
                plans.append(plan_run(runner, direction, budget, whole=whole))
            else:
                plans += plan_within(runner, [direction], budget)
            bar.update()
    vae, device = runner.vae, jax.devices()[0].device_kind
    modes = ["whole" if whole else runner.mode(direction) for direction in directions]
    facts = {"family": vae.family, "dtype": vae.dtype.name, "device": device, "mesh": describe_mesh(runner.mesh)}
    details = {plan.direction: {"mode": mode, **_facts(plan)} for plan, mode in zip(plans, modes, strict=True)}
    lines = [f"{vae.family} in {vae.dtype.name} on {device}"]
    lines += [str(plan).replace("\n", f", {mode}\n", 1) for plan, mode in zip(plans, modes, strict=True)]
    report(facts | details, lines, as_json=json)


def _facts(plan: planning.Plan) -> dict[str, object]:
    facts = {name: value for name, value in vars(plan).items() if name not in ("direction", "mesh")}
    return facts | {"tiles": plan.tiles and vars(plan.tiles), "memory_bytes": plan.memory_bytes}


def _parse_size(text: str, reading: ReadOptions) -> tuple[int, Clip]:
    if match := re.fullmatch(r"(?:([1-9][0-9]{0,6})x)?([0-9]{1,9})x([0-9]{1,9})", text):
        frames, height, width = (int(number) for number in match.groups("1"))
        if reading != ReadOptions():
            raise ValueError(f"the options for reading need a clip, but {text} is a size; drop them")
        return frames, Clip(height, width)
    if not Path(text).exists():
        raise ValueError(f"{text} is neither a file nor a size; write FRAMESxHEIGHTxWIDTH, like 81x480x832")
    reader = reading.open(Path(text))
    return reader.expected_frames, reader.clip
