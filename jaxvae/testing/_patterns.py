"""Reads the cause of a difference from its pattern. Each guess is checked on the numbers before it is offered.

Arrays are channels-last, and `close` is the error under which a guess counts as right.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from jaxvae.testing._arrays import error_of

_ACTIVATIONS: Mapping[str, Callable[..., jax.Array]] = {
    "no activation": lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu(approximate=False)": functools.partial(jax.nn.gelu, approximate=False),
    "gelu(approximate=True)": functools.partial(jax.nn.gelu, approximate=True),
    "tanh": jax.nn.tanh,
    "sigmoid": jax.nn.sigmoid,
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
    "hard_swish": jax.nn.hard_swish,
    **{f"leaky_relu({s})": functools.partial(jax.nn.leaky_relu, negative_slope=s) for s in (0.01, 0.1, 0.2)},
}
_AXES = ("frames", "rows", "columns")


def activations(source: np.ndarray, ours: np.ndarray, theirs: np.ndarray, close: float) -> str | None:
    """Names the activations, if each model got its value by applying a known one to `source`."""
    if not source.size == ours.size == theirs.size:
        return None
    results = {name: np.asarray(fn(source.ravel())) for name, fn in _ACTIVATIONS.items()}
    found = []
    for value in (ours, theirs):
        errors = {name: error_of(value.ravel(), result) for name, result in results.items()}
        found.append(min(errors, key=errors.__getitem__))  # Of those that agree on these values, the plainest.
        if errors[found[-1]] > close:
            return None
    return f"The Flax model applies {found[0]} where PyTorch applies {found[1]}."


def shortcut(x: np.ndarray, ours: np.ndarray, theirs: np.ndarray, close: float) -> str | None:
    if not x.shape == ours.shape == theirs.shape:
        return None
    if error_of(ours + x, theirs) <= close:
        return "PyTorch adds the input to the result, and the Flax model does not."
    if error_of(ours - x, theirs) <= close:
        return "The Flax model adds the input to the result, and PyTorch does not."
    return None


def pattern(ours: np.ndarray, theirs: np.ndarray, close: float) -> str | None:
    """Describes the first of the telling ways in which two arrays may differ."""
    if ours.shape != theirs.shape:
        return (
            f"The shapes differ: {ours.shape} in Flax, and {theirs.shape} in PyTorch with its channels last. "
            "Check strides, padding and cropping."
        )
    for side, value in (("The Flax model", ours), ("PyTorch", theirs)):
        if not np.isfinite(value).all():
            return f"{side} gives NaN or infinity."
    guesses = (*scaled(ours, theirs, close), *_border(ours, theirs, close), *_moved(ours, theirs, close))
    return next(iter(guesses), None)


def scaled(ours: np.ndarray, theirs: np.ndarray, close: float) -> Iterator[str]:
    offset = float((ours - theirs).mean(dtype=np.float64))
    factor = float((ours * theirs).sum(dtype=np.float64) / max((theirs * theirs).sum(dtype=np.float64), 1e-30))
    if factor and error_of(ours / factor, theirs) <= close:
        yield f"The Flax model's values are {factor:.4g} times PyTorch's."
    if error_of(ours - offset, theirs) <= close:
        yield f"The Flax model's values are PyTorch's {'plus' if offset > 0 else 'minus'} {abs(offset):.4g}."


def _axes(x: np.ndarray) -> dict[int, str]:
    """Names the axes of a picture or a video between its batch and its channels."""
    names = _AXES[5 - x.ndim :] if x.ndim in (4, 5) else ()
    return {axis: name for axis, name in enumerate(names, 1) if x.shape[axis] > 1}


def _border(ours: np.ndarray, theirs: np.ndarray, close: float) -> Iterator[str]:
    """Grows a box of agreement round the middle, and names what lies outside it."""
    wrong = np.abs(ours - theirs) > close * np.abs(theirs).max()
    axes = _axes(ours)
    positions = wrong.any(axis=tuple(axis for axis in range(ours.ndim) if axis not in axes))
    if not axes or positions.all():
        return
    box = [(int(right.min()), int(right.max()) + 1) for right in np.nonzero(~positions)]
    if positions[tuple(slice(*ends) for ends in box)].any():
        return
    parts = []
    for name, (start, stop), size in zip(axes.values(), box, positions.shape, strict=True):
        ends = [f"{end} {count}" for end, count in (("first", start), ("last", size - stop)) if count]
        parts += [f"the {' and '.join(ends)} of {size} {name}"] if ends else []
    yield f"Only the border differs ({', '.join(parts)}): check the padding, and what fills it."


def _moved(ours: np.ndarray, theirs: np.ndarray, close: float) -> Iterator[str]:
    for axis, name in _axes(ours).items():
        if error_of(np.flip(ours, axis), theirs) <= close:
            yield f"The {name} are in reverse order."
        a, b = np.moveaxis(ours, axis, 0), np.moveaxis(theirs, axis, 0)
        for shift in range(1, min(len(a), 4)):
            for late, early, word in ((a, b, "later"), (b, a, "earlier")):
                if error_of(late[shift:], early[:-shift]) <= close:
                    yield f"The Flax model's {name} come {shift} {word}: check on which side the padding goes."
    if error_of(np.sort(ours, -1), np.sort(theirs, -1)) <= close:
        yield "The values are the same, but the channels are in another order: check a split, concatenation or reshape."
    if error_of(np.sort(ours, None), np.sort(theirs, None)) <= close:
        yield "The values are the same, but in another order: check the order of axes in a reshape or a transpose."
