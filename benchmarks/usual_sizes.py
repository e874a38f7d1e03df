"""Prints the memory in which each family decodes its usual size on one device, by the compiler's own figures.

    python -m benchmarks.usual_sizes [FAMILY ...] [--dtype bfloat16] [--implementation xla] [--budget 15] [--jobs 4]
    python -m benchmarks.usual_sizes --gpu-spec h100_sxm.txtpb --implementation xla    # needs jax[cuda], but no GPU

A family takes the first of these that fits the budget: the default call, `chunk=1`, `tiles=True`. Nothing runs and no
weights are made. The exit status is 1 if a family does not fit at all.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
from pathlib import Path

USUAL = {
    "wan2.1": (81, 720, 1280),
    "wan2.2": (121, 704, 1280),
    "hunyuan-video": (129, 720, 1280),
    "hunyuan-video-1.5": (121, 720, 1280),
    "cogvideox": (49, 480, 720),
    "ltx-video": (121, 512, 768),
    "ltx-2": (121, 512, 768),
    "qwen-image": (1, 1328, 1328),
    "flux.1": (1024, 1024),
    "sdxl": (1024, 1024),
    "flux.2": (1024, 1024),
    "qwen-image-2.1": (1, 1024, 1024),
    "taesd": (1024, 1024),
    "taehv": (81, 480, 832),
    "dc-ae": (1024, 1024),
    "minimax-h3": (209, 768, 1344),
}


def measure(arguments: argparse.Namespace, name: str) -> tuple[str, bool]:
    """A row of the table, and whether it fits."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if arguments.gpu_spec:  # Or JAX drops its CUDA plugin on a machine without a driver.
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax
    from flax import nnx
    from jax.experimental import topologies

    import jaxvae
    from tests import reference

    devices = None
    if arguments.gpu_spec:
        spec = arguments.gpu_spec.read_text()
        devices = topologies.get_topology_desc(platform="cuda", target_config=spec, topology="1x1x1").devices
    mesh = devices and jax.sharding.Mesh(devices, ("batch",))
    config = reference.config(name, published=True)
    vae = nnx.eval_shape(lambda: jaxvae.models.build(config, dtype=arguments.dtype, rngs=nnx.Rngs(0)))
    shape, tried = (1, *USUAL[name], vae.pixel_channels), []
    streams = vae.streaming_refusal("decode") is None
    # A whole clip of this kind takes hundreds of gigabytes, and a compiler may refuse even to plan it.
    untiled = [{}, {"chunk": 1}] if streams else [] if vae.is_video else [{}]
    for options in [*untiled, {"tiles": True}]:
        label = ", ".join(f"`{key}={value}`" for key, value in options.items()) or "default"
        try:
            plan = jaxvae.plan(vae, shape, mesh=mesh, implementation=arguments.implementation, **options)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            tried.append(f"{label}: too large to compile")
            continue
        tried.append(f"{label}: {plan.memory_bytes / 1e9:.1f} GB")
        if fits := plan.memory_bytes <= arguments.budget * 1e9:
            break
    else:
        fits = False
    return f"| {name} | {'x'.join(map(str, USUAL[name]))} | {tried[-1]} | {'; '.join(tried[:-1])} |", fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(USUAL), help=f"of {', '.join(USUAL)}")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--implementation", help="a back end; by default the fastest")
    parser.add_argument("--gpu-spec", type=Path, help="compiles for the GPU that this file of XLA's describes")
    parser.add_argument("--budget", type=float, default=15, help="in GB")
    parser.add_argument("--jobs", type=int, default=1, help="families to compile side by side")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(USUAL):
        parser.error(f"unknown families {sorted(unknown)}; choose from {list(USUAL)}")

    print("| family | size | memory | tried before |\n|---|---|---|---|")
    context, all_fit = multiprocessing.get_context("spawn"), True
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=1) as processes:
        for row, fits in processes.map(functools.partial(measure, arguments), arguments.families):
            print(row, flush=True)
            all_fit &= fits
    raise SystemExit(not all_fit)


if __name__ == "__main__":
    main()
