"""Says why the first layer that differs does: its weights, a setting, or the code that leads to it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax import lax

from jaxvae.checkpoints import TorchModule, TorchTensor
from jaxvae.testing import _patterns
from jaxvae.testing._arrays import first_array, to_numpy
from jaxvae.testing._layers import ActivationPair, LayerCall
from jaxvae.testing._pairs import WeightPairs, ancestors, is_inside
from jaxvae.testing._torch_reference import TorchCall, copied, temporarily_set

_GAP = 10
"""An error must fall by this factor for a guess to count as right, or rise by it for a layer to be its source."""


def explain(layers: Sequence[LayerCall], weights: WeightPairs, tolerance: float) -> Iterator[str]:
    """Yields sentences about `layers`, which are in the order in which they finish."""
    first = next((i for i, layer in enumerate(layers) if layer.error > tolerance), None)
    if first is None:
        return
    index = _origin(layers[: first + 1], tolerance)
    layer, earlier = layers[index], layers[:index]
    if index != first:
        yield f"The error starts within the limit, at {layer.label}, with {layer.error:.1e}."
    close = min(tolerance, layer.error / _GAP)
    if layer.input is not None and layer.input.error > close and not _is_padded_apart(layer):
        yield from _before(layer, layer.input, earlier)
    else:
        yield from _inside(layer, earlier, weights, close)


def _origin(layers: Sequence[LayerCall], tolerance: float) -> int:
    """Returns where the error last jumped, since a slight fault may pass the tolerance only some layers later."""
    errors = [tolerance / _GAP**2, *(layer.error for layer in layers)]
    jumps = [i for i in range(len(layers)) if errors[i + 1] > _GAP * max(errors[: i + 1])]
    return jumps[-1] if jumps else len(layers) - 1


def _is_padded_apart(layer: LayerCall) -> bool:
    """Returns whether one model pads before the layer and the other in it, so that the inputs cannot be compared."""
    inputs, outputs = layer.input, layer.output
    return inputs is not None and inputs.ours.shape != inputs.theirs.shape and math.isfinite(outputs.error)


def _before(layer: LayerCall, inputs: ActivationPair, earlier: Sequence[LayerCall]) -> Iterator[str]:
    if not layer.name:
        yield "The models are given different inputs. Pass torch_x= with the input as PyTorch takes it."
        return
    previous = next((each for each in reversed(earlier) if layer.name not in ancestors(each.name)), None)
    start = f"after {previous.label}" if previous else "at the start"
    yield f"Its input differs already, so the cause is in the code before it, {start}."
    yield from _transformation(previous, inputs)


def _inside(layer: LayerCall, earlier: Sequence[LayerCall], weights: WeightPairs, close: float) -> Iterator[str]:
    inner = [each for each in earlier if layer.name in ancestors(each.name)]
    differing = [name for name in weights.differing if is_inside(name, layer.name)]
    if differing := [name for name in differing if not any(is_inside(name, each.name) for each in inner)]:
        yield from map(weights.explain, differing[:3])
        return
    cleared = {module for each in inner for module in each.torch_call.module.modules()}
    if layer.input and (found := _wrong_setting(layer.torch_call, cleared, layer.error_against, close)):
        yield found
        return

    ours, theirs = layer.output.ours, layer.output.theirs
    if inner:
        where = f"the code of {layer.label or 'the model'} itself, such as what follows {inner[-1].label}"
        yield f"The layers inside {'it' if layer.name else 'the model'} agree, so the cause is in {where}."
    elif description := layer.torch_call.module.extra_repr():
        yield f"In PyTorch it is {type(layer.torch_call.module).__name__}({description})."
    if layer.input is not None:
        x = layer.input.theirs
        if found := _patterns.shortcut(x, ours, theirs, close) or _patterns.activations(x, ours, theirs, close):
            yield found
            return
    yield from _transformation(inner[-1] if inner else None, layer.output)


def _transformation(source: LayerCall | None, values: ActivationPair) -> Iterator[str]:
    """Says how two values differ that were both made from the output of `source`."""
    close = min(values.error, 1e-2) / _GAP
    starts = [*([source.output.theirs] if source else []), values.ours, values.theirs]
    guesses = (_patterns.activations(start, values.ours, values.theirs, close) for start in starts)
    if found := next(filter(None, guesses), None) or _patterns.pattern(values.ours, values.theirs, close):
        yield found


_MOST_EXPERIMENTS = 100
"""Each runs the layer, which may be a whole model if nothing inside it was paired."""
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_CHOICES: Mapping[str, tuple[Any, ...]] = {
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


def _wrong_setting(
    call: TorchCall, cleared: Collection[TorchModule], error_against: Callable[[np.ndarray], float], close: float
) -> str | None:
    """Changes the settings of the PyTorch layer and its children, and describes the one that gives the Flax result.

    The modules in `cleared` are known to agree, and are left alone.
    """
    experiments = itertools.islice(_experiments(call, cleared, error_against), _MOST_EXPERIMENTS)
    error, sentence = min(experiments, default=(math.inf, None))
    return sentence if error <= close else None


def _experiments(
    call: TorchCall, cleared: Collection[TorchModule], error_against: Callable[[np.ndarray], float]
) -> Iterator[tuple[float, str]]:
    def error(module: TorchModule, settings: dict[str, Any], args: tuple[Any, ...] = call.args) -> float:
        # PyTorch refuses many of the guesses, such as a count of groups that does not divide the channels.
        with (
            contextlib.suppress(RuntimeError, ValueError, AssertionError),
            temporarily_set((module, name, value) for name, value in settings.items()),
        ):
            output = first_array(call.module(*copied(args), **call.kwargs))
            return error_against(to_numpy(output)) if output is not None else math.inf
        return math.inf

    for path, module in call.module.named_modules():
        for name in sorted(_CHOICES.keys() & vars(module).keys()) if module not in cleared else ():
            current, label = getattr(module, name), f"{path}.{name}".lstrip(".")
            for value in _CHOICES[name]:
                settings = {name: value}
                if name == "mode" and value.startswith(("nearest", "area")) and hasattr(module, "align_corners"):
                    settings["align_corners"] = None
                if value != current:
                    sentence = f"It behaves like {label}={value!r}, but PyTorch's layer has {label}={current!r}."
                    yield error(module, settings), sentence

    module = call.module
    if call.args and isinstance(getattr(module, "padding", None), tuple) and hasattr(module, "in_channels"):
        padded = _padded_the_same(module, call.args[0])
        yield (
            error(module, {"padding": (0,) * len(module.padding)}, (padded, *call.args[1:])),
            f'It pads as "SAME" does, which at a stride puts the odd row and column last, but PyTorch\'s layer has '
            f"padding={module.padding}. Give the padding as numbers.",
        )


def _padded_the_same(conv: TorchModule, x: TorchTensor) -> TorchTensor:
    import torch

    reach = [(size - 1) * dilation + 1 for size, dilation in zip(conv.kernel_size, conv.dilation, strict=True)]
    pairs = lax.padtype_to_pads(tuple(x.shape[-len(reach) :]), reach, conv.stride, "SAME")
    return torch.nn.functional.pad(x, [int(side) for pair in reversed(pairs) for side in pair])


def epsilon_mismatch(name: str, ours: nnx.Module, theirs: TorchModule) -> str | None:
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
