"""Prints how far bfloat16 moves the latents of released autoencoders, for a photograph of 256 x 256.

    python -m benchmarks.precision [MODEL ...]

By default it downloads Stable Diffusion's and SDXL's autoencoders. The photograph comes from scikit-image.
"""

import argparse

import numpy as np
import skimage

import jaxvae


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"])
    picture = skimage.data.astronaut()[None, ::2, ::2] / np.float32(127.5) - 1

    def latents(model: str, dtype: str, precision: str | None = None) -> np.ndarray:
        vae = jaxvae.load(model, dtype=dtype, precision=precision)
        return np.asarray(vae.encode(picture[:, None] if vae.is_video else picture).mean, np.float32)

    for model in parser.parse_args().models:
        full = latents(model, "float32", "highest")
        difference = latents(model, "bfloat16") - full
        error, largest = np.linalg.norm(difference) / np.linalg.norm(full), abs(difference).max() / abs(full).max()
        print(f"{model}: error {error:.1e}, largest difference {largest:.1e} of the largest value")


if __name__ == "__main__":
    main()
