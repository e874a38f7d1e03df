"""Decodes clips of many picture sizes in one process, and prints its memory and its memory maps as they level off.

    python -m benchmarks.many_sizes [--sizes 300] [--model demo]

Without a model it takes a tiny Wan, which compiles quickly. It reads /proc, so it needs Linux.
"""

import argparse
import gc
import itertools
import math
import re
from pathlib import Path

import numpy as np
from flax import nnx

import jaxvae

TINY = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "z_dim": 2}
TINY |= {"temperal_downsample": [True], "latents_mean": [0, 0], "latents_std": [1, 1]}


def resident_mebibytes() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def memory_maps() -> int:
    return len(Path("/proc/self/maps").read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, default=300)
    parser.add_argument("--model", help="anything that jaxvae.load takes")
    arguments = parser.parse_args()
    vae = jaxvae.load(arguments.model) if arguments.model else jaxvae.models.build(TINY, rngs=nnx.Rngs(0))

    sides = range(3, 4 + math.isqrt(arguments.sizes))
    pictures = list(itertools.product(sides, sides))
    np.random.default_rng(0).shuffle(pictures)
    print("sizes      MiB    maps")
    for done, picture in enumerate(pictures[: arguments.sizes], 1):
        frames = [3] if vae.is_video else []
        vae.decode(np.zeros((1, *frames, *picture, vae.latent_channels), np.float32)).block_until_ready()
        if done == 1 or done % 30 == 0:
            gc.collect()
            print(f"{done:5} {resident_mebibytes():8.0f} {memory_maps():7}", flush=True)


if __name__ == "__main__":
    main()
