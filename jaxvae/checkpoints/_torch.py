"""Copies a live diffusers model. PyTorch is never imported here: the module brings it along."""

import functools
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._fill import check_options, fill
from jaxvae.checkpoints._published import CLASS_NAMES
from jaxvae.checkpoints._tensor import FLOAT_DTYPES, LazyTensor
from jaxvae.models import VAE

_WRAPPED = ("_orig_mod", "module")  # where torch.compile and DistributedDataParallel keep the model


def from_torch(
    module: Any, *, dtype: Any = "float32", param_dtype: Any = None, precision: Any = None, mesh: Mesh | None = None
) -> VAE:
    """The jaxvae model with the config and weights of a diffusers autoencoder.

    The weights are copied one at a time, from any device and floating-point dtype, and the module is left as it was.
    Its tiling settings do not carry over: the result equals the module with tiling off. The keywords are `load`'s.
    """
    options = {"dtype": dtype, "param_dtype": param_dtype, "precision": precision, "mesh": mesh}
    check_options(**options)
    module, class_name = unwrap(module)
    config = {**module.config, "_class_name": class_name}
    return fill(config, tensors_of(module), where=f"the {class_name}", **options)


def unwrap(module: Any) -> tuple[Any, str]:
    """The autoencoder inside any wrappers, and the diffusers class that it is or derives from."""
    for cls in type(module).__mro__:
        if cls.__name__ in CLASS_NAMES:
            return module, cls.__name__
    for name in _WRAPPED:
        if hasattr(module, name):
            return unwrap(getattr(module, name))
    raise CheckpointError(
        f"Got a {type(module).__name__}, but need one of diffusers' {', '.join(sorted(CLASS_NAMES))}. "
        "For a pipeline, pass pipe.vae. For another implementation, save its state_dict() and use jaxvae.load."
    )


def tensors_of(module: Any) -> dict[str, LazyTensor]:
    """A module's parameters and buffers, each copied to the host only when it is read."""
    tensors = {}
    for name, tensor in module.state_dict().items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_meta:
            raise CheckpointError(
                f"{name} is on PyTorch's meta device and has no values. Load the module's weights, without offloading."
            )
        if dtype not in FLOAT_DTYPES:
            raise CheckpointError(f"{name} has dtype {dtype}. Use a module in float32, float16 or bfloat16.")
        tensors[name] = LazyTensor(tuple(tensor.shape), dtype, functools.partial(_read, tensor), name)
    return tensors


def _read(tensor: Any) -> np.ndarray:
    # PyTorch cannot hand bfloat16 to NumPy, and float32 holds every narrower value exactly.
    return tensor.cpu().float().numpy()
