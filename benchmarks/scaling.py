"""One device's share of a decode that is split by height, on a single GPU.

    python -m benchmarks.scaling DEVICES [--config wan2.1] [--size 81 720 1280] [--compile-only]

XLA compiles the real sharded program for a mock cluster and runs the first device's part, with the exchanges left
out. So the time is measured, the bytes are counted from the program, and any speed-up derived is a projection.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.kernel_times import kernel_times
from benchmarks.speed import median_seconds
from jaxvae.checkpoints._fill import abstract_model
from jaxvae.planning import exchanged_bytes

CONFIGS = Path(__file__).parents[1] / "tests" / "data" / "configs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", type=int)
    parser.add_argument("--config", default="wan2.1")
    parser.add_argument("--size", type=int, nargs=3, default=(81, 720, 1280))
    parser.add_argument("--compile-only", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_mock_gpu_topology", f"1x{arguments.devices}x1")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "height")
    everywhere = NamedSharding(mesh, PartitionSpec())

    vae = abstract_model(json.loads((CONFIGS / f"{arguments.config}.json").read_text()), dtype="bfloat16")
    inputs = vae, jax.ShapeDtypeStruct(vae.latent_shape((1, *arguments.size, 3)), "bfloat16")
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), inputs)
    compiled = jax.jit(lambda vae, z: vae.decode(z, mesh=mesh)).lower(*inputs).compile()
    memory = compiled.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    print(f"{arguments.devices} devices: {total / 1e9:.1f} GB each, {exchanged_bytes(compiled) / 1e9:.2f} GB received")
    if arguments.compile_only:
        return

    def random(x: jax.ShapeDtypeStruct) -> jax.Array:
        scale = np.prod(x.shape[:-1]) ** -0.5 if x.ndim > 1 and x is not inputs[1] else 1
        values = (scale * np.random.default_rng(0).standard_normal(x.shape, np.float32)).astype(x.dtype)
        return jax.make_array_from_callback(x.shape, everywhere, values.__getitem__)

    arrays = jax.tree.map(random, inputs)
    jax.block_until_ready(compiled(*arrays))
    print(f"one device's share: {median_seconds(lambda: jax.block_until_ready(compiled(*arrays))):.4f} s")
    print("; ".join(f"{n} x{c} {1e3 * s:.1f} ms" for n, c, s in kernel_times(lambda: compiled(*arrays))[:10]))


if __name__ == "__main__":
    main()
