"""Measures how far two arrays are apart, whichever layout PyTorch gave its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def differences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Subtracts two arrays. Equal infinities, as in a mask, give 0. NaN, or shapes that differ, give infinity."""
    if actual.shape != expected.shape:
        return np.array(math.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(actual == expected, 0, actual - expected)
    return np.where(np.isnan(gaps), math.inf, gaps)


def largest(x: np.ndarray) -> float:
    """Returns the largest finite magnitude in an array."""
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference between two arrays, as a share of the largest expected value."""
    return float(np.abs(differences(actual, expected)).max(initial=0)) / max(largest(expected), 1e-30)


def named_arrays(tree: Any, name: str = "output") -> dict[str, Any]:
    """Returns the arrays or tensors in nested tuples, lists and mappings, in order, as "output.0.key"."""
    if hasattr(tree, "shape"):
        return {name: tree}
    members = tree.items() if isinstance(tree, Mapping) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return {path: x for key, member in members for path, x in named_arrays(member, f"{name}.{key}").items()}


def layouts(rank: int) -> list[tuple[int, ...]]:
    """Returns the orders of a tensor's axes that may make it channels-last, likeliest first."""
    as_it_is = tuple(range(rank))
    if rank < 3:
        return [as_it_is]
    channels_second, sequence_first = (0, *range(2, rank), 1), (1, 0, 2)
    return [channels_second, as_it_is, *([sequence_first] if rank == 3 else [])]


def nearest_layout(tensor: np.ndarray, like: np.ndarray, orders: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the order of axes, among `orders`, under which PyTorch's tensor is nearest to the Flax model's array."""
    return min(
        orders, key=lambda axes: (tensor.transpose(axes).shape != like.shape, error_of(like, tensor.transpose(axes)))
    )


def as_input(tensor: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Lays out the gradient of PyTorch's input as that of the Flax model's, which may have other unit axes."""
    moved = (tensor.transpose(axes).squeeze() for axes in layouts(tensor.ndim))
    nearest = min(moved, key=lambda candidate: error_of(like.squeeze(), candidate))
    return nearest.reshape(like.shape) if nearest.shape == like.squeeze().shape else nearest


def as_activation(pieces: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    """Lays out a PyTorch layer's input or output, from one call or from calls on consecutive pieces, as `like`.

    Inside a model, PyTorch code folds frames into the batch and positions into one axis, so only the number of values
    and of channels has to be equal. If they are not, the result has another shape than `like`.
    """
    candidates = [[piece.transpose(axes) for piece in pieces] for axes in layouts(pieces[0].ndim)]
    fitting = [
        np.concatenate([piece.ravel() for piece in moved]).reshape(like.shape)
        for moved in candidates
        if sum(piece.size for piece in moved) == like.size and moved[0].shape[-1:] == like.shape[-1:]
    ]
    return min(fitting, key=lambda candidate: error_of(like, candidate), default=candidates[0][0])
