"""Finds out whether a Flax model is in training mode, in which its layers start and are easily left."""

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import listing, modules

_SWITCHES = ("deterministic", "use_running_average")


def training_layers(model: nnx.Module) -> list[str]:
    """Returns the names of the layers that `model.eval()` would switch, apart from those that drop nothing."""
    return [
        name or type(layer).__name__
        for name, (_, layer) in modules(model).items()
        if any(getattr(layer, switch, None) is False for switch in _SWITCHES)
        and getattr(layer, "rate", getattr(layer, "dropout_rate", None)) != 0
    ]


def has_trained(before: nnx.Module, after: nnx.Module) -> bool:
    """Returns whether a call drew random numbers or updated batch statistics, even if its result does not show it."""
    old, new = (jax.tree.leaves(nnx.state(model, (nnx.RngCount, nnx.BatchStat))) for model in (before, after))
    return len(old) != len(new) or not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(old, new, strict=True))


def advice(layers: list[str]) -> str:
    return (
        f"The Flax model is in training mode ({listing(layers, 3)}), so its calls are not those of PyTorch in "
        "evaluation. Call model.eval()."
    )
