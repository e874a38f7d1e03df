"""Turns the parts that PyTorch keeps under weight norm, spectral norm or pruning into the weight, and back."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxvae.checkpoints._conversions import Arrays, Conversion
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._tensors import LazyTensor, Tensors, TorchModule, TorchTensor

_CONVERGED = 0.99
"""The cosine between `u` and `weight @ v` from which power iteration counts as having made them parallel."""


@dataclasses.dataclass(frozen=True)
class _Scheme:
    """Templates for the parts' names, the first of which has the weight's shape, and the arithmetic both ways.

    Both functions take the axis of the layer's outputs and the parts. `split` first takes a new weight, and gives the
    parts that fold to it.
    """

    parts: tuple[str, ...]
    fold: Callable[..., np.ndarray]
    split: Callable[..., Sequence[np.ndarray]]


def _lengths(direction: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Returns the direction's norms over the axes that the gain does not have."""
    axes = tuple(axis for axis in range(direction.ndim) if not gain.ndim or gain.shape[axis] == 1)
    return np.sqrt(np.square(direction).sum(axes, keepdims=True)).reshape(gain.shape)


def _fold_weight_norm(axis: int, direction: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return direction * (gain / _lengths(direction, gain))


def _split_weight_norm(weight: np.ndarray, axis: int, direction: np.ndarray, gain: np.ndarray) -> Sequence[np.ndarray]:
    lengths = _lengths(weight, gain)
    return np.where(lengths > 0, weight, 1), lengths


def _sigma(axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Returns PyTorch's estimate of the largest singular value, as in evaluation, where it does not iterate."""
    return u @ _matrix(weight, axis) @ v


def _matrix(weight: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)


def _spectral_axis(usual: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> int:
    """Returns the `dim` that spectral norm was given. No file holds it, but `u` and `v` are singular vectors for it."""

    def cosine(axis: int) -> float:
        product = _matrix(weight, axis) @ v
        return float(u @ product / (np.linalg.norm(u) * np.linalg.norm(product) or 1))

    fitting = [axis for axis, size in enumerate(weight.shape) if size == u.size and size * v.size == weight.size]
    if not fitting:
        raise CheckpointError(
            f"Spectral norm's vectors of {u.size} and {v.size} do not fit a weight of {weight.shape}."
        )
    best = max(fitting, key=cosine)
    return usual if usual in fitting and cosine(best) < max(_CONVERGED, cosine(usual) + 1e-6) else best


def _fold_spectral_norm(axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return weight / _sigma(_spectral_axis(axis, weight, u, v), weight, u, v)


def _split_spectral_norm(
    weight: np.ndarray, axis: int, old: np.ndarray, u: np.ndarray, v: np.ndarray
) -> Sequence[np.ndarray]:
    return weight, u / _sigma(_spectral_axis(axis, old, u, v), weight, u, v), v


_NEW = "{layer}parametrizations.{tensor}."
_SCHEMES = (
    _Scheme(("{layer}{tensor}_v", "{layer}{tensor}_g"), _fold_weight_norm, _split_weight_norm),
    _Scheme((_NEW + "original1", _NEW + "original0"), _fold_weight_norm, _split_weight_norm),
    _Scheme(
        ("{layer}{tensor}_orig", "{layer}{tensor}_u", "{layer}{tensor}_v"), _fold_spectral_norm, _split_spectral_norm
    ),
    _Scheme((_NEW + "original", _NEW + "0._u", _NEW + "0._v"), _fold_spectral_norm, _split_spectral_norm),
    _Scheme(
        ("{layer}{tensor}_orig", "{layer}{tensor}_mask"),
        lambda axis, weight, mask: weight * mask,
        lambda weight, axis, _, mask: (weight, (mask != 0) | (weight != 0)),
    ),
)


def folded(tensors: Tensors, output_axis: Callable[[str], int], kept: Callable[[str], bool]) -> Conversion:
    """Replaces each set of parts by the weight that it stands for.

    A live module's weight is the one that it computes itself, by whatever means. A file's is computed here.

    Args:
        tensors: The tensors, by the source's names.
        output_axis: Gives the output axis of the weight with a name: 1 in a transposed convolution, else 0.
        kept: Tells whether the model itself has a tensor with a part's name, which is then left as it is.
    """
    result, sets, computed = dict(tensors), {}, _computed(tensors, kept)
    for scheme in _SCHEMES:
        pattern = re.compile(
            scheme.parts[0].replace(".", r"\.").format(layer=r"(?P<layer>.*\.|)", tensor=r"(?P<tensor>\w+)")
        )
        for match in filter(None, map(pattern.fullmatch, tensors)):
            name, parts = match["layer"] + match["tensor"], [part.format(**match.groupdict()) for part in scheme.parts]
            is_foldable = all(part in result for part in parts) and not kept(parts[0])
            if is_foldable and name not in result and (name in computed or tensors[parts[0]].part_of is None):
                sets[name] = scheme, {part: result.pop(part) for part in parts}
                read = functools.partial(_apply, scheme.fold, name, output_axis, sets[name][1])
                result[name] = dataclasses.replace(tensors[parts[0]], read=read, part_of=None)
    from_parts = {name: result.get(name) for name in computed}
    for name, (weight, parts) in computed.items():
        for part in parts:
            result.pop(part, None)
        result[name] = weight

    def undo(values: Arrays) -> Arrays:
        for name, (live, names) in computed.items():
            if name not in sets or sets[name][1].keys() != set(names) or not _is_close(from_parts[name], live):
                raise CheckpointError(
                    f"{live.name} has a parametrization that cannot be inverted, so no values of its parts can be "
                    "given. Remove it first, as with torch.nn.utils.parametrize.remove_parametrizations."
                )
        values = dict(values)
        for name, (scheme, parts) in sets.items():
            weight = values.pop(name)
            split = functools.partial(scheme.split, weight.astype(np.float64))
            new = _apply(split, name, output_axis, parts)
            values |= {part: np.asarray(value, weight.dtype) for part, value in zip(parts, new, strict=True)}
        return values

    return Conversion(result, undo)


def _computed(tensors: Tensors, kept: Callable[[str], bool]) -> dict[str, tuple[LazyTensor, list[str]]]:
    """Returns each weight that a live module computes, with the names of its parts."""
    found: dict[str, tuple[LazyTensor, list[str]]] = {}
    for part, tensor in tensors.items():
        if tensor.part_of is not None:
            attribute = tensor.part_of.name.rpartition(".")[2]
            name = re.sub(rf"parametrizations\.{attribute}\..*|{attribute}_\w+$", attribute, part)
            found.setdefault(name, (tensor.part_of, []))[1].append(part)
    return {name: (weight, parts) for name, (weight, parts) in found.items() if not all(map(kept, parts))}


def _is_close(folded: LazyTensor | None, weight: LazyTensor) -> bool:
    """Returns whether a folded weight is the module's own, up to the rounding of the module's dtype."""
    if folded is None or folded.shape != weight.shape:
        return False
    expected, tolerance = np.asarray(weight), 1e-4 if weight.dtype in ("float32", "float64") else 3e-2
    return bool(np.abs(np.asarray(folded) - expected).max() <= tolerance * np.abs(expected).max())


def _apply(function: Callable, name: str, output_axis: Callable[[str], int], parts: Tensors) -> np.ndarray:
    return function(output_axis(name), *(np.asarray(part, np.float64) for part in parts.values()))


class ComputedWeight(NamedTuple):
    """A weight that a live layer computes from `parts`, which are names in the layer's state dict."""

    attribute: str
    parts: list[str]
    compute: Callable[[], TorchTensor]


def computed_weights(layer: TorchModule) -> Iterator[ComputedWeight]:
    """Yields a layer's weights under `torch.nn.utils.parametrize`, or under the older hooks for norms and pruning."""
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


def _evaluate(layer: TorchModule, hooks: list[Callable[..., object]], name: str) -> TorchTensor:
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
