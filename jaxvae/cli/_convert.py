"""Implements `jaxvae convert`."""

import os
from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Option

from jaxvae import checkpoints
from jaxvae.checkpoints import check_single_file, default_dtype, loads_in_comfyui, save_single_file
from jaxvae.cli._options import MODEL_HELP, Json, LoadOptions
from jaxvae.cli._report import report
from jaxvae.models import VAE
from jaxvae.video import check_not_an_input, check_output, sample_latents

_DTYPE_HELP = "Of the saved weights: float32, bfloat16 or float16. Default: float32, unless ComfyUI needs another."


def convert(
    source: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    target: Annotated[Path, Argument(metavar="OUT", help="A folder for diffusers, or a .safetensors for ComfyUI.")],
    loading: LoadOptions,
    dtype: Annotated[str | None, Option(help=_DTYPE_HELP, show_default=False)] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a VAE that is already there.")] = False,
    json: Json = False,
) -> None:
    """Save any supported checkpoint as a diffusers folder, or as the single file that ComfyUI loads."""
    target = Path(os.path.expanduser(target))  # As `save` does, so that the checks see what it will replace.
    is_file = target.suffix.lower() == ".safetensors" and not target.is_dir()
    for replaced in [target] if is_file else [target / "config.json", *target.glob("diffusion_pytorch_model*")]:
        if replaced.exists():
            check_not_an_input(replaced, loading.files(source))
    try:
        vae = (_to_file if is_file else _to_folder)(source, target, loading, dtype, overwrite)
    except FileExistsError as error:
        raise ValueError(str(error).replace("overwrite=True", "--overwrite")) from None

    parameters = sum(leaf.size for leaf in jax.tree.leaves(vae))
    facts = {"output": str(target), "family": vae.family, "dtype": vae.dtype.name, "parameters": parameters}
    lines = [f"Wrote {target}: {vae.family}, {parameters:,} parameters in {vae.dtype.name}"]
    if is_file:
        facts["comfyui"] = loads_in_comfyui(vae)
        if not facts["comfyui"]:
            lines.append("jaxvae loads this file, but ComfyUI does not: it builds only the published model's widths")
    report(facts, lines, as_json=json)


def _to_file(source: str, target: Path, loading: LoadOptions, dtype: str | None, overwrite: bool) -> VAE:
    check_output(target)
    if dtype is None:
        dtype = default_dtype(loading.load_later(source, dtype="float32")[0])
    vae, read_weights = loading.load_later(source, dtype=dtype)
    check_single_file(vae, target, overwrite=overwrite)
    read_weights()
    save_single_file(vae, target, overwrite=overwrite)
    return vae


def _to_folder(source: str, target: Path, loading: LoadOptions, dtype: str | None, overwrite: bool) -> VAE:
    vae, read_weights = loading.load_later(source, dtype="float32" if dtype is None else dtype)
    read_weights()
    # No pipeline can use a folder whose config lacks the scaling. In that case, this raises an error that asks for it.
    vae.normalize(sample_latents(vae))
    checkpoints.save(vae, target, overwrite=overwrite)
    return vae
