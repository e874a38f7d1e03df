"""Loads a VAE from a Hub id, a folder or a file."""

import os
from typing import Any

from jax.sharding import Mesh

from jaxvae.checkpoints._fill import check_options, fill
from jaxvae.checkpoints._read import ConfigOption, read_checkpoint
from jaxvae.models import VAE


def load(
    source: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    param_dtype: Any = None,
    precision: Any = None,
    mesh: Mesh | None = None,
    family: str | None = None,
    config: ConfigOption = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
    prefix: str | None = None,
) -> VAE:
    """Loads a PyTorch checkpoint's VAE. It needs no PyTorch, and runs no code from the file.

    Args:
        source: A Hub id, of which only the VAE's files are downloaded; a diffusers folder, of the VAE or of a whole
            pipeline; a safetensors, .pth, .pt, .bin or .ckpt file; or "demo", the small bundled model.
        dtype: Of the arithmetic's operands and the results: "float32", "bfloat16" or "float16".
        param_dtype: Of the stored weights; by default `dtype`. The file's own dtype does not matter.
        precision: "highest" makes float32 true float32 on accelerators.
        mesh: Puts a copy of the weights on each of its devices. Without it they are uncommitted.
        family: Settles what the shapes in a file without a config do not: "qwen-image" rather than Wan 2.1; or whose
            scaling `normalize` applies, from "sd1.5", "sdxl", "sd3", "flux.1", "cogvideox-2b" and "cogvideox-5b".
        config: Fields that override the checkpoint's config, or a whole diffusers config, or the path of one.
        revision: A branch, tag or commit on the Hub.
        subfolder: Where the VAE lies in the folder or repository; by default "vae", or else the top.
        variant: Picks diffusers' weights files with this tag, such as "fp16".
        filename: Picks one file in the folder or repository.
        prefix: Picks one of several VAEs in a file, by how its tensors' names begin.

    Raises:
        FileNotFoundError: Nothing is there.
        CheckpointError: A `ValueError`. The checkpoint is damaged, would run code, or is not a supported VAE.
    """
    options = {"dtype": dtype, "param_dtype": param_dtype, "precision": precision, "mesh": mesh}
    check_options(**options)  # before gigabytes are downloaded
    location = {"revision": revision, "subfolder": subfolder, "variant": variant, "filename": filename}
    checkpoint = read_checkpoint(source, family=family, config=config, prefix=prefix, **location)
    return fill(checkpoint.config, checkpoint.tensors, where=checkpoint.where, **options)
