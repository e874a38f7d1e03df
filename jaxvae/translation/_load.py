"""`load` and `from_torch` for every autoencoder: by its family if it has one, and otherwise by translation."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.lax import Precision
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxvae import checkpoints
from jaxvae.checkpoints import CheckpointError, NoFamily, TorchModule, listing
from jaxvae.families import Numerics
from jaxvae.models import VAE
from jaxvae.translation._autoencoder import translate_autoencoder
from jaxvae.translation._translate import Operations, SourcePath, check_module, check_source, save_source


def from_torch(
    module: TorchModule,
    *,
    example: Any = None,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike | None = None,
    precision: str | Precision | None = None,
    mesh: Mesh | None = None,
    source: SourcePath = None,
    operations: Operations = None,
) -> VAE:
    """Returns the jaxvae model with the weights of a PyTorch autoencoder, and leaves the module as it was.

    One of diffusers' classes that has a family becomes that family's model. A changed `padding_mode`, as for seamless
    textures, carries over, and any other change that could alter its result is refused. Every other autoencoder is
    translated, as by `translate`. In both cases the result equals the module with its optional tiling off.

    Args:
        module: The autoencoder, such as `pipe.vae`. It has the methods `encode` and `decode`, or else the attributes
            `encoder` and `decoder`.
        example: For a translation, channels-last pixels that come back from a round trip at their own size. By default
            a few small sizes are tried.
        dtype: The dtype of the arithmetic's operands and the results, as for `load`.
        param_dtype: The dtype of the stored weights; by default `dtype`.
        precision: "highest" makes float32 true float32 on accelerators.
        mesh: Puts a copy of the weights on each of its devices.
        source: A new file for the source, which defines `Encode(rngs)` and `Decode(rngs)`. This translates a class
            that has a family too.
        operations: More rules for a translation, as for `translate`.
    """
    numerics = Numerics(dtype=dtype, param_dtype=param_dtype, precision=precision)
    checkpoints.check_options(numerics, mesh)
    check_source(source)
    if isinstance(module, type):
        check_module("from_torch", module)
    if source is None or not checkpoints.is_torch_module(module):
        try:
            return checkpoints.from_torch(module, mesh=mesh, **numerics)
        except NoFamily:
            if not checkpoints.is_torch_module(module):
                raise
    vae = _placed(translate_autoencoder(_unwrapped(module), example, numerics, operations), mesh)
    save_source(vae, source)
    return vae


def _unwrapped(module: TorchModule) -> TorchModule:
    inner = next((module._modules[name] for name in checkpoints.WRAPPERS if list(module._modules) == [name]), None)
    return module if inner is None or hasattr(type(module), "encode") else _unwrapped(inner)


def _placed(vae: VAE, mesh: Mesh | None) -> VAE:
    if mesh is not None:
        everywhere = jax.NamedSharding(mesh, jax.P())
        nnx.update(vae, jax.device_put(jax.device_get(nnx.state(vae)), everywhere))
    return vae


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike | None = None,
    precision: str | Precision | None = None,
    mesh: Mesh | None = None,
    family: str | None = None,
    config: checkpoints.ConfigOption = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
    prefix: str | None = None,
) -> VAE:
    """Loads a PyTorch checkpoint's VAE, and runs no code from the file.

    A model of one of the families needs no PyTorch. Any other of diffusers' autoencoders is translated from the code of
    the installed diffusers, as by `from_torch`.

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
    """Does `checkpoints.load_later`. A translated model has its weights at once, since its check needs them."""
    try:
        return checkpoints.load_later(source, numerics, mesh, **selection)
    except NoFamily as error:
        if not checkpoints.names_an_autoencoder(error.class_name):
            raise
        cls = _diffusers_class(error)
    module = _read_module(cls, source, **selection)
    return _placed(translate_autoencoder(module, None, numerics), mesh), lambda: None


def _diffusers_class(error: NoFamily) -> type:
    """Returns the installed diffusers' own class of a config's name. Nothing is imported on the config's word."""
    name = str(error.class_name)
    if missing := [package for package in ("torch", "diffusers") if importlib.util.find_spec(package) is None]:
        raise CheckpointError(
            f"{name} has no family in jaxvae, so it is translated from diffusers' code, which needs "
            f"{' and '.join(missing)}. Run `pip install torch diffusers`."
        ) from None
    import diffusers

    cls = getattr(diffusers, name, None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin) and hasattr(cls, "encode")):
        raise CheckpointError(
            f"{error} diffusers {diffusers.__version__} has no such autoencoder to translate either. Upgrade it, or "
            "build the module in PyTorch and pass that to jaxvae.from_torch."
        ) from None
    return cls


def _read_module(
    cls: Any,
    source: str | os.PathLike[str],
    *,
    family: str | None = None,
    config: object = None,
    prefix: str | None = None,
    **location: str | None,
) -> TorchModule:
    """Builds the module from its config, and gives it the weights that jaxvae's own readers find."""
    import torch

    if (
        family is not None
        or prefix is not None
        or not (config is None or (isinstance(config, Mapping) and "_class_name" not in config))
    ):
        raise CheckpointError(
            f"A {cls.__name__} is translated, and needs diffusers' own folder. Leave out family= and prefix=, and give "
            "config= only as fields that override its config.json."
        )
    opened = checkpoints.locate_any_class(source, **location)
    fields = {name: value for name, value in {**opened.config, **(config or {})}.items() if not name.startswith("_")}
    if unknown := sorted(name for name in fields.keys() - cls._get_init_keys(cls) if fields[name] is not None):
        warnings.warn(
            f"This version of diffusers' {cls.__name__} ignores the config's {listing(unknown)}.", stacklevel=4
        )
    fields = {name: value for name, value in fields.items() if name not in unknown}
    try:
        with torch.device("meta"):  # A config that does not fit the weights is refused before it takes any memory.
            outline = cls.from_config(fields)
    except Exception as error:
        raise CheckpointError(f"No {cls.__name__} can be built from the config of {opened.where}: {error}") from error
    tensors = dict(opened.contents.tensors)
    outline._fix_state_dict_keys_on_load(tensors)
    wanted = {name: tuple(x.shape) for name, x in outline.state_dict().items()}
    if wrong := sorted({name for name, _ in wanted.items() ^ {(name, x.shape) for name, x in tensors.items()}}):
        raise CheckpointError(
            f"The tensors of {opened.where} do not fit this {cls.__name__}. These are missing, unused or misshapen: "
            f"{listing(wrong)}. Check that the weights and the config belong together."
        )
    if narrow := [
        name for name, x in outline.named_parameters() if tensors[name].dtype not in checkpoints.FLOAT_DTYPES
    ]:
        raise CheckpointError(
            f"{opened.where} holds quantised weights: {listing(narrow, 3)}. Use the VAE's float weights."
        )
    with torch.random.fork_rng(devices=[]):
        module = cls.from_config(fields)
    for name, x in module.state_dict().items():
        x.copy_(torch.tensor(np.asarray(tensors[name], np.float32 if x.is_floating_point() else None)))
    return module
