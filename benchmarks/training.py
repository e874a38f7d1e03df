"""Times gradients through Wan 2.1 beside diffusers in bfloat16, on the same random weights at the published config.

    python -m benchmarks.training [WORK ...] [--implementation xla] [--json FILE] [--profile]

`step` is the loss and the gradient of every weight, through encoder and decoder, with float32 weights; diffusers runs
under autocast. `latents` is the gradient to the latents through a frozen decoder, with `remat`; diffusers cannot hold
that either, so it gets a checkpoint round each latent frame. Memory leaves out the weights, the input and the gradient.

Each work has a process of its own and an empty compilation cache. The processes compile side by side, and then take
turns on the device. It fails if the error of jaxvae's gradient against float32 is larger than diffusers'.
"""

import argparse
import concurrent.futures
import copy
import dataclasses
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Row, median_seconds
from benchmarks.first_call import TRAINING_CLIP, hold_to
from benchmarks.speed import judged

Gradients = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Work:
    size: tuple[int, int, int]
    """Of the pixels."""
    trains: bool
    checked_frames: int
    """The error is taken with a loss on so many frames at the start, which is what diffusers holds in float32."""


WORKS = {"step": Work(TRAINING_CLIP, True, TRAINING_CLIP[0]), "latents": Work((33, 480, 832), False, 9)}


class Sides:
    """One work's mean squared error and its gradient, in both libraries."""

    def __init__(self, work: Work, config: dict[str, Any], implementation: str | None) -> None:
        import jax

        import jaxvae
        from tests import reference

        self.work, self.implementation, self.model = work, implementation, reference.torch_model(config)
        self.vae = jaxvae.from_torch(self.model, dtype="bfloat16", param_dtype="float32" if work.trains else None)
        self.video = reference.random(1, *work.size, 3)
        self.z = np.random.default_rng(0).standard_normal(self.vae.latent_shape(self.video.shape), np.float32)
        self.checked_latents = self.vae.latent_shape((1, work.checked_frames, *self.video.shape[2:]))[1]
        self.on_gpu = jax.default_backend() == "gpu"

    def _arguments(self, frames: int) -> Any:
        import jax

        counted = np.arange(self.work.size[0]).reshape(1, -1, 1, 1, 1) < frames
        shares = (counted / self.video[:, :frames].size).astype(np.float32)
        return jax.block_until_ready(jax.device_put((self.vae, self.z, self.video, shares)))

    def compile(self) -> Row:
        import jax
        import jax.numpy as jnp

        trains, implementation = self.work.trains, self.implementation

        def loss(vae: Any, z: jax.Array, video: jax.Array, shares: jax.Array) -> jax.Array:
            z = vae.encode(video, implementation=implementation).mean if trains else z
            y = vae.decode(z, implementation=implementation, remat=not trains)
            return jnp.sum(shares * jnp.square(y.astype(jnp.float32) - video))

        arguments, start = self._arguments(self.work.size[0]), time.perf_counter()
        self.program: Any = jax.jit(jax.value_and_grad(loss, 0 if trains else 1)).lower(*arguments).compile()
        seconds, working = time.perf_counter() - start, self.program.memory_analysis().temp_size_in_bytes
        return {"compile_seconds": seconds, "working_gib": working / 2**30}

    def jaxvae(self, profile: bool) -> tuple[Row, Gradients]:
        import jax

        from benchmarks.kernel_times import kernel_times
        from jaxvae.checkpoints import state_dict

        _, gradient = jax.device_get(self.program(*self._arguments(self.work.checked_frames)))
        gradients = state_dict(gradient) if self.work.trains else {"z": gradient[:, : self.checked_latents]}
        arguments = self._arguments(self.work.size[0])

        def call() -> Any:
            return jax.block_until_ready(self.program(*arguments))

        row: Row = {"seconds": median_seconds(call)}
        return row | ({"profile": kernel_times(call)[:16]} if profile else {}), gradients

    def diffusers(self) -> tuple[Row, Gradients, Gradients]:
        """Its figures, its gradient, and the gradient in true float32."""
        import torch

        from tests import reference

        def checked(half: bool) -> Gradients:
            gradients = self._their_call(self.work.checked_frames, self.checked_latents, half=half)()
            return {name: reference.from_torch(y) if name == "z" else y.cpu().numpy() for name, y in gradients.items()}

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = checked(half=False)
        theirs, call = checked(half=True), self._their_call(self.work.size[0], self.z.shape[1], half=True)
        if not self.on_gpu:
            return {"diffusers_seconds": median_seconds(call)}, theirs, truth
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() + sum(y.nbytes for y in theirs.values())
        row = {"diffusers_seconds": median_seconds(call)}
        return row | {"diffusers_gib": (torch.cuda.max_memory_allocated() - held) / 2**30}, theirs, truth

    def _their_call(self, frames: int, latents: int, *, half: bool) -> Callable[[], dict[str, Any]]:
        import torch

        from tests import reference

        device, trains = "cuda" if self.on_gpu else "cpu", self.work.trains
        dtype = torch.bfloat16 if half and not trains else torch.float32
        model = reference.cast(copy.deepcopy(self.model).to(device), dtype).requires_grad_(trains)
        video = reference.to_torch(self.video[:, :frames]).contiguous().to(device)
        z = reference.to_torch(self.z[:, :latents]).contiguous().to(device, dtype).requires_grad_()
        inputs = dict(model.named_parameters()) if trains else {"z": z}

        def call() -> dict[str, Any]:
            with torch.autocast(device, torch.bfloat16, enabled=half and trains):
                y = model.decode(model.encode(video).latent_dist.mean).sample if trains else checkpointed(model, z)
            gradients = torch.autograd.grad((y.float() - video).square().mean(), list(inputs.values()))
            if self.on_gpu:
                torch.cuda.synchronize()
            return dict(zip(inputs, gradients, strict=True))

        return call


