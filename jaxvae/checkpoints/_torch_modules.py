"""Reads the tensors of live PyTorch modules. It never imports PyTorch, since a caller who has a module has done so."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxvae.checkpoints._conversions import WRAPPERS, without_wrappers
from jaxvae.checkpoints._errors import CheckpointError, NoFamily
from jaxvae.checkpoints._parametrizations import computed_weights
from jaxvae.checkpoints._tensors import LazyTensor, TorchModule, TorchTensor
from jaxvae.families import by_class


def is_torch_module(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "named_modules")


def is_from_diffusers(cls: type) -> bool:
    return cls.__module__.startswith("diffusers.")


def moment_names(names: Collection[str]) -> tuple[str | None, str | None]:
    """Returns which of the names of a PyTorch encoder's results stand for the means and for the log-variances."""
    mean, logvar = (
        next((name for name in names if re.fullmatch(rf"(.*\.)?(z_|latent_)?({word})", name)), None)
        for word in ("mean|mu", "log_?var(iance)?")
    )
    return mean, logvar


def unwrap_autoencoder(module: TorchModule) -> tuple[TorchModule, type]:
    """Returns the autoencoder inside any wrappers, and the diffusers class that it is or derives from."""
    known = [name for name, family in by_class().items() if family.in_diffusers]
    for cls in type(module).__mro__:
        # Research repositories have classes of the same names that compute something else.
        if cls.__name__ in known and is_from_diffusers(cls):
            return module, cls
    for name in WRAPPERS:
        if hasattr(module, name):
            return unwrap_autoencoder(getattr(module, name))
    raise NoFamily(
        f"Got a {type(module).__name__} of {type(module).__module__}, but need one of diffusers' own "
        f"{', '.join(sorted(known))}. For a pipeline, pass pipe.vae. For another implementation of one of these, save "
        "its state_dict() and use jaxvae.load. For any other model, use jaxvae.translate, or write it in Flax and use "
        "jaxvae.checkpoints.load_state_dict."
    )


def tensors_of(source: Any, prefix: str = "") -> dict[str, LazyTensor]:
    """Returns the parameters and buffers of a module, or the tensors and arrays in nested mappings, by dotted name."""
    tensors: dict[str, LazyTensor] = {}
    for key, value in (source.state_dict() if is_torch_module(source) else source).items():
        if isinstance(key, str) and isinstance(value, Mapping):
            tensors |= tensors_of(value, f"{prefix}{key}.")
        elif isinstance(key, str) and hasattr(value, "shape"):
            tensors[prefix + key] = as_tensor(value, prefix + key)
    if is_torch_module(source):
        for path, layer in source.named_modules(remove_duplicate=False):
            _check_fused(path, layer)
            _link_parts(tensors, f"{path}." if path else "", layer)
    return tensors


def _link_parts(tensors: dict[str, LazyTensor], start: str, layer: TorchModule) -> None:
    """Points each tensor from which `layer` computes a weight at that weight."""
    for attribute, parts, compute in computed_weights(layer):
        weight = as_tensor(compute(), start + attribute)
        weight = dataclasses.replace(weight, read=functools.partial(_read_computed, compute))
        for name in (start + part for part in parts):
            # Some wrappers take their own part out of the names in a state dict.
            keys = [name] if name in tensors else [k for k in tensors if without_wrappers(k) == without_wrappers(name)]
            tensors |= {key: dataclasses.replace(tensors[key], part_of=weight) for key in keys}


def _read_computed(compute: Callable[[], TorchTensor]) -> np.ndarray:
    return _read(compute())


def _check_fused(path: str, attention: TorchModule) -> None:
    """Refuses a fused copy that is stale. diffusers' `fuse_qkv_projections` runs a copy of three weights."""
    if type(getattr(attention, "processor", None)).__name__.startswith("Fused") and hasattr(attention, "to_qkv"):
        apart = [attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]
        if not all(fused.equal(weight) for fused, weight in zip(attention.to_qkv.weight.chunk(3), apart, strict=True)):
            raise CheckpointError(
                f"{path}.to_qkv was fused from other weights than those of to_q, to_k and to_v. "
                "Call unfuse_qkv_projections() first, or fuse them again."
            )


def as_tensor(value: Any, name: str) -> LazyTensor:
    """Wraps a torch tensor or an array, which is copied to the host only when it is read."""
    if not hasattr(value, "is_meta"):
        return LazyTensor(tuple(value.shape), np.dtype(value.dtype).name, functools.partial(np.asarray, value), name)
    if value.is_meta:
        raise CheckpointError(
            f"{name} is on PyTorch's meta device and has no values. Load the module's weights, without offloading."
        )
    dtype = str(value.dtype).removeprefix("torch.")
    return LazyTensor(tuple(value.shape), dtype, functools.partial(_read, value), name)


def _read(tensor: TorchTensor) -> np.ndarray:
    # PyTorch cannot hand bfloat16 to NumPy, and float32 holds every narrower value exactly.
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.cpu().float() if is_narrow else tensor).numpy(force=True)
