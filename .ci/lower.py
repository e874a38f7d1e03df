"""Checks an installation for GPUs without a GPU: a Wan 2.1 decode gets its back end, lowers and assembles on each.

Run it with `python -P`, so that it imports the installed jaxvae. Arguments name compute capabilities; by default all.
"""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
from flax import nnx

import jaxvae
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import back_end_for

CORES = {75: 40, 80: 108, 89: 58, 90: 132, 100: 148}
"""The multiprocessors of a T4, an A100, an L4, an H100 and a B200."""


def lower(capability):
    target = Target("gpu", divmod(capability, 10), CORES[capability])
    has_mosaic = capability == 90 and jax.__version_info__ >= (0, 11, 2)
    config = {"_class_name": "AutoencoderKLWan"}
    vae = nnx.eval_shape(lambda: jaxvae.models.build(config, dtype=target.fast_dtype, rngs=nnx.Rngs(0)))
    z = jax.ShapeDtypeStruct((1, 5, 60, 104, 16), vae.dtype)
    with warnings.catch_warnings(), mock.patch.object(Target, "of", lambda _: target):
        warnings.filterwarnings("error", "jaxvae's")
        warnings.filterwarnings("ignore", "jaxvae's .* needs JAX 0.11.2")
        with mock.patch("jaxvae.kernels.conv.self_check._run_trials"):  # They need the GPU.
            name = back_end_for(target, vae.dtype).name
            text = jax.jit(lambda vae, z: vae.decode(z)).trace(vae, z).lower(lowering_platforms=("cuda",)).as_text()
    assert name == ("mosaic_gpu" if has_mosaic else "triton"), name
    assert "triton_kernel_call" in text and ("mosaic_gpu_v2" in text) == has_mosaic
    return name


def assemble(folder, capability):
    """Uses the assembler that JAX will use, which may be older than the one that Triton wrote for."""
    (ptxas,) = Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/bin/ptxas")
    kernels = list(folder.rglob("*.ptx"))
    assert kernels
    for path in kernels:
        architecture = f"sm_{capability}{'a' if capability >= 90 else ''}"
        subprocess.run([ptxas, f"--gpu-name={architecture}", "-O0", path, "-o", folder / "cubin"], check=True)
        path.unlink()
    return len(kernels)


assert Path(jaxvae.__file__).is_relative_to(sys.prefix) and importlib.util.find_spec("torch") is None
print(*(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "triton", "jax-triton")), sep=", ")
with tempfile.TemporaryDirectory() as dump:
    os.environ["JAX_TRITON_DUMP_DIR"] = dump
    for capability in map(int, sys.argv[1:] or CORES):
        print(f"sm_{capability}: {lower(capability)}, {assemble(Path(dump), capability)} Triton kernels", flush=True)
