"""Says why the first layer that differs does: its weights, a setting, or the code that leads to it."""

import math
from collections.abc import Iterator, Sequence

from jaxvae.testing import _why_settings, _why_values
from jaxvae.testing._layers import ActivationPair, LayerCall
from jaxvae.testing._pairs import ancestors, is_inside
from jaxvae.testing._weights import WeightPairs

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
    """A slight fault may pass the tolerance only some layers later. It is where the error last jumped."""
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
    spoilt = [name for name in weights.differing if is_inside(name, layer.name)]
    if spoilt := [name for name in spoilt if not any(is_inside(name, each.name) for each in inner)]:
        yield from map(weights.explain, spoilt[:3])
        return
    cleared = {module for each in inner for module in each.torch_call.module.modules()}
    if layer.input and (found := _why_settings.setting(layer.torch_call, cleared, layer.error_against, close)):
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
        if found := _why_values.shortcut(x, ours, theirs, close) or _why_values.activations(x, ours, theirs, close):
            yield found
            return
    yield from _transformation(inner[-1] if inner else None, layer.output)


def _transformation(source: LayerCall | None, values: ActivationPair) -> Iterator[str]:
    """Says how two values differ that were both made from the output of `source`."""
    close = min(values.error, 1e-2) / _GAP
    starts = [*([source.output.theirs] if source else []), values.ours, values.theirs]
    guesses = (_why_values.activations(start, values.ours, values.theirs, close) for start in starts)
    if found := next(filter(None, guesses), None) or _why_values.pattern(values.ours, values.theirs, close):
        yield found
