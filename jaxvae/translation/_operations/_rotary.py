"""Recognises attention whose queries and keys get an RMS norm without a gain, and then a rotary embedding.

`nn.rotary_attention` is right only for a true rotation. So each channel is followed back through PyTorch's operations
as a symbolic expression, which must equal a rotation's, however the code spells that.
"""

import math
from typing import Any

import numpy as np

from jaxvae.translation._builder import Builder, Operation
from jaxvae.translation._layout import plain
from jaxvae.translation._operations._indexing import narrow
from jaxvae.translation._operations._layers import RMS_EPSILON
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Tensor

_Axes = tuple[int | None, ...]
"""The axis of (batch, tokens, heads, channels) along which each dimension of a tensor lies, or None for a size of 1."""

_REARRANGING = "aten.permute", "aten.transpose", "aten.unsqueeze", "aten.view", "aten.reshape"
_ARITHMETIC = {"aten.add": np.add, "aten.sub": np.subtract, "aten.mul": np.multiply, "aten.neg": np.negative}


def rotary_attention(b: Builder, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor | None:
    """Writes attention on (batch, heads, tokens, channels) as `nn.rotary_attention`, if it provably is that."""
    if q.ndim != 4 or not q.shape == k.shape == v.shape or not math.isclose(scale, int(q.shape[3]) ** -0.5):
        return None
    if len(b.inputs[0].shape) == 5 and q.shape[0] != b.inputs[0].shape[0]:
        return None  # With frames in the batch, only `nn.attend` streams.
    order, channels = (0, 2, 1, 3), _Channels(b.makers)
    queries, keys, v = channels.of(q, order), channels.of(k, order), v.permuted(order)
    pairs = sum(not entry.is_Symbol for entry in queries) // 2
    if not pairs or len(channels.norms) != 2 or not channels.angles:
        return None
    (q, epsilon, normed_queries), (k, key_epsilon, normed_keys) = channels.norms
    angles, each = channels.angles[-1]
    fits = q.shape == k.shape == v.shape and angles.shape[1:3] == (v.shape[1], Size.of(1)) and len(each) >= pairs
    if not fits or epsilon != key_epsilon:
        return None
    if [*queries, *keys] != [*_rotated(normed_queries, each[:pairs]), *_rotated(normed_keys, each[:pairs])]:
        return None
    angles = narrow(b, angles, 3, Size.of(0), Size.of(pairs))
    angles = angles.with_dims(angles.dims[dim] for dim in (0, 1, 3)[angles.shape[0].is_one :])
    template = "nn.rotary_attention({0}, {1}, {2}, {3}, epsilon={4})"
    return Tensor.of(b.compute(v.shape, template, *(plain(b, x) for x in (q, k, v, angles)), epsilon)).permuted(order)


def _rotated(x: np.ndarray, angles: np.ndarray) -> list[Any]:
    cos, sin = _applied("cos", angles), _applied("sin", angles)
    first, second, rest = np.split(x, [len(angles), 2 * len(angles)])
    return [*(first * cos - second * sin), *(second * cos + first * sin), *rest]


def _applied(function: str, x: np.ndarray) -> np.ndarray:
    import sympy

    return np.array([sympy.Function(function)(entry) for entry in x])


class _Channels:
    """Gives a SymPy expression for each entry of a tensor's last dimension. What it cannot follow becomes symbols."""

    def __init__(self, makers: dict[Tensor, Operation]) -> None:
        self._makers, self._known = makers, dict[tuple[Tensor, _Axes], np.ndarray]()
        self.norms: list[tuple[Tensor, float, np.ndarray]] = []
        """The input, the epsilon and the result of each RMS norm without a gain that was reached."""
        self.angles: list[tuple[Tensor, np.ndarray]] = []
        """The operand of each cosine that was reached, and its entries."""

    def of(self, x: Tensor, axes: _Axes) -> np.ndarray:
        axes = tuple(None if size.is_one else axis for size, axis in zip(x.shape, axes[-x.ndim :], strict=True))
        if (x, axes) not in self._known:
            self._known[x, axes] = self._follow(x, axes)
        return self._known[x, axes]

    def _follow(self, x: Tensor, axes: _Axes) -> np.ndarray:
        import sympy

        symbols = np.array([sympy.Dummy() for _ in range(int(x.shape[-1]))])
        if x not in self._makers:
            return symbols
        name, a, results = self._makers[x]
        operands = a.get("tensors") or [y for y in (a.get("input"), a.get("other")) if y is not None]
        if not all(isinstance(y, Tensor) and y.ndim and y.shape[-1].is_fixed for y in (*operands, *results)):
            return symbols
        parts, is_last = (self.of(y, axes) for y in operands), a.get("dim") in (-1, x.ndim - 1)
        if name in _REARRANGING and a.input.dims[-1] == x.dims[-1] and set(a.input.dims) <= set(x.dims):
            return self.of(a.input, tuple(axes[x.dims.index(dim)] for dim in a.input.dims))
        if name in _ARITHMETIC and a.get("alpha", 1) == 1:
            return _ARITHMETIC[name](*parts)
        if name == "aten.cat" and is_last:
            return np.concatenate(list(parts))
        if name in ("aten.tile", "aten.repeat") and a.input.shape[:-1] == x.shape[:-1]:
            return np.resize(next(parts), len(symbols))
        if name == "aten.slice" and is_last and not any(isinstance(bound, Size) for bound in a.values()):
            return next(parts)[a.start : a.end : a.step]
        if name in ("aten.chunk", "aten.split", "aten.split_with_sizes") and is_last:
            return next(parts)[sum(int(y.shape[-1]) for y in results[: results.index(x)]) :][: len(symbols)]
        if name in ("aten.cos", "aten.sin"):
            angles = next(parts)
            self.angles += [(_as_heads(a.input, axes), angles)] * (name == "aten.cos")
            return _applied(name.removeprefix("aten."), angles)
        if name == "aten.rms_norm" and a.weight is None and len(a.normalized_shape) == 1:
            self.norms.append((_as_heads(a.input, axes), a.get("eps", RMS_EPSILON), symbols))
        return symbols


def _as_heads(x: Tensor, axes: _Axes) -> Tensor:
    return x.with_dims(x.dims[axes.index(axis)] if axis in axes else () for axis in range(4))
