"""Times FLUX.1's decoder as a translation beside the hand-written one, on the same random weights.

    python -m benchmarks.translated [--size 1024] [--dtype bfloat16] [--profile]

Both get one picture's latents on the device, and times are medians. It fails if their results differ by more than
rounding.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxvae
from benchmarks.bench import median_seconds
from benchmarks.kernel_times import kernel_times
from tests import reference

TOLERANCE = 0.05
"""The most that the two may differ in half precision, as a root mean square over the hand-written one's."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024, help="the picture's height and width")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--profile", action="store_true", help="also list the GPU's longest kernels")
    arguments = parser.parse_args()

    module = reference.torch_model(reference.config("flux.1", published=True))
    start = time.perf_counter()
    decoder = jaxvae.translate(module.decoder, reference.random(1, 4, 6, 16))
    print(f"Translating and checking took {time.perf_counter() - start:.1f} s on {jax.devices()[0].device_kind}.")
    decoder = jax.tree.map(lambda weight: weight.astype(arguments.dtype), decoder)
    models = {
        "by hand": jaxvae.from_torch(module, dtype=arguments.dtype),
        "translated": jaxvae.VAE(None, decoder, latent_channels=16, is_video=False, dtype=arguments.dtype),
    }

    z, results = jnp.asarray(reference.random(1, arguments.size // 8, arguments.size // 8, 16), arguments.dtype), []
    for name, vae in models.items():

        def decode(vae: jaxvae.VAE = vae) -> jax.Array:
            return vae.decode(z).block_until_ready()

        start = time.perf_counter()
        results.append(np.asarray(decode(), np.float32))
        first = time.perf_counter() - start
        print(f"{name:<11} {median_seconds(decode):.4f} s   (first call {first:.1f} s)", flush=True)
        for kernel, launches, seconds in kernel_times(decode)[:12] if arguments.profile else ():
            print(f"    {seconds * 1e3:7.2f} ms {launches:4} x {kernel}")
    difference = reference.relative_error(results[1], results[0])
    print(f"The results differ by {difference:.1e}.")
    if not difference <= TOLERANCE:
        raise SystemExit("That is more than rounding.")


if __name__ == "__main__":
    main()
