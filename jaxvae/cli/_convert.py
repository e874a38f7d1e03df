"""`jaxvae convert`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Option

from jaxvae import checkpoints
from jaxvae.cli._options import MODEL_HELP, Json, Loading
from jaxvae.cli._report import report


def convert(
    source: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    target: Annotated[Path, Argument(metavar="FOLDER", help="Where to write config.json and the weights.")],
    loading: Loading,
    dtype: Annotated[str, Option(help="Of the saved weights: float32, bfloat16 or float16.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that FOLDER already holds.")] = False,
    json: Json = False,
) -> None:
    """Save any supported checkpoint as a diffusers folder."""
    if target.is_dir() and any(place.is_dir() and place.samefile(target) for place in _homes(Path(source), loading)):
        raise ValueError(f"writing {target} would overwrite the input {source}; choose another output")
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


def _homes(source: Path, loading: Loading) -> list[Path]:
    """The folders in which saving could replace the files that are being read."""
    file = source / (loading.subfolder or "") / loading.filename if loading.filename else source
    if file.is_file():
        return [file.parent] if file.name.startswith("diffusion_pytorch_model") else []
    return [source, source / (loading.subfolder or "vae")]
