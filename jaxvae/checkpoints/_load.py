"""Builds a VAE of one of the families round the weights of a Hub id, a folder, a file or a live module."""

import functools
import os
from collections.abc import Callable
from typing import Any

from jax.lax import Precision
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxvae.checkpoints._errors import naming_checkpoint
from jaxvae.checkpoints._fill import check_fits, check_mesh, fill
from jaxvae.checkpoints._read import Checkpoint, ConfigOption, interpret, read_checkpoint
from jaxvae.checkpoints._sources import OpenedCheckpoint
from jaxvae.checkpoints._tensors import Contents, TorchModule
from jaxvae.checkpoints._torch_changes import changed_paddings, copy_paddings_to_flax, live_config
from jaxvae.checkpoints._torch_modules import tensors_of, unwrap_autoencoder
from jaxvae.families import Numerics, abstract_model
from jaxvae.models import VAE
from jaxvae.runtime.options import float_dtype, precision_name


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike | None = None,
    precision: str | Precision | None = None,
    mesh: Mesh | None = None,
    family: str | None = None,
    config: ConfigOption = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
    prefix: str | None = None,
) -> VAE:
    """Does `jaxvae.load` for the families alone, and so never imports PyTorch. It refuses any other class."""
    numerics = Numerics(dtype=dtype, param_dtype=param_dtype, precision=precision)
    location = {"revision": revision, "subfolder": subfolder, "variant": variant, "filename": filename}
    vae, read_weights = load_later(source, numerics, mesh, family=family, config=config, prefix=prefix, **location)
    read_weights()
    return vae


def load_later(
    source: str | os.PathLike[str], numerics: Numerics, mesh: Mesh | None = None, **selection: Any
) -> tuple[VAE, Callable[[], None]]:
    """Loads in two parts. Returns a model of shapes, which can be compiled, and a function that reads its weights."""
    check_options(numerics, mesh)
    return _unfilled(read_checkpoint(source, **selection), numerics, mesh)


def from_torch(
    module: TorchModule,
    *,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike | None = None,
    precision: str | Precision | None = None,
    mesh: Mesh | None = None,
) -> VAE:
    """Does `jaxvae.from_torch` for the families alone. It refuses any other class."""
    numerics = Numerics(dtype=dtype, param_dtype=param_dtype, precision=precision)
    check_options(numerics, mesh)
    module, cls = unwrap_autoencoder(module)
    config = {**live_config(module, cls), "_class_name": cls.__name__}
    checkpoint = interpret(OpenedCheckpoint(Contents(tensors_of(module)), config, f"the {cls.__name__}"), prefix="")
    paddings = changed_paddings(module, cls)
    vae, read_weights = _unfilled(checkpoint, numerics, mesh)
    read_weights()
    copy_paddings_to_flax(vae, paddings)
    return vae


def check_options(numerics: Numerics, mesh: Mesh | None) -> None:
    """Refuses bad options before gigabytes are downloaded."""
    dtype, param_dtype = numerics["dtype"], numerics.get("param_dtype")
    if not (isinstance(dtype, str) and dtype == "auto"):
        float_dtype("dtype", dtype)
    float_dtype("param_dtype", "float32" if param_dtype is None else param_dtype)
    precision_name(numerics.get("precision"))
    check_mesh(mesh)


def _unfilled(checkpoint: Checkpoint, numerics: Numerics, mesh: Mesh | None) -> tuple[VAE, Callable[[], None]]:
    config, tensors = checkpoint.config, checkpoint.tensors
    with naming_checkpoint(checkpoint.where):
        # A config that is only a little too large gets the list of what is missing.
        vae = abstract_model(config, most_tensors=2 * len(tensors) + 100, **numerics)
    check_fits(vae, tensors, checkpoint.where)
    runs_in_float16 = vae.dtype == "float16" and not vae.spec.scales_to_float16
    return vae, functools.cache(functools.partial(fill, vae, tensors, mesh, runs_in_float16=runs_in_float16))
