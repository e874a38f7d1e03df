"""`jaxvae convert`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Option

from jaxvae import checkpoints
from jaxvae.cli._options import MODEL_HELP, Json, Loading
from jaxvae.cli._report import report
from jaxvae.video.paths import check_spares


def convert(
    source: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    target: Annotated[Path, Argument(metavar="FOLDER", help="Where to write config.json and the weights.")],
    loading: Loading,
    dtype: Annotated[str, Option(help="Of the saved weights: float32, bfloat16 or float16.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that FOLDER already holds.")] = False,
    json: Json = False,
) -> None:
    """Save any supported checkpoint as a diffusers folder."""
    for replaced in (*target.glob("config.json"), *target.glob("diffusion_pytorch_model*")):
        check_spares(replaced, loading.files(source))
    vae = loading.load(source, dtype=dtype)
    try:
        checkpoints.save(vae, target, overwrite=overwrite)
    except FileExistsError:
        if not target.is_dir():
            raise
        raise ValueError(f"{target} already holds a model; choose another folder, or pass --overwrite") from None
    parameters = sum(leaf.size for leaf in jax.tree.leaves(vae))
    facts = {"output": str(target), "family": vae.family, "dtype": dtype, "parameters": parameters}
    report(facts, [f"Wrote {target}: {vae.family}, {parameters:,} parameters in {dtype}"], as_json=json)
