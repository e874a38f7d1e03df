"""Finds which PyTorch module is the counterpart of which Flax one."""

import re
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxvae import nn
from jaxvae.checkpoints import modules, without_wrappers
from jaxvae.testing._weights import WeightPairs

# Beside convolutions, the parts of a diffusers autoencoder whose output is the same thing in both libraries.
_BLOCK = re.compile(r".*\.(?:(?:resnets|attentions|down_blocks|up_blocks)\.\d+|mid_block)")

_WEIGHTLESS = (
    (nn.MaxPool, "MaxPool"),
    (nn.AvgPool, "AvgPool"),
    (nn.Resize, "Upsampl"),
    (nn.PixelShuffle, "PixelShuffle"),
    (nn.PixelUnshuffle, "PixelUnshuffle"),
)

Counterparts = dict[str, list[str]]
"""This maps a Flax module's name to the names of the PyTorch modules that may be the same one, likeliest first."""


def of_autoencoder(vae: nnx.Module, theirs: Mapping[str, Any]) -> Counterparts:
    spelling = {without_wrappers(name): name for name in theirs}
    blocks = (name for name, (_, ours) in modules(vae).items() if isinstance(ours, nn.Conv) or _BLOCK.fullmatch(name))
    return {name: [spelling[name]] for name in blocks if name in spelling}


def of_any_model(model: nnx.Module, theirs: Mapping[str, Any], weights: WeightPairs) -> Counterparts:
    """Two modules are counterparts if they hold the same weights, or have the same name inside counterparts.

    WeightPairs leave a choice where PyTorch wraps a layer, as in a module that pads for a convolution.
    """
    owners = {name: _owner(tensor.name, theirs) for name, tensor in weights.theirs.items()}
    holders: dict[frozenset[str], list[str]] = {}
    for name in reversed(list(theirs)):
        holders.setdefault(frozenset(owner for owner in owners.values() if is_inside(owner, name)), []).append(name)

    ours, found = modules(model), {"": [""]}
    spelling = {without_wrappers(name): name for name in theirs}
    for name in list(ours)[1:]:
        parent = next(outer for outer in ancestors(name) if outer in found)
        key = name.removeprefix(parent).lstrip(".")
        namesakes = (spelling.get(without_wrappers(f"{outer}.{key}".lstrip("."))) for outer in found[parent])
        candidates = [namesake for namesake in namesakes if namesake is not None]
        if held := frozenset(owner for tensor, owner in owners.items() if is_inside(tensor, name)):
            is_container = any(other != name and is_inside(other, name) for other in ours)
            same_weights = [other for other in holders.get(held, []) if not is_container or _has_layers(theirs[other])]
            candidates = sorted(same_weights, key=lambda other: other not in candidates)
        elif owners:
            candidates = [other for other in candidates if other in holders.get(frozenset(), [])]
        if candidates:
            found[name] = candidates
    return found | _by_kind(ours, theirs, found)


def _by_kind(ours: Mapping[str, tuple[Any, Any]], theirs: Mapping[str, Any], found: Counterparts) -> Counterparts:
    """Pairs the weightless layers that are left in order, if both models have as many of a kind."""
    taken = {name for names in found.values() for name in names}
    pairs: Counterparts = {}
    for kind, torch_name in _WEIGHTLESS:
        mine = [name for name, (_, layer) in ours.items() if isinstance(layer, kind) and name not in found]
        others = [name for name, layer in theirs.items() if name not in taken and _is_a(layer, torch_name)]
        if len(mine) == len(others):
            pairs |= {name: [other] for name, other in zip(mine, others, strict=True)}
    return pairs


def _is_a(module: Any, start_of_name: str) -> bool:
    return any(
        cls.__name__.startswith(start_of_name) and cls.__module__.startswith("torch.") for cls in type(module).__mro__
    )


def _has_layers(module: Any) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def is_inside(name: str, outer: str) -> bool:
    """Returns whether the module or tensor `name` is `outer` or lies in it."""
    return f"{name}.".startswith(f"{outer}.") or not outer


def ancestors(name: str) -> list[str]:
    """Returns the names of the enclosing modules, from the nearest to the model itself, whose name is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _owner(tensor: str, theirs: Mapping[str, Any]) -> str:
    """Returns the layer that uses a tensor, even if a parametrisation keeps it."""
    return next(name for name in ancestors(tensor) if name in theirs and "parametrizations" not in name.split("."))
