"""Folds the weights that PyTorch keeps in parts: under weight norm, spectral norm or pruning, old style and new."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from jaxvae.checkpoints._rewriting import Arrays, Rewritten
from jaxvae.checkpoints.formats import LazyTensor, Tensors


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
    """Over the axes that the gain does not have."""
    axes = tuple(axis for axis in range(direction.ndim) if not gain.ndim or gain.shape[axis] == 1)
    return np.sqrt(np.square(direction).sum(axes, keepdims=True)).reshape(gain.shape)


def _fold_weight_norm(axis: int, direction: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return direction * (gain / _lengths(direction, gain))


def _split_weight_norm(weight: np.ndarray, axis: int, direction: np.ndarray, gain: np.ndarray) -> Sequence[np.ndarray]:
    lengths = _lengths(weight, gain)
    return np.where(lengths > 0, weight, 1), lengths


def _sigma(axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """PyTorch's estimate of the largest singular value, as in evaluation, where it does not iterate."""
    return u @ np.moveaxis(weight, axis, 0).reshape(len(u), -1) @ v


def _fold_spectral_norm(axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return weight / _sigma(axis, weight, u, v)


def _split_spectral_norm(
    weight: np.ndarray, axis: int, _: np.ndarray, u: np.ndarray, v: np.ndarray
) -> Sequence[np.ndarray]:
    return weight, u / _sigma(axis, weight, u, v), v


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


def folded(tensors: Tensors, output_axis: Callable[[str], int], kept: Callable[[str], bool]) -> Rewritten:
    """Replaces each set of parts by the weight that it stands for.

    Args:
        tensors: By the source's names.
        output_axis: Of the weight with a name: 1 in a transposed convolution, else 0.
        kept: Whether the model has a tensor with the name of a part, which then is no part.
    """
    result, sets = dict(tensors), {}
    for scheme in _SCHEMES:
        pattern = re.compile(
            scheme.parts[0].replace(".", r"\.").format(layer=r"(?P<layer>.*\.|)", tensor=r"(?P<tensor>\w+)")
        )
        for match in filter(None, map(pattern.fullmatch, tensors)):
            name, parts = match["layer"] + match["tensor"], [part.format(**match.groupdict()) for part in scheme.parts]
            if name not in result and all(part in result for part in parts) and not kept(parts[0]):
                sets[name] = scheme, {part: result.pop(part) for part in parts}
                read = functools.partial(_apply, scheme.fold, name, output_axis, sets[name][1])
                result[name] = dataclasses.replace(tensors[parts[0]], read=read)

    def undo(values: Arrays) -> Arrays:
        values = dict(values)
        for name, (scheme, parts) in sets.items():
            weight = values.pop(name)
            split = functools.partial(scheme.split, weight.astype(np.float64))
            new = _apply(split, name, output_axis, parts)
            values |= {part: np.asarray(value, weight.dtype) for part, value in zip(parts, new, strict=True)}
        return values

    return Rewritten(result, undo)


def _apply(
    function: Callable, name: str, output_axis: Callable[[str], int], parts: dict[str, LazyTensor]
) -> np.ndarray:
    return function(output_axis(name), *(np.asarray(part, np.float64) for part in parts.values()))
