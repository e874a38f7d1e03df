"""Times jaxvae beside diffusers, on the same random weights at the published configs.

    python -m benchmarks.speed [WORK ...] [--json FILE] [--profile] [--compile-together]

Each work has a process of its own, so that first calls are cold and memory is returned. The processes build their
models side by side and then take turns on the device. Input and output stay on the device; times are medians.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.works import CPU_WORKS, WORKS, Work

Row = dict[str, Any]


def median_seconds(fn: Callable[[], Any]) -> float:
    """Of at least 3 warm runs, and more while they take under 2 seconds together."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Program(NamedTuple):
    compiled: Any
    arguments: tuple[Any, ...]
    seconds: float
    """Of tracing and compiling."""


class Bench:
    """One work's model and input."""

    def __init__(self, work: Work) -> None:
        import jax
        import numpy as np

        from jaxvae.families import abstract_model, record_for
        from tests import reference

        self.work, config = work, reference.config(work.config, published=True)
        self.config, sizes = config, abstract_model(config)
        self.model = reference.torch_model(config) if record_for(config).in_diffusers else None
        pixels = (1, *work.size, sizes.pixel_channels)
        self.frames = work.size[0] if sizes.is_video else 1
        if work.direction == "encode":
            self.x = reference.random(*pixels)
        else:
            self.x = np.random.default_rng(0).standard_normal(sizes.latent_shape(pixels), np.float32)
        self.on_gpu = jax.default_backend() == "gpu"
        latents = work.checked_latents
        frames = latents and (latents - 1) * sizes.time_ratio + 1
        self.checked_in, self.checked_out = (frames, latents) if work.direction == "encode" else (latents, frames)
        self.programs: dict[str, Program] = {}

    def _ours(self, dtype: str) -> tuple[Any, Any]:
        import jax
        from flax import nnx

        import jaxvae

        if self.model is None:
            vae = jaxvae.models.build(self.config, dtype=dtype, rngs=nnx.Rngs(0))
        else:
            vae = jaxvae.from_torch(self.model, dtype=dtype)
        return jax.block_until_ready((vae, jax.device_put(self.x.astype(dtype))))

    def first_call(self) -> float:
        import jax

        vae, x = self._ours(self.work.dtype)
        start = time.perf_counter()
        jax.block_until_ready(getattr(vae, self.work.direction)(x))
        return time.perf_counter() - start

    def compile(self, variant: str) -> Program:
        import jax

        options = dict(self.work.variants[variant])
        dtype, step = options.pop("dtype", self.work.dtype), options.pop("step", False)
        vae, x = self._ours(dtype)

        def call(vae: Any, x: Any, *state: Any) -> Any:
            y = getattr(vae, f"{self.work.direction}_step" if step else self.work.direction)(x, *state, **options)
            return y.mean if self.work.direction == "encode" else y

        arguments = (vae, x[:, 1:2], call(vae, x[:, :1])[1]) if step else (vae, x)
        start = time.perf_counter()
        return Program(jax.jit(call).lower(*arguments).compile(), arguments, time.perf_counter() - start)

    def jaxvae(self, variant: str, profile: bool) -> tuple[Row, Any]:
        """Our figures, and our result unless it is one step's."""
        import jax
        import numpy as np

        from benchmarks.kernel_times import kernel_times

        alone = variant not in self.programs
        program = self.compile(variant) if alone else self.programs.pop(variant)

        def call() -> Any:
            return jax.block_until_ready(program.compiled(*program.arguments))

        start = time.perf_counter()
        y = call()
        row: Row = {"first_call": program.seconds + time.perf_counter() - start} if alone else {}
        y = None if isinstance(y, tuple) else np.asarray(y)[:, : self.checked_out].astype(np.float32)
        row["seconds"] = median_seconds(call)
        if y is not None and self.frames > 1:
            row["frames_a_second"] = self.frames / row["seconds"]
        row["working_gib"] = program.compiled.memory_analysis().temp_size_in_bytes / 2**30
        if profile:
            row["profile"] = kernel_times(call)[:10]
        return row, y

    def diffusers(self) -> tuple[Row, Any, Any]:
        """Its figures, its result, and the result in true float32."""
        import torch

        from tests import reference

        model = copy.deepcopy(self.model).to("cuda" if self.on_gpu else "cpu")
        x = reference.to_torch(self.x).contiguous().to(model.device)

        def call(x: Any) -> Any:
            y = getattr(model, self.work.direction)(x, return_dict=False)[0]
            y = y if torch.is_tensor(y) else y.mean
            if self.on_gpu:
                torch.cuda.synchronize()
            return y

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = reference.from_torch(call(x[:, :, : self.checked_in]).cpu())
        dtype = getattr(torch, self.work.dtype)
        model, x = model.to(dtype), x.to(dtype)
        y = reference.from_torch(call(x)[:, :, : self.checked_out].cpu())
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        row = {"diffusers_seconds": median_seconds(lambda: call(x))}
        if self.on_gpu:
            row["diffusers_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return row, y, truth


def measure(name: str, bench: Bench, profile: bool) -> list[Row]:
    import torch

    from tests.reference import relative_error

    rows: list[Row] = []
    theirs, y, truth = {}, None, None
    try:
        if bench.work.compare:
            theirs, y, truth = bench.diffusers()
    except RuntimeError as error:  # Such as running out of memory, which need not cost our own figures.
        rows.append({"work": f"{name} diffusers", "failure": f"{str(error)[:200]}\n"})
    torch.cuda.empty_cache()  # diffusers goes first because PyTorch gives its memory back, which JAX does not.
    for variant in bench.work.variants:
        row, result = bench.jaxvae(variant, profile)
        if truth is not None and result is not None:
            row |= theirs | {"error": relative_error(result, truth), "diffusers_error": relative_error(y, truth)}
            row["ratio"] = row["diffusers_seconds"] / row["seconds"]
        rows.append({"work": f"{name} {variant}".strip(), **row})
    return rows


def worker(name: str, first_call: str | None, cache: str, arguments: argparse.Namespace, pipe: Any) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if first_call:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    try:
        bench = Bench((WORKS | CPU_WORKS)[name])
        # XLA picks its convolutions by timing them, and keeps the scratch memory. So a program made of those, as in
        # float32, needs the device to itself.
        if arguments.compile_together and not first_call and bench.work.dtype != "float32":
            ahead = [variant for variant, options in bench.work.variants.items() if "implementation" not in options]
            bench.programs = {variant: bench.compile(variant) for variant in ahead}
        pipe.send("ready")
        pipe.recv()
        if first_call:
            pipe.send([{"work": f"{name} {first_call}", "first_call": bench.first_call()}])
        else:
            pipe.send(measure(name, bench, arguments.profile))
    except Exception:
        pipe.send([{"work": name, "failure": traceback.format_exc()[-600:]}])
    os._exit(0)


def receive(pipe: Any, name: str) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return [{"work": name, "failure": "Its process died.\n"}]


COLUMNS = {
    "seconds": ".4f",
    "frames_a_second": ".0f",
    "diffusers_seconds": ".4f",
    "ratio": ".2f",
    "first_call": ".1f",
    "working_gib": ".2f",
    "diffusers_peak_gib": ".1f",
    "error": ".1e",
    "diffusers_error": ".1e",
}


def show(row: Row) -> None:
    cells = (format(row[name], style) if name in row else "-" for name, style in COLUMNS.items())
    print(f"{row['work']:24}", *(cell.rjust(len(name) + 1) for cell, name in zip(cells, COLUMNS, strict=True)))
    if "profile" in row:
        print("   ", "; ".join(f"{name} x{count} {1e3 * seconds:.1f} ms" for name, count, seconds in row["profile"]))
    print(row.get("failure", ""), end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"of {', '.join(WORKS | CPU_WORKS)}; by default all the GPU's")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the time")
    parser.add_argument(
        "--compile-together",
        action="store_true",
        help="quicker on many cores, but the works must all fit on the device at once, with XLA's scratch memory",
    )
    arguments = parser.parse_args()
    names = arguments.works or list(WORKS)
    if unknown := set(names) - set(WORKS | CPU_WORKS):
        parser.error(f"unknown works {sorted(unknown)}; choose from {list(WORKS | CPU_WORKS)}")
    first_calls = {"wan2.1-480p": ("cold", "warm cache")}
    turns = [(name, first_call) for name in names for first_call in (None, *first_calls.get(name, ()))]

    context, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as cache:
        workers = []
        for name, first_call in turns:
            ours, theirs = context.Pipe()
            options = (name, first_call, cache, arguments, theirs)
            workers.append((context.Process(target=worker, args=options, name=name, daemon=True), ours))
            workers[-1][0].start()
            theirs.close()
        greetings = [receive(pipe, process.name) for process, pipe in workers]
        print(" " * 24, *(f" {name}" for name in COLUMNS))
        for (process, pipe), message in zip(workers, greetings, strict=True):
            if message == "ready":
                pipe.send("go")
                message = receive(pipe, process.name)
            process.join()
            for row in message:
                show(row)
            rows += message
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    raise SystemExit(any("failure" in row for row in rows))


if __name__ == "__main__":
    main()
