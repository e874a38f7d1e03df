"""Compiles a Wan 2.1 decode with the real TPU compiler, which needs no TPU, and prints its memory per chip.

python -m benchmarks.tpu_memory CHIPS          # 1 to 8 v5e chips; needs jax[tpu]
"""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import jaxvae
from jaxvae.families import abstract_model
from tests.kernels.tpu import WITHOUT_A_TPU


def main() -> None:
    os.environ |= WITHOUT_A_TPU
    jax.config.update("jax_platforms", "cpu")
    chips = topologies.get_topology_desc("v5e:2x4", "tpu").devices[: int(sys.argv[1])]
    config = json.loads((Path(__file__).parents[1] / "tests" / "data" / "configs" / "wan2.1.json").read_text())
    vae = abstract_model(config, dtype="bfloat16")
    plan = jaxvae.plan(vae, (1, 81, 720, 1280, 3), mesh=jax.sharding.Mesh(np.array(chips), "height"))
    print(f"v5e-{len(chips)}: {plan.memory_bytes / 1e9:.2f} GB a chip, {plan.exchanged_bytes / 1e9:.2f} GB received")


if __name__ == "__main__":
    main()
