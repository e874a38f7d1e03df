"""Measures the host memory and time that `jaxvae.load` takes, for a published config with random weights.

    python benchmarks/load_memory.py [--model wan2.1] [--mesh 4]

Each load runs on the CPU in a process of its own, so the loaded model counts as host memory too. The figure is the
growth of the process's peak resident memory from just before the call. Exits with 1 if any is over twice the weights.
Writing the files needs PyTorch, and disk for about four copies of the weights.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).parent.parent / "tests" / "data" / "configs"
LIMIT = 2.0

# The source inside the temporary folder, what it is, and the dtype to load it in.
CASES = (
    ("vae", "diffusers folder, float32", "float32"),
    ("vae", "diffusers folder, float32", "bfloat16"),
    ("vae.pth", ".pth, float32", "float32"),
    ("everything.safetensors", "all-in-one, bfloat16, 3/4 of it not the VAE", "bfloat16"),
)


def write_checkpoints(model: str, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    from jaxvae.checkpoints import named_variables
    from jaxvae.families import abstract_model

    config = (CONFIGS / f"{model}.json").read_text()
    variables = named_variables(abstract_model(json.loads(config)))
    weights = {name: torch.rand(mapped.torch_shape) for name, mapped in variables.items()}
    (folder / "vae").mkdir()
    (folder / "vae" / "config.json").write_text(config)
    save_file(weights, folder / "vae" / "diffusion_pytorch_model.safetensors")
    torch.save(weights, folder / "vae.pth")
    denoiser = torch.ones(3 * sum(weight.numel() for weight in weights.values()), dtype=torch.bfloat16)
    halves = {f"vae.{name}": weight.bfloat16() for name, weight in weights.items()}
    save_file(halves | {"model.diffusion_model.weight": denoiser}, folder / "everything.safetensors")


def measure(source: Path, dtype: str, devices: int) -> tuple[int, int, float]:
    """The weights' bytes, the growth of peak memory in bytes, and the seconds taken."""
    import jax

    import jaxvae

    jax.config.update("jax_num_cpu_devices", devices)
    mesh = jax.make_mesh((devices,), ("height",)) if devices > 1 else None
    jax.device_put(0.0).block_until_ready()  # starts the back end
    before, start = peak_bytes(), time.perf_counter()
    vae = jaxvae.load(source, dtype=dtype, mesh=mesh)
    return sum(leaf.nbytes for leaf in jax.tree.leaves(vae)), peak_bytes() - before, time.perf_counter() - start


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """A child starts with its parent's peak, so this process never imports anything large."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="wan2.1", choices=sorted(path.stem for path in CONFIGS.glob("*.json")))
    parser.add_argument("--mesh", type=int, default=1, help="load onto this many CPU devices")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_checkpoints, args.model, Path(folder))
        print("| source | loaded as | weights | peak | ratio | time |\n|---|---|---|---|---|---|")
        for name, description, dtype in CASES:
            weights, peak, seconds = in_new_process(measure, Path(folder, name), dtype, args.mesh)
            ratios.append(peak / weights)
            sizes = f"{weights / 2**20:.0f} MiB | {peak / 2**20:.0f} MiB"
            print(f"| {description} | {dtype} | {sizes} | {ratios[-1]:.2f} | {seconds:.1f} s |", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
