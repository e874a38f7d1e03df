"""The public way to a model with random weights."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxvae.models._base import VAE


def build(
    config: Mapping[str, Any],
    *,
    dtype: Any = "float32",
    param_dtype: Any = None,
    precision: Any = None,
    rngs: nnx.Rngs,
) -> VAE:
    """A freshly initialised model from a diffusers config, whose `_class_name` says which family it is.

    Args:
        dtype: Of the arithmetic's operands and the results: "float32", "bfloat16" or "float16".
        param_dtype: Of the stored weights; by default `dtype`.
        precision: "highest" makes float32 true float32 on accelerators.
    """
    from jaxvae import families  # They are built on this package, so they cannot be imported along with it.

    return families.build(config, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
