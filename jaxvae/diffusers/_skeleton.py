"""Builds the skeleton of a diffusers autoencoder: its class, config, attributes and submodules, with no weights.

Pipelines test a VAE's class, read its attributes, and reach into its submodules for a dtype. Letting diffusers' own
constructor make all that keeps it right for every family and every version of diffusers.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, get_args

import diffusers
import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput

from jaxvae.checkpoints import copy_paddings_to_torch, export_tensors
from jaxvae.families import family_of
from jaxvae.models import VAE
from jaxvae.runtime.config import Config

PLACEHOLDER = 1.5
"""The one value that each parameter of a skeleton holds, so that writing to it shows. It is exact in every dtype."""


class PlainAutoencoder(diffusers.ModelMixin, diffusers.ConfigMixin):
    """The interface that diffusers' autoencoders share, for a model that has no class there."""

    def __init__(self) -> None:
        super().__init__()
        self.use_slicing = self.use_tiling = False
        self.tile_sample_min_size, self.tile_overlap_factor = 256, 0.25
        self.placement = torch.nn.Parameter(torch.empty(0))  # Gives `.to()` something to move.

    def enable_slicing(self) -> None:
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def enable_tiling(self, tile_sample_min_size: int = 256) -> None:
        self.use_tiling, self.tile_sample_min_size = True, tile_sample_min_size

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        moments = torch.cat([self._encode(part) for part in (x.split(1) if self.use_slicing else [x])])
        distribution = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def decode(self, z: torch.Tensor, temb: torch.Tensor | None = None, return_dict: bool = True) -> Any:
        raise NotImplementedError("PipelineVAE decodes; this signature only names its positional arguments.")


class _PassesForOriginal(type):
    """`DiffusionPipeline.from_pipe` drops a model unless `type(model)` equals a class that the pipeline names."""

    _original: Any

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._original

    __hash__ = type.__hash__


def diffusers_class(vae: VAE) -> type:
    if vae.encoder is None or vae.decoder is None:  # diffusers' classes always build both.
        return PlainAutoencoder
    return getattr(diffusers, vae.config.get("_class_name", ""), PlainAutoencoder)


def output_without_distribution(original: Any) -> Any:
    """Returns the class in which `original.encode` wraps its latents, or None if it gives a distribution over them."""
    output = next(iter(get_args(inspect.signature(original.encode).return_annotation)), None)
    return output if dataclasses.is_dataclass(output) and output is not AutoencoderKLOutput else None


@functools.cache
def subclass(adapter: type, original: type) -> type:
    """Returns a subclass of both, named as `original` is, so that a saved pipeline loads without jaxvae."""
    members = dict(__module__=original.__module__, __doc__=adapter.__doc__, _adapter=adapter, _original=original)
    return _PassesForOriginal(original.__name__, (adapter, original), members)


def blank(adapter: type, original: type) -> Any:
    """Returns an empty instance for `pickle` and `copy` to fill."""
    return object.__new__(subclass(adapter, original))


def constructor_arguments(original: type, config: Config) -> dict[str, Any]:
    return {name: _thawed(config[name]) for name in inspect.signature(original).parameters if name in config}


def build(skeleton: torch.nn.Module, vae: VAE, device: str) -> None:
    """Runs diffusers' constructor on `skeleton`. Parameters become placeholders, and buffers get the model's values."""
    with torch.device("meta"):
        skeleton._original.__init__(skeleton, **constructor_arguments(skeleton._original, vae.config))
    skeleton.register_to_config(**_thawed(vae.config))

    dtype = getattr(torch, vae.dtype.name)
    stored = dict(export_tensors(vae)) if any(True for _ in skeleton.buffers()) else {}
    for prefix, module in skeleton.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            value = torch.full((1,) * max(parameter.ndim, 1), PLACEHOLDER, dtype=dtype, device=device)
            setattr(module, name, torch.nn.Parameter(value, requires_grad=False))
        for name, _ in list(module.named_buffers(recurse=False)):
            value = stored.get(f"{prefix}.{name}".lstrip("."), np.empty(0, np.float32))
            setattr(module, name, _tensor(value).to(device))
        if prefix:
            module.register_forward_pre_hook(functools.partial(_refuse_call, prefix))
    copy_paddings_to_torch(vae, skeleton)
    if skeleton._original is PlainAutoencoder and (family := family_of(vae)):
        _add_attributes(skeleton, family.pipeline_attributes(vae.config), device)
    skeleton.eval()


def _add_attributes(skeleton: torch.nn.Module, attributes: Mapping[str, Any], device: str) -> None:
    """Sets attributes by dotted name. Arrays become buffers, of the skeleton or of an empty module inside it."""
    # diffusers passes a config's fields off as attributes, which would leave no room for a buffer of the same name.
    for path, value in sorted(attributes.items(), key=lambda item: item[0].startswith("config.")):
        holder, _, name = path.rpartition(".")
        if holder == "config":
            skeleton.register_to_config(**{name: _thawed(value)})
        elif isinstance(value, np.ndarray):
            if holder and not hasattr(skeleton, holder):
                skeleton.add_module(holder, torch.nn.Module())
            skeleton.get_submodule(holder).register_buffer(name, _tensor(value).to(device))
        else:
            setattr(skeleton, name, value)


def _refuse_call(name: str, _module: object, _inputs: object) -> None:
    raise ValueError(
        f"The {name} of a PipelineVAE cannot be called alone, since its weights are in JAX. Call encode or decode, "
        "after enable_tiling() if you want tiles."
    )


def is_call_guard(hook: object) -> bool:
    """Returns whether a hook is the one that refuses a call of a skeleton's submodule."""
    return isinstance(hook, functools.partial) and hook.func is _refuse_call


def weights_of(vae: VAE) -> dict[str, torch.Tensor]:
    """Returns the jaxvae model's weights as diffusers' state dict."""
    return {name: _tensor(value) for name, value in export_tensors(vae)}


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":  # PyTorch does not take it from NumPy.
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def _thawed(value: Any) -> Any:
    """Returns a config as diffusers reads it from JSON."""
    if isinstance(value, Mapping):
        return {name: _thawed(member) for name, member in value.items()}
    return [_thawed(member) for member in value] if isinstance(value, tuple) else value
