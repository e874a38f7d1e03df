"""Measures how far two arrays are apart, whichever layout PyTorch gave its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value. Other shapes, NaN and infinity give infinity."""
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    return float(np.abs(actual - expected).max(initial=0)) / max(float(np.abs(expected).max(initial=0)), 1e-30)


def named_arrays(tree: Any, name: str = "output") -> dict[str, Any]:
    """The arrays or tensors in nested tuples, lists and mappings, in order, as "output.0.key"."""
    if hasattr(tree, "shape"):
        return {name: tree}
    members = tree.items() if isinstance(tree, Mapping) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return {path: x for key, member in members for path, x in named_arrays(member, f"{name}.{key}").items()}


def layouts(rank: int) -> list[tuple[int, ...]]:
    """The orders of a tensor's axes that may make it channels-last, likeliest first."""
    as_it_is = tuple(range(rank))
    if rank < 3:
        return [as_it_is]
    channels_second, sequence_first = (0, *range(2, rank), 1), (1, 0, 2)
    return [channels_second, as_it_is, *([sequence_first] if rank == 3 else [])]


def output_layout(tensor: np.ndarray, like: np.ndarray) -> tuple[int, ...]:
    """The order of axes under which a model's output is nearest to ours."""
    return min(layouts(tensor.ndim), key=lambda axes: error_of(like.squeeze(), tensor.transpose(axes).squeeze()))


def as_output(tensor: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A model's output, laid out as ours. Apart from unit axes, the shapes have to be equal."""
    moved = tensor.transpose(output_layout(tensor, like))
    return moved.reshape(like.shape) if moved.squeeze().shape == like.squeeze().shape else moved


def as_activation(pieces: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    """A layer's input or output, from one call or from calls on consecutive pieces, laid out as ours.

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
