"""Projects the speed of a decode that is split by height over several GPUs, from one device's share on a single GPU.

    python -m benchmarks.scaling [DEVICES ...] [--config wan2.1] [--size 81 720 1280] [--compile-only]

XLA compiles the real sharded program for a mock cluster and runs the first device's part, with the exchanges left
out. So the time is measured and the bytes are counted from the program, but the speed-up is a projection: it adds the
time of those bytes on one link, with no overlap. It errs on the fast side, probably because a share computes on
whatever its receiving buffers held, and degenerate values draw less power than real ones.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

from benchmarks.bench import median_seconds

CONFIGS = Path(__file__).parents[1] / "tests" / "data" / "configs"


def share(devices: int, arguments: argparse.Namespace, compiled_all: Any, turn: Any) -> dict[str, Any]:
    """Runs in a process of its own, since JAX mocks one cluster only."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy as np

    from benchmarks.kernel_times import kernel_times
    from jaxvae.families import abstract_model
    from jaxvae.planning import exchanged_bytes

    try:
        if devices > 1:
            jax.config.update("jax_mock_gpu_topology", f"1x{devices}x1")
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), "height")
        everywhere = jax.NamedSharding(mesh, jax.P())
        vae = abstract_model(json.loads((CONFIGS / f"{arguments.config}.json").read_text()), dtype="bfloat16")
        inputs = vae, jax.ShapeDtypeStruct(vae.latent_shape((1, *arguments.size, 3)), "bfloat16")
        inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), inputs)
        lowered = jax.jit(lambda vae, z: vae.decode(z, mesh=mesh if devices > 1 else None)).lower(*inputs)
        compiled = lowered.compile({"xla_gpu_shard_autotuning": False})  # or XLA waits for the mock hosts' part
    finally:
        compiled_all.wait()
    memory = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    row = {"memory": held, "received": exchanged_bytes(compiled)}
    if arguments.compile_only:
        return row

    def random(x: jax.ShapeDtypeStruct) -> jax.Array:
        scale = np.prod(x.shape[:-1]) ** -0.5 if x.ndim > 1 and x is not inputs[1] else 1
        values = (scale * np.random.default_rng(0).standard_normal(x.shape, np.float32)).astype(x.dtype)
        return jax.make_array_from_callback(x.shape, everywhere, values.__getitem__)

    arrays = jax.tree.map(random, inputs)
    with turn:
        jax.block_until_ready(compiled(*arrays))
        row["seconds"] = median_seconds(lambda: jax.block_until_ready(compiled(*arrays)))
        return row | {"profile": kernel_times(lambda: compiled(*arrays))[:10] if arguments.profile else []}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--config", default="wan2.1")
    parser.add_argument("--size", type=int, nargs=3, default=(81, 720, 1280))
    parser.add_argument("--link", type=float, default=450, help="GB/s into one device; by default an H100's NVLink")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the time")
    arguments = parser.parse_args()
    counts, context = sorted({1, *arguments.devices}), multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(len(counts), context) as pool:
        shared = arguments, manager.Barrier(len(counts)), manager.Lock()
        runs = [pool.submit(share, devices, *shared) for devices in counts]
        rows = [run.result() for run in runs]
    for devices, row in zip(counts, rows, strict=True):
        print(f"{devices} devices: {row['memory'] / 1e9:.1f} GB each, {row['received'] / 1e9:.2f} GB received")
        if "seconds" in row:
            projected = row["seconds"] + row["received"] / (arguments.link * 1e9)
            speed_up = rows[0]["seconds"] / projected
            print(f"    share {row['seconds']:.4f} s; projected {projected:.4f} s, {speed_up:.2f} times one device")
            for name, count, seconds in row["profile"]:
                print(f"        {name} x{count} {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
