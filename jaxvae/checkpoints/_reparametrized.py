"""Finds the weights that a live PyTorch layer computes from other tensors, and has the layer compute them."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class ComputedWeight(NamedTuple):
    """Describes one such weight of a layer."""

    attribute: str
    parts: list[str]
    """The names of the tensors that it is computed from, in the layer's state dict."""
    compute: Callable[[], "torch.Tensor"]


def computed_weights(layer: "torch.nn.Module") -> Iterator[ComputedWeight]:
    """Yields those of `torch.nn.utils.parametrize`, and those of the older hooks for the two norms and for pruning."""
    hooks = [hook for hook in layer._forward_pre_hooks.values() if is_weight_hook(hook)]
    hooked = [getattr(hook, "name", None) or hook._tensor_name for hook in hooks]
    patterns = {name: rf"{name}(_(g|v|u|orig|mask))+" for name in hooked}
    if sys.modules["torch"].nn.utils.parametrize.is_parametrized(layer):
        patterns |= {name: rf"parametrizations\.{name}\..*" for name in layer.parametrizations}
    for name, pattern in patterns.items():
        if not any(re.fullmatch(other, name) for other in patterns.values()):  # A part may itself be pruned.
            parts = [key for key in layer.state_dict() if re.fullmatch(pattern, key)]
            yield ComputedWeight(name, parts, functools.partial(_evaluate, layer, hooks, name))


def is_weight_hook(hook: object) -> bool:
    """Returns whether a forward pre-hook is PyTorch's weight norm or spectral norm, or any kind of pruning."""
    return any(cls.__module__.startswith("torch.nn.utils.") for cls in type(hook).__mro__)


def _evaluate(layer: "torch.nn.Module", hooks: list[Callable[..., object]], name: str) -> "torch.Tensor":
    """Returns the weight that the layer's next call would use in evaluation, and leaves the layer as it was."""
    before = [(part, dict(vars(part))) for part in layer.modules()]
    try:
        for part, _ in before:
            part.training = False  # In training, spectral norm would update its vectors.
        with sys.modules["torch"].no_grad():
            for hook in hooks:
                hook(layer, ())
            is_new_style = name in getattr(layer, "parametrizations", ())
            return layer.parametrizations[name]() if is_new_style else getattr(layer, name)
    finally:
        for part, attributes in before:
            vars(part).update(attributes)
