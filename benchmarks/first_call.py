"""Times what a user waits for in a new process with an empty compilation cache, on random weights.

    python -m benchmarks.first_call [WORK[:BACK_END] ...] [--runs 3] [--cores 2] [--together] [--checked] [--cached] ...

A run makes the work's first call, then first calls at other lengths, then one with the picture turned on its side. It
also times the warm call, whose speed and memory must not pay for these. The clock starts with the weights and the input
on the device, and stops when the result is ready there.

With --together, runs go side by side, each on --cores of its own, and make only the first call. They share the device,
on which XLA times its candidates, so each may wait somewhat longer than it would alone.
"""

import argparse
import concurrent.futures
import functools
import json
import math
import multiprocessing
import os
import queue
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.bench import median_seconds
from benchmarks.works import CPU_WORKS, WORKS, Work

Figures = dict[str, float]
TRAINING_CLIP = (17, 256, 256)


def random_model(name: str, **dtypes: str) -> Any:
    """At the published config. NumPy draws the weights, so that nothing is compiled before the clock starts."""
    import jax
    import numpy as np
    from flax import nnx

    import jaxvae
    from tests import reference

    config, generator = reference.config(name, published=True), np.random.default_rng(0)

    def draw(weight: Any) -> Any:
        noise = generator.standard_normal(weight.shape, np.float32)
        values = noise / math.sqrt(math.prod(weight.shape[:-1])) if weight.ndim > 1 else 1 + 0.1 * noise
        return jax.device_put(values.astype(weight.dtype))

    shapes = nnx.eval_shape(lambda: jaxvae.models.build(config, rngs=nnx.Rngs(0), **dtypes))
    return jax.block_until_ready(jax.tree.map(draw, shapes))


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_calls(work: Work, implementation: str | None, *, only_first: bool, checked: bool) -> Figures:
    import jax
    import numpy as np

    from jaxvae.kernels.conv.table import BACK_ENDS

    for back_end in BACK_ENDS if checked else ():
        back_end.is_tested = lambda target: False
    vae = random_model(work.config, dtype=work.dtype)
    method = getattr(vae, work.direction)

    def call_at(size: tuple[int, ...]) -> Callable[[], Any]:
        pixels = (1, *size, vae.pixel_channels)
        shape = pixels if work.direction == "encode" else vae.latent_shape(pixels)
        x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(vae.dtype)
        x = jax.block_until_ready(jax.device_put(x))
        return lambda: jax.block_until_ready(method(x, implementation=implementation))

    def label(size: tuple[int, ...]) -> str:
        return "x".join(map(str, size))

    call, (*frames, height, width) = call_at(work.size), work.size
    figures = {f"first call, {label(work.size)}": seconds(call)}
    if only_first:
        return figures
    figures["the same, warm"] = median_seconds(call)
    if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        figures["peak GiB so far, with XLA's trials"] = peak / 2**30
    if frames and vae.streaming_refusal(work.direction) is None:
        lengths = [1, 2, int(0.55 * frames[0]), int(0.6 * frames[0]), frames[0] - 4]
        valid = {vae.padded_shape((1, max(n, 1), height, width, vae.pixel_channels))[1] for n in lengths}
        for length in sorted(valid - set(frames), reverse=True):
            figures[f"then {length} frames"] = seconds(call_at((length, height, width)))
    if height != width:
        turned = (*frames, width, height)
        figures[f"then {label(turned)}"] = seconds(call_at(turned))
    return figures


def training(work: Work, implementation: str | None) -> Figures:
    import jax
    import jax.numpy as jnp

    vae = random_model(work.config, dtype=work.dtype, param_dtype="float32")
    size = TRAINING_CLIP if vae.is_video else TRAINING_CLIP[1:]

    def loss(vae: Any, x: jax.Array) -> jax.Array:
        y = vae.decode(vae.encode(x, implementation=implementation).mean, implementation=implementation)
        return jnp.mean(jnp.square(y.astype(jnp.float32) - x))

    x = jax.ShapeDtypeStruct((1, *size, vae.pixel_channels), jnp.float32)
    return {"compiling a training step": seconds(lambda: jax.jit(jax.value_and_grad(loss)).lower(vae, x).compile())}


def hold_to(cores: int | None, first: int = 0, cache: str | None = None) -> None:
    """Runs in the new process, before JAX starts its threads."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(cache is not None)
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache or "", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[first : first + cores])


def in_a_new_process(cores: int, free: queue.SimpleQueue[int], measure: Callable[[], Figures], cached: bool) -> Figures:
    """`free` holds the first of each group of cores that is not in use."""
    first, context = free.get(), multiprocessing.get_context("spawn")

    def run(cache: str | None) -> Figures:
        with concurrent.futures.ProcessPoolExecutor(1, context, hold_to, (cores, first, cache)) as process:
            return process.submit(measure).result()

    try:
        if not cached:
            return run(None)
        with tempfile.TemporaryDirectory() as cache:
            return run(cache) | {f"again: {row}": value for row, value in run(cache).items()}
    finally:
        free.put(first)


def main() -> None:
    works, cores = WORKS | CPU_WORKS, sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=["wan2.1-480p"], help=f"of {', '.join(works)}")
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each work")
    parser.add_argument("--cores", type=int, default=len(cores), help="hold each process to so many")
    parser.add_argument("--together", action="store_true", help="as many runs at once as there are cores for")
    parser.add_argument("--checked", action="store_true", help="force the check before first use, as on other GPUs")
    parser.add_argument("--cached", action="store_true", help="fill JAX's cache, and time a second process too")
    parser.add_argument("--training", action="store_true", help="compile a training step of 17x256x256 instead")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if unknown := {text.partition(":")[0] for text in arguments.works} - set(works):
        parser.error(f"unknown works {sorted(unknown)}; choose from {list(works)}")
    if not 1 <= arguments.cores <= len(cores):
        parser.error(f"--cores {arguments.cores} must be from 1 to {len(cores)}, which is what this machine has")

    at_once = len(cores) // arguments.cores if arguments.together else 1
    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for i in range(at_once):
        free.put(i * arguments.cores)
    calls = functools.partial(first_calls, only_first=arguments.together, checked=arguments.checked)
    measure = training if arguments.training else calls
    results, started = {}, {}
    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        for text in arguments.works:
            name, _, back_end = text.partition(":")
            one_run = functools.partial(measure, works[name], back_end or None)
            in_turn = functools.partial(in_a_new_process, arguments.cores, free, one_run, arguments.cached)
            started[text] = [threads.submit(in_turn) for _ in range(arguments.runs)]
        for text, futures in started.items():
            if errors := [error for future in futures if (error := future.exception())]:
                print(f"{text} failed: {errors[0]!r}", flush=True)
                continue
            runs = results[text] = [future.result() for future in futures]
            print(f"{text} on {arguments.cores} cores: seconds, as the median and then each run")
            for row in runs[0]:
                values = [run[row] for run in runs]
                print(f"  {row:36}", *(f"{value:8.3f}" for value in (statistics.median(values), *values)), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if len(results) < len(started):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
