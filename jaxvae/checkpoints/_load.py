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
    """Loads a PyTorch checkpoint's VAE. It needs no PyTorch, and runs no code from the file.

    Args:
        source: A Hub id, of which only the VAE's files are downloaded; a diffusers folder, of the VAE or of a whole
            pipeline; a safetensors, .pth, .pt, .bin or .ckpt file; or "demo", the small bundled model.
        dtype: The dtype of the arithmetic's operands and the results: "float32", "bfloat16" or "float16". "auto" takes
            the fastest that the model is right in on the default device.
        param_dtype: The dtype of the stored weights; by default `dtype`. The file's own dtype does not matter.
        precision: "highest" makes float32 true float32 on accelerators.
        mesh: Puts a copy of the weights on each of its devices. Without it they are uncommitted.
        family: Settles what the shapes in a file without a config do not: which of two look-alikes it holds, or which
            release's scaling `normalize` applies. An unknown name is refused with a list of the known ones.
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
    """Returns the jaxvae model with the config and weights of a diffusers autoencoder.

    The weights are copied one at a time, from any device and floating-point dtype, and the module is left as it was.
    A changed `padding_mode`, as for seamless textures, carries over. Optional tiling does not: the result equals the
    module with it off. Any other change that could alter its result is refused.

    Args:
        module: The autoencoder, such as `pipe.vae`.
        dtype: The dtype of the arithmetic's operands and the results, as for `load`.
        param_dtype: The dtype of the stored weights; by default `dtype`.
        precision: "highest" makes float32 true float32 on accelerators.
        mesh: Puts a copy of the weights on each of its devices.
    """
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
    runs_in_float16 = vae.dtype == "float16" and not vae.spec.overflows_float16
    return vae, functools.cache(functools.partial(fill, vae, tensors, mesh, runs_in_float16=runs_in_float16))
