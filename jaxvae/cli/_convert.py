"""`jaxvae convert`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Option

from jaxvae import checkpoints
from jaxvae.checkpoints.single_file import save_single_file
from jaxvae.cli._options import MODEL_HELP, Json, Loading
from jaxvae.cli._report import report
from jaxvae.models import VAE
from jaxvae.video.paths import check_output, check_spares


def convert(
    source: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    target: Annotated[Path, Argument(metavar="OUT", help="A folder for diffusers, or a .safetensors for ComfyUI.")],
    loading: Loading,
    dtype: Annotated[str, Option(help="Of the saved weights: float32, bfloat16 or float16.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is already there.")] = False,
    json: Json = False,
) -> None:
    """Save any supported checkpoint as a diffusers folder, or as the single file that ComfyUI loads."""
    is_file = target.suffix.lower() == ".safetensors" and not target.is_dir()
    for replaced in [target] if is_file else [target / "config.json", *target.glob("diffusion_pytorch_model*")]:
        if replaced.exists():
            check_spares(replaced, loading.files(source))
    if is_file:
        check_output(target)
        if target.exists() and not overwrite:
            raise ValueError(f"{target} already exists; choose another name, or pass --overwrite")
    vae = loading.load(source, dtype=dtype)
    if is_file:
        save_single_file(vae, target)
    else:
        _save_folder(vae, target, overwrite)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(vae))
    facts = {"output": str(target), "family": vae.family, "dtype": dtype, "parameters": parameters}
    report(facts, [f"Wrote {target}: {vae.family}, {parameters:,} parameters in {dtype}"], as_json=json)


def _save_folder(vae: VAE, folder: Path, overwrite: bool) -> None:
    try:
        checkpoints.save(vae, folder, overwrite=overwrite)
    except FileExistsError as error:
        raise ValueError(str(error).replace("overwrite=True", "--overwrite")) from None
