"""Times jaxvae beside diffusers, on the same random weights at the published configs.

    python -m benchmarks.speed [WORK[:VARIANT,...] ...] [--json FILE] [--profile] [--peer none|eager|compiled]
    python -m benchmarks.speed --publish

Each work has a process of its own, so that memory is returned. A few processes at a time build and compile their models
side by side, and then take turns on the device. Input and output stay on the device; times are medians.
The compiled peer is diffusers with channels-last weights, cuDNN's autotuning, and `torch.compile` on its network.

It fails if, in half precision, jaxvae's error against float32 is larger than diffusers'.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, Row
from benchmarks.publish import publish
from benchmarks.works import ALSO_PUBLISHED, CPU_WORKS, WORKS


def judged(row: Row, dtype: str) -> Row:
    """In float32 both libraries multiply in TensorFloat-32, and neither has a claim to be nearer."""
    if dtype == "float32" or row["error"] <= row["diffusers_error"]:
        return row
    return row | {"failure": f"The error of {row['error']:.2e} passes diffusers' {row['diffusers_error']:.2e}.\n"}


def measure(name: str, variants: list[str], bench: Bench, arguments: argparse.Namespace) -> Iterator[Row]:
    import torch

    from tests.reference import relative_error

    theirs, y, truth = {}, None, None
    try:
        if bench.work.compare:
            theirs, y, truth = bench.diffusers(timed=arguments.peer != "none")
    except RuntimeError as error:  # Such as running out of memory, which need not cost our own figures.
        yield {"work": f"{name} diffusers", "failure": f"{str(error)[:200]}\n"}
    torch.cuda.empty_cache()  # diffusers goes first because PyTorch gives its memory back, which JAX does not.
    for variant in variants:
        row, result = bench.jaxvae(variant, arguments.profile)
        if truth is not None and result is not None:
            errors = {"error": relative_error(result, truth), "diffusers_error": relative_error(y, truth)}
            times = [seconds for key, seconds in theirs.items() if key.endswith("_seconds")]
            ratio = {"ratio": min(times) / row["seconds"]} if times else {}
            row = judged(row | theirs | errors | ratio, bench.work.dtype)
        yield {"work": f"{name}:{variant}", **row}


def worker(name: str, variants: list[str], arguments: argparse.Namespace, pipe: Any) -> None:
    """Sends None when it is ready, waits for its turn, and then sends each row as it is measured."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAXVAE_WORKERS"] = "0"  # The works are lowered side by side as it is.
    work = (WORKS | CPU_WORKS)[name]
    # In float32, XLA's autotuning takes all the memory that it may, and JAX never gives that back.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.25" if work.dtype == "float32" else "0.95")
    try:
        bench = Bench(work)
        for variant in variants:
            bench.compile(variant)
        faults = []
        try:
            if arguments.peer == "compiled" and work.compare:
                bench.compile_peer()
        except RuntimeError as error:  # The other figures can still be taken.
            faults.append({"work": f"{name} compiled", "failure": f"{str(error)[:200]}\n"})
        pipe.send(None)
        pipe.recv()
        for row in itertools.chain(faults, measure(name, variants, bench, arguments)):
            pipe.send(row)
    except Exception:
        pipe.send({"work": name, "failure": traceback.format_exc()[-1200:]})
    os._exit(0)


def take_turn(process: Any, pipe: Any) -> Iterator[Row]:
    with contextlib.suppress(ConnectionError):  # It has failed already, and its message is waiting.
        pipe.send("go")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if (row := pipe.recv()) is not None:
                yield row
    process.join()
    if process.exitcode:
        yield {"work": process.name, "failure": f"Its process ended with status {process.exitcode}.\n"}


def run_together(chosen: list[tuple[str, list[str]]], arguments: argparse.Namespace) -> Iterator[Row]:
    context, workers = multiprocessing.get_context("spawn"), []
    for name, variants in chosen:
        ours, theirs = context.Pipe()
        process = context.Process(target=worker, args=(name, variants, arguments, theirs), name=name, daemon=True)
        process.start()
        theirs.close()
        workers.append((process, ours))
    for _, pipe in workers:
        pipe.poll(None)  # Nothing is timed while another compiles.
    for process, pipe in workers:
        yield from take_turn(process, pipe)


COLUMNS = {
    "seconds": ".4f",
    "frames_a_second": ".0f",
    "compiled_seconds": ".4f",
    "diffusers_seconds": ".4f",
    "ratio": ".2f",
    "working_gib": ".2f",
    "diffusers_peak_gib": ".1f",
    "error": ".1e",
    "diffusers_error": ".1e",
}


def show(row: Row) -> None:
    cells = (format(row[name], style) if name in row else "-" for name, style in COLUMNS.items())
    print(f"{row['work']:32}", *(cell.rjust(len(name) + 1) for cell, name in zip(cells, COLUMNS, strict=True)))
    if "profile" in row:
        print("   ", "; ".join(f"{name} x{count} {1e3 * seconds:.1f} ms" for name, count, seconds in row["profile"]))
    print(row.get("failure", ""), end="", flush=True)


def main() -> None:
    works = WORKS | CPU_WORKS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"of {', '.join(works)}; by default all the GPU's, with every variant")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the time")
    parser.add_argument(
        "--peer", choices=["none", "eager", "compiled"], default="compiled", help="how far to time diffusers"
    )
    parser.add_argument("--publish", action="store_true", help="write this run as the manual's whole table and chart")
    parser.add_argument("--at-once", type=int, default=4, help="works whose models share the device's memory")
    arguments = parser.parse_args()
    if arguments.publish and (arguments.works or arguments.peer != "compiled"):
        parser.error("--publish runs every work beside the compiled peer; leave out the names and --peer")
    chosen = []
    every = [name for name, work in WORKS.items() if work.is_published or not arguments.publish]
    for name, _, listed in (text.partition(":") for text in arguments.works or every):
        if name not in works:
            parser.error(f"unknown work {name!r}; choose from {list(works)}")
        variants = listed.split(",") if listed else list(works[name].variants)
        variants = ["default", *ALSO_PUBLISHED.get(name, ())] if arguments.publish else variants
        if unknown := set(variants) - set(works[name].variants):
            parser.error(f"{name} has no variants {sorted(unknown)}; choose from {list(works[name].variants)}")
        chosen.append((name, variants))

    rows = []
    print(" " * 32, *(f" {name}" for name in COLUMNS))
    for first in range(0, len(chosen), arguments.at_once):
        for row in run_together(chosen[first : first + arguments.at_once], arguments):
            show(row)
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    if failed := [row["work"] for row in rows if "failure" in row]:
        raise SystemExit(f"These failed{', so nothing is published' * arguments.publish}: {', '.join(failed)}")
    if arguments.publish:
        publish(rows)


if __name__ == "__main__":
    main()
