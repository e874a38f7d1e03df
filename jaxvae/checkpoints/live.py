"""Live PyTorch modules and tensors. PyTorch is never imported here: they bring it along."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxvae.checkpoints._rewriting import WRAPPERS, without_wrappers
from jaxvae.checkpoints.errors import CheckpointError
from jaxvae.checkpoints.formats import LazyTensor
from jaxvae.families import by_class

__all__ = ["as_tensor", "is_torch_module", "tensors_of", "unwrap", "without_wrappers"]


def is_torch_module(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "named_modules")


def unwrap(module: Any) -> tuple[Any, str]:
    """The autoencoder inside any wrappers, and the diffusers class that it is or derives from."""
    known = [name for name, family in by_class().items() if family.in_diffusers]
    for cls in type(module).__mro__:
        if cls.__name__ in known:
            return module, cls.__name__
    for name in WRAPPERS:
        if hasattr(module, name):
            return unwrap(getattr(module, name))
    raise CheckpointError(
        f"Got a {type(module).__name__}, but need one of diffusers' {', '.join(sorted(known))}. For a pipeline, pass "
        "pipe.vae. For another implementation of one of these, save its state_dict() and use jaxvae.load. For any "
        "other model, write it in Flax and use jaxvae.checkpoints.load_state_dict(model, module)."
    )


def tensors_of(source: Any, prefix: str = "") -> dict[str, LazyTensor]:
    """The parameters and buffers of a module, or the tensors and arrays in nested mappings, by their dotted names."""
    tensors: dict[str, LazyTensor] = {}
    for key, value in (source.state_dict() if is_torch_module(source) else source).items():
        if isinstance(key, str) and isinstance(value, Mapping):
            tensors |= tensors_of(value, f"{prefix}{key}.")
        elif isinstance(key, str) and hasattr(value, "shape"):
            tensors[prefix + key] = as_tensor(value, prefix + key)
    return tensors


def as_tensor(value: Any, name: str) -> LazyTensor:
    """A torch tensor or an array, which is copied to the host only when it is read."""
    if not hasattr(value, "is_meta"):
        return LazyTensor(tuple(value.shape), np.dtype(value.dtype).name, functools.partial(np.asarray, value), name)
    if value.is_meta:
        raise CheckpointError(
            f"{name} is on PyTorch's meta device and has no values. Load the module's weights, without offloading."
        )
    return LazyTensor(
        tuple(value.shape), str(value.dtype).removeprefix("torch."), functools.partial(_read, value), name
    )


def _read(tensor: Any) -> np.ndarray:
    # PyTorch cannot hand bfloat16 to NumPy, and float32 holds every narrower value exactly.
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.cpu().float() if is_narrow else tensor).numpy(force=True)
