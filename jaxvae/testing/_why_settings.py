"""Finds a setting that the port got wrong, by changing it in PyTorch until PyTorch gives the Flax model's result."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from jax import lax

from jaxvae.testing._torch_side import TorchCall, changed, copied, first_array

_MOST_EXPERIMENTS = 100
"""Each runs the layer, which may be a whole model if nothing inside it was paired."""
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_CHOICES: Mapping[str, tuple[Any, ...]] = MappingProxyType(
    {
        "eps": (0.0, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
        "padding_mode": ("zeros", "replicate", "reflect", "circular"),
        "num_groups": _COUNTS,
        "num_heads": _COUNTS,
        "batch_first": (False, True),
        "count_include_pad": (False, True),
        "ceil_mode": (False, True),
        "align_corners": (False, True),
        "mode": ("nearest", "nearest-exact", "bilinear", "bicubic", "trilinear", "area"),
        "approximate": ("none", "tanh"),
        "negative_slope": (0.01, 0.1, 0.2),
    }
)


def setting(
    call: TorchCall, cleared: Collection[Any], error_against: Callable[[np.ndarray], float], close: float
) -> str | None:
    """Describes the change to the PyTorch layer, or to one inside it, that brings it within `close` of the Flax one.

    The modules in `cleared` are known to agree, and are left alone.
    """
    experiments = itertools.islice(_experiments(call, cleared, error_against), _MOST_EXPERIMENTS)
    error, sentence = min(experiments, default=(math.inf, None))
    return sentence if error <= close else None


def _experiments(
    call: TorchCall, cleared: Collection[Any], error_against: Callable[[np.ndarray], float]
) -> Iterator[tuple[float, str]]:
    def error(module: Any, settings: dict[str, Any], args: tuple[Any, ...] = call.args) -> float:
        # PyTorch refuses many of the guesses, such as a count of groups that does not divide the channels.
        with (
            contextlib.suppress(RuntimeError, ValueError, AssertionError),
            changed((module, name, value) for name, value in settings.items()),
        ):
            output = first_array(call.module(*copied(args), **call.kwargs))
            return error_against(output) if output is not None else math.inf
        return math.inf

    for path, module in call.module.named_modules():
        for name in sorted(_CHOICES.keys() & vars(module).keys()) if module not in cleared else ():
            current, label = getattr(module, name), f"{path}.{name}".lstrip(".")
            for value in _CHOICES[name]:
                settings = {name: value}
                if name == "mode" and value.startswith(("nearest", "area")) and hasattr(module, "align_corners"):
                    settings["align_corners"] = None
                if value != current:
                    yield (
                        error(module, settings),
                        f"It behaves like {label}={value!r}, but PyTorch's layer has {label}={current!r}.",
                    )

    module = call.module
    if call.args and isinstance(getattr(module, "padding", None), tuple) and hasattr(module, "in_channels"):
        padded = _padded_the_same(module, call.args[0])
        yield (
            error(module, {"padding": (0,) * len(module.padding)}, (padded, *call.args[1:])),
            f'It pads as "SAME" does, which at a stride puts the odd row and column last, but PyTorch\'s layer has '
            f"padding={module.padding}. Give the padding as numbers.",
        )


def _padded_the_same(conv: Any, x: Any) -> Any:
    import torch

    reach = [(size - 1) * dilation + 1 for size, dilation in zip(conv.kernel_size, conv.dilation, strict=True)]
    pairs = lax.padtype_to_pads(tuple(x.shape[-len(reach) :]), reach, conv.stride, "SAME")
    return torch.nn.functional.pad(x, [int(side) for pair in reversed(pairs) for side in pair])


def epsilon(name: str, ours: Any, theirs: Any) -> str | None:
    """Returns a sentence if two layers' epsilons differ, which shows in their results only where the input is small."""
    import torch

    mine, other = getattr(getattr(ours, "_norm", ours), "epsilon", None), getattr(theirs, "eps", None)
    if other is None and isinstance(theirs, torch.nn.RMSNorm):
        other = float(np.finfo(np.float32).eps)
    if mine is None or other is None or math.isclose(mine, other, rel_tol=1e-2):
        return None
    if (mine, other) == (0, 1e-12):  # This is how `nn.RMSNorm` stands for `functional.normalize`.
        return None
    return f"{name or 'The model'} has epsilon={mine:g}, but PyTorch's has eps={other:g}."
