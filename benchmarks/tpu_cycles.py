"""The TPU compiler's own estimate of the cycles in one steady step, by plain XLA and on strips. It is not a time.

python -m benchmarks.tpu_cycles v5e                   # needs jax[tpu] and no TPU; only one can run at a time
python -m benchmarks.tpu_cycles v6e --chips 8 --size 720 1280 --model wan2.2 --direction encode
"""

import argparse
import collections
import os
import re
import time
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies

import jaxvae
from tests import reference
from tests.kernels.tpu import WITHOUT_A_TPU


def steady_step(vae: Any, direction: str, size: tuple[int, int], devices: Any, implementation: str) -> Any:
    """Lowers the step for one latent frame in the middle of a clip, split by height over `devices`."""
    mesh = jax.sharding.Mesh(np.array(devices), "height")
    height, width = size

    def placed(tree: Any, *spec: str | None) -> Any:
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    def chunk(*shape: int) -> jax.ShapeDtypeStruct:
        return placed(jax.ShapeDtypeStruct((1, *shape), "bfloat16"))

    def advance(vae: Any, x: jax.Array, state: Any) -> Any:
        return getattr(vae, f"{direction}_step")(x, state, mesh=mesh, implementation=implementation)

    if direction == "decode":
        first = steady = chunk(1, height // vae.space_ratio, width // vae.space_ratio, vae.latent_channels)
    else:
        first, steady = (chunk(frames, height, width, vae.pixel_channels) for frames in (1, vae.time_ratio))
    step, vae = jax.jit(advance, donate_argnums=2), placed(vae)
    _, state = step.eval_shape(vae, first, None)
    return step.lower(vae, steady, placed(state, None, None, "height"))


def cycles_by_operation(text: str) -> collections.Counter[str]:
    """Sums the estimates in a compiled program's text. Raises if they would not cover all its work."""
    cycles: collections.Counter[str] = collections.Counter()
    for line in text.splitlines():
        if estimate := re.search(r'"estimated_cycles":"(\d+)"', line):
            source = re.search(r'op_name="([^"]*)"', line)
            cycles[source[1].rpartition("/")[2] if source else "unnamed"] += int(estimate[1])
    if not cycles:
        raise ValueError('The compiled program has no "estimated_cycles". Look in its text for what replaced them.')
    kernels, loops = text.count("tpu_custom_call"), text.count(" while(")
    if kernels or loops:
        raise ValueError(
            f"The program has {kernels} kernels, which get no estimate, and {loops} loops, whose bodies count once, so "
            f"its {cycles.total() / 1e6:.0f} M cycles are too few. Attention needs no loop at a smaller --size."
        )
    return cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("generation", choices=["v5e", "v6e"])
    parser.add_argument("--chips", type=int, choices=range(1, 9), default=1)
    parser.add_argument("--model", choices=["wan2.1", "wan2.2", "ltx-video", "ltx-2"], default="wan2.1")
    parser.add_argument("--direction", choices=["decode", "encode"], default="decode")
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), default=(480, 832))
    arguments = parser.parse_args()
    if arguments.model.startswith("ltx") and arguments.direction == "decode":
        parser.error("LTX's decoders do not run on strips; pass --direction encode.")

    os.environ |= WITHOUT_A_TPU
    jax.config.update("jax_platforms", "cpu")
    chips = topologies.get_topology_desc(f"{arguments.generation}:2x4", "tpu").devices[: arguments.chips]
    config = reference.config(arguments.model, published=True)
    vae = jax.eval_shape(lambda: jaxvae.models.build(config, dtype="bfloat16", rngs=nnx.Rngs(0)))
    for implementation in "xla", "tpu":
        start = time.process_time()
        text = steady_step(vae, arguments.direction, arguments.size, chips, implementation).compile().as_text()
        seconds, cycles = time.process_time() - start, cycles_by_operation(text)
        print(f"{implementation}: an estimated {cycles.total() / 1e6:.0f} M cycles; compiled in {seconds:.0f} CPU s")
        for operation, count in cycles.most_common(8):
            print(f"{count / 1e6:9.1f} {operation}")


if __name__ == "__main__":
    main()
