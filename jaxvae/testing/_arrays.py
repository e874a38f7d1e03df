"""Finds the arrays that two models return, pairs them, and measures how far apart they are in any layout."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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


def named_outputs(result: Any, name: str = "output") -> dict[str, Any]:
    """Returns the arrays, tensors and numbers in a result, in order, under names such as "output.0.key"."""
    found: dict[str, Any] = {}
    if isinstance(result, numbers.Number) and not hasattr(result, "shape"):
        result = np.asarray(result)
    if not hasattr(result, "shape"):
        for key, member in _members(result):
            found |= named_outputs(member, f"{name}.{key}")
    elif "complex" in str(result.dtype):
        found |= {f"{name}.real": result.real, f"{name}.imag": result.imag}
    else:
        found[name] = result
    return found


def first_array(tree: object) -> Any:
    """Returns the first array or tensor among a layer's arguments or results, preferring one that has axes, or None."""
    return max(named_outputs(tree).values(), key=lambda x: bool(x.shape), default=None)


def to_numpy(value: Any, dtype: str = "float32") -> np.ndarray:
    """Returns a copy of an array or a tensor, since a later layer may work in place."""
    if hasattr(value, "detach"):
        value = getattr(value.detach().cpu(), "double" if dtype == "float64" else "float")().numpy()
    return np.array(value, dtype)


def _members(result: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(result, Mapping):
        return result.items()
    if isinstance(result, list | tuple):
        return enumerate(result)
    if dataclasses.is_dataclass(result):
        return [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    if hasattr(result, "mean") and hasattr(result, "logvar"):  # A Gaussian's other attributes follow from these two.
        return [("mean", result.mean), ("logvar", result.logvar)]
    attributes = getattr(result, "__dict__", {}).items()
    return [(key, value) for key, value in attributes if hasattr(value, "shape") and not key.startswith("_")]


class OutputPairs(NamedTuple):
    """The names of the outputs that both models give, and of those that only one gives."""

    shared: dict[str, str]
    """Maps the Flax model's name for an output to PyTorch's."""
    extra: list[str]
    missing: list[str]

    @classmethod
    def of(cls, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> "OutputPairs":
        """Pairs the outputs that have the same key or field in both models, and then the rest in order."""
        if not ours or not theirs:
            raise ValueError(f"The {'PyTorch' if ours else 'Flax'} model gives no array, alone or in a tuple or dict.")
        is_same = ours.keys() == theirs.keys()
        named = {name for name in ours if name in theirs and (is_same or not name.rpartition(".")[2].isdigit())}
        rest = iter([name for name in theirs if name not in named])
        partners = {name: name if name in named else next(rest, None) for name in ours}
        shared = {name: partner for name, partner in partners.items() if partner is not None}
        return cls(shared, [name for name in ours if name not in shared], list(rest))