def checkpointed(model: Any, z: Any) -> Any:
    """diffusers' Wan decoder, which has no checkpoints of its own, with each latent frame's work recomputed."""
    import torch
    from torch.utils.checkpoint import checkpoint

    def step(frame: Any, is_first: bool, *state: Any) -> tuple[Any, list[Any]]:
        updated = list(state)
        return model.decoder(frame, feat_cache=updated, feat_idx=[0], first_chunk=is_first), updated

    model.clear_cache()
    parts, state = [], model._feat_map
    for i, frame in enumerate(model.post_quant_conv(z).split(1, 2)):
        y, state = checkpoint(step, frame, i == 0, *state, use_reentrant=False)
        parts.append(y)
    return torch.cat(parts, 2).clamp(-1, 1)


def error(gradients: Gradients, truth: Gradients) -> float:
    """Of all the arrays, as one vector."""
    squares = sum(np.square(np.float32(gradients[name]) - y).sum(dtype=np.float64) for name, y in truth.items())
    return float(np.sqrt(squares / sum(np.square(y).sum(dtype=np.float64) for y in truth.values())))


def measure(work: Work, arguments: argparse.Namespace, compiled: Any, turn: Any) -> Row:
    """Runs in the work's own process."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    try:
        import torch

        from tests import reference

        sides = Sides(work, reference.config("wan2.1", published=True), arguments.implementation)
        row = sides.compile()
    finally:
        compiled.wait()
    with turn:
        their_row, theirs, truth = sides.diffusers()
        torch.cuda.empty_cache()  # diffusers goes first because PyTorch gives its memory back, which JAX does not.
        our_row, ours = sides.jaxvae(arguments.profile)
    row |= our_row | their_row | {"ratio": their_row["diffusers_seconds"] / our_row["seconds"]}
    return judged(row | {"error": error(ours, truth), "diffusers_error": error(theirs, truth)}, "bfloat16")


COLUMNS = {
    "seconds": ".4f",
    "diffusers_seconds": ".4f",
    "ratio": ".2f",
    "working_gib": ".2f",
    "diffusers_gib": ".1f",
    "compile_seconds": ".1f",
    "error": ".2e",
    "diffusers_error": ".2e",
}


def show(name: str, row: Row) -> None:
    cells = {column: format(row[column], style) if column in row else "-" for column, style in COLUMNS.items()}
    print(f"{name:8}", *(cell.rjust(max(len(column), 8)) for column, cell in cells.items()))
    for kernel, count, seconds in row.get("profile", ()):
        print(f"    {1e3 * seconds:7.2f} ms  x{count:<5} {kernel}")
    print(row.get("failure", ""), end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=f"of {', '.join(WORKS)}; by default both")
    parser.add_argument("--implementation", help="a back end; by default the fastest")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the time")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(WORKS):
        parser.error(f"unknown works {sorted(unknown)}; choose from {list(WORKS)}")

    context, count, rows = multiprocessing.get_context("spawn"), len(arguments.works), {}
    pool = concurrent.futures.ProcessPoolExecutor(count, context, hold_to, (None,), max_tasks_per_child=1)
    with context.Manager() as manager, pool:
        shared = arguments, manager.Barrier(count), manager.Lock()
        runs = {pool.submit(measure, WORKS[name], *shared): name for name in arguments.works}
        print(" " * 8, *(column.rjust(8) for column in COLUMNS))
        for run in concurrent.futures.as_completed(runs):
            fault = run.exception()
            rows[runs[run]] = {"failure": f"{fault.__cause__ or fault}\n"[-1500:]} if fault else run.result()
            show(runs[run], rows[runs[run]])
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    raise SystemExit(any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    main()
