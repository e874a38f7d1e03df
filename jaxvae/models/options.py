"""Checks of what a caller hands to a model."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_DTYPES = ("float32", "bfloat16", "float16")
_PRECISIONS = ("default", "high", "highest")


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in _DTYPES:
        raise ValueError(f"{name}={value!r} is not supported; choose one of {_DTYPES}.")
    return dtype


def precision_name(value: Any) -> str | None:
    name = value.name.lower() if isinstance(value, jax.lax.Precision) else value
    if name is not None and name not in _PRECISIONS:
        raise ValueError(f"precision={value!r} is unknown; choose one of {_PRECISIONS}.")
    return name


def check_chunk(chunk: Any) -> None:
    if chunk is not None and (isinstance(chunk, bool) or not isinstance(chunk, numbers.Integral) or chunk < 1):
        raise ValueError(f"chunk={chunk!r} must be a whole number of latent frames, at least 1; or leave it out.")


def float_array(x: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(
            f"Got a {type(x).__name__}, but models take NumPy or JAX arrays. For a PyTorch tensor, pass "
            "tensor.movedim(1, -1).float().cpu().numpy()."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"Got an array of {x.dtype}, but models take floating-point values. Pixels lie in [-1, 1]: "
            "convert 8-bit frames with x / 127.5 - 1."
        )
    return x
