"""Compiles a sharded decode for four H100s, which needs JAX's CUDA plugin but no GPU.

It is a program of its own, since a fault in the compiler ends the process.
"""

import os

import jax
import numpy as np
from jax.experimental import topologies

import jaxvae
from jaxvae.families import abstract_model
from tests import reference

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
    cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
    l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""


def main():
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # Or JAX drops its plugin on a machine without a driver.
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x4").devices
    mesh = jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("height", "width"))
    vae = abstract_model(reference.config("wan2.1", published=True), dtype="bfloat16")
    plan = jaxvae.plan(vae, (1, 17, 480, 832, 3), direction="decode", mesh=mesh, implementation="mosaic_gpu")
    assert plan.working_bytes > 0


if __name__ == "__main__":
    main()
