"""Rules for products of matrices. They recognise attention and vector quantisation, however those are written."""

import dataclasses
import math
from collections.abc import Sequence

from jaxvae.translation._builder import Builder, fixed
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._layout import arrange, conform, isolate, plain, reshape
from jaxvae.translation._operations._arithmetic import BUT_ZEROS, along, index_of, pointwise
from jaxvae.translation._operations._origins import Distances, Mask, Scores
from jaxvae.translation._operations._rotary import rotary_attention
from jaxvae.translation._operations._table import Arguments, rule
from jaxvae.translation._program import Call
from jaxvae.translation._sizes import Size, product
from jaxvae.translation._tensor import Tensor, joined, size_of, solid

_SPANS: dict[int, dict[str, tuple[int, ...]]] = {
    3: {"frame": (1, 2)},
    4: {"frame": (2, 3), "time": (1,), "clip": (1, 2, 3)},
}
"""For images and for videos, the axes that hold the tokens of each kind of attention."""


def _attend(b: Builder, q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool) -> Tensor | None:
    """Writes attention on (*batch, tokens, channels) as `nn.attend`, if the tokens are positions of a video."""
    if not q.space or not q.shape == k.shape == v.shape or not q.shape[-1].is_fixed:
        return None
    *positions, channels = q.settled_axes()
    tokens, heads = set(solid(q.dims[-2])), tuple(factor for factor in joined(q.dims[:-2]) if factor in channels)
    spans = [name for name, axes in _SPANS[q.space].items() if tokens == set(solid(joined(positions[i] for i in axes)))]
    if not spans or set(solid(channels)) != set(solid(heads + q.dims[-1])) or not size_of(heads).is_fixed:
        return None
    if causal and (spans[0] != "time" or solid(q.dims[-2]) != solid(positions[1])):
        return None
    q = arrange(b, q, (*positions, heads + q.dims[-1]), q.space)
    k, v = (conform(b, x, q, keep_rank=True) for x in (k, v))
    if not math.isclose(factor := scale * math.sqrt(int(q.shape[-1])), 1):
        q = b.write(q, "{0} * {1}", q, factor)
    options = {"num_heads": int(size_of(heads)), "over": spans[0], "causal": causal}
    rest = Call("", options, 0, {"num_heads": 1, "over": "frame", "causal": False}, template="{arguments}").code()
    return b.write(q, f"nn.attend({{0}}, {{1}}, {{2}}{', {3}' * bool(rest)})", q, k, v, rest)


def _attend_to_tokens(b: Builder, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor | None:
    """Writes a transformer's attention on (batch, heads, tokens, channels) as `nn.attend`, on a column of tokens."""
    if q.ndim != 4 or not q.shape == k.shape == v.shape or not (q.shape[1].is_fixed and q.shape[3].is_fixed):
        return None
    batch, heads, tokens, channels = q.shape
    column, order = (batch, tokens, Size.of(1), product([heads, channels])), [0, 2, 1, 3]
    queries, keys, values = (plain(b, reshape(b, x.permuted(order), column)) for x in (q, k, v))
    if not math.isclose(factor := scale * math.sqrt(int(channels)), 1):
        queries = b.write(queries, "{0} * {1}", queries, factor)
    y = b.compute(column, "nn.attend({0}, {1}, {2}, num_heads={3})", queries, keys, values, int(heads))
    return reshape(b, Tensor.of(y), (batch, tokens, heads, channels)).permuted(order)


@rule("scaled_dot_product_attention")
def _scaled_dot_product_attention(b: Builder, a: Arguments) -> Tensor:
    if a.dropout_p or a.enable_gqa:
        raise Unsupported("it has dropout or enable_gqa")
    scale = a.get("scale", fixed(a.query.shape[-1], "width") ** -0.5)
    is_boolean = a.attn_mask is not None and b.operand_dtypes[3] == "bool"
    causal = a.is_causal or Mask.of(a.attn_mask) == Mask("past" if is_boolean else "-inf")
    if a.attn_mask is None and not causal and (y := rotary_attention(b, a.query, a.key, a.value, scale)):
        return y
    if (a.attn_mask is None or causal) and (y := _attend(b, a.query, a.key, a.value, scale, causal=causal)):
        return y
    if a.attn_mask is None and not causal and (y := _attend_to_tokens(b, a.query, a.key, a.value, scale)):
        return y
    q, k, v = (plain(b, x) for x in (a.query, a.key, a.value))
    shape = (*b.shape[:-1], k.shape[-2])
    scores = b.compute(shape, "{0} @ {1}.mT * {2}", q, k, scale)
    if causal:
        scores = b.compute(shape, "jnp.where(jnp.tri(*{0}.shape[-2:], dtype=bool), {0}, -jnp.inf)", scores)
    elif a.attn_mask is not None:
        template = "jnp.where({1}, {0}, -jnp.inf)" if is_boolean else "{0} + {1}"
        scores = b.compute(shape, template, scores, plain(b, a.attn_mask))
    return Tensor.of(b.compute(b.shape, "jax.nn.softmax({0}) @ {1}", scores, v))


@rule("softmax _softmax _safe_softmax")
def _softmax(b: Builder, a: Arguments) -> Tensor:
    y, axis = along(b, a.input, a.dim, "jax.nn.softmax({0}, {1})")
    if (scores := Scores.of(a.input)) and y.axes == a.input.axes and scores.keys is None:
        y.array.origin = dataclasses.replace(scores, keys=axis)
    return y


def _product(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """Writes (*batch, m, k) times (*batch, n, k), which gives (*batch, m, n)."""
    if y := _weighted_values(b, left, right):
        return y
    if y := _weighted_values(b, right, left):
        return y.permuted([*range(y.ndim - 2), -1, -2])
    batch = tuple(p.map(max, q) for p, q in zip(left.shape[:-2], right.shape[:-2], strict=True))
    if product(right.shape[:-2]).is_one and not right.space:  # One matrix acts on an axis of the other operand.
        x, (axis,) = isolate(b, left, -1)
        if axis == len(x.axes) - 1:
            matrix = plain(b, reshape(b, right, right.shape[-2:]).permuted([1, 0]))
            return b.write(x.resized([(-1, axis, right.shape[-2])]), "{0} @ {1}", x, matrix)
    columns = plain(b, right.permuted([*range(right.ndim - 2), -1, -2]))
    y = Tensor.of(b.compute((*batch, left.shape[-2], right.shape[-2]), "{0} @ {1}", plain(b, left), columns))
    y.array.origin = Scores(left, right)
    return y


def _weighted_values(b: Builder, weights: Tensor, values: Tensor) -> Tensor | None:
    """Writes the product as attention, if `weights` is a softmax of scores along the axis that is summed."""
    scores, count = Scores.of(weights), len(weights.axes)
    if scores is None or scores.keys is None or weights.axis_of(-1) != scores.keys:
        return None
    queries = weights.axis_of(-2)
    is_in_order = solid(joined(weights.dims[:-2])) == solid(joined(weights.axes[:-2]))
    if (
        {queries, scores.keys} != {count - 2, count - 1}
        or not is_in_order
        or scores.causal not in (None, (queries, scores.keys))
    ):
        return None
    q, k = (scores.left, scores.right) if scores.keys == count - 1 else (scores.right, scores.left)
    v = values.permuted([*range(values.ndim - 2), -1, -2])
    if v.shape != weights.shape[:-2] + k.shape[-2:]:
        return None
    y = _attend(b, q, k, reshape(b, v, k.shape), scores.scale, causal=scores.causal is not None)
    return y and reshape(b, y, weights.shape[:-1] + k.shape[-1:])


def _matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    y = y.with_dims(((), *y.dims)) if y.ndim == 1 else y.permuted([*range(y.ndim - 2), -1, -2])
    rank = max(x.ndim, y.ndim)
    return reshape(
        b, _product(b, *(each.with_dims(((),) * (rank - each.ndim) + each.dims) for each in (x, y))), b.shape
    )


rule("matmul mm bmm mv dot")(lambda b, a: _matmul(b, *a.values()))


@rule("baddbmm addmm")
def _added_product(b: Builder, a: Arguments) -> Tensor:
    y = unscaled = _matmul(b, *a.values()[1:3])
    if a.alpha != 1:
        y = b.write(y, "{0} * {1}", y, a.alpha)
        if (scores := Scores.of(unscaled)) and isinstance(a.alpha, float):
            y.array.origin = dataclasses.replace(scores, scale=a.alpha)
    return pointwise(b, "{0} + {1}" + " * {2}" * (a.beta != 1), y, a.input, a.beta) if a.beta else y


@rule("einsum")
def _einsum(b: Builder, a: Arguments) -> Tensor:
    equation = a.equation.replace(" ", "")
    operands, _, result = equation.partition("->")
    labels = operands.split(",")
    if len(labels) == 2 and "->" in equation and "." not in equation and (y := _paired(b, a.tensors, labels, result)):
        return y
    return Tensor.of(b.compute(b.shape, "jnp.einsum({0}, *{1})", equation, [plain(b, x) for x in a.tensors]))


def _paired(b: Builder, tensors: Sequence[Tensor], labels: Sequence[str], result: str) -> Tensor | None:
    """Writes an einsum of two operands as a product of matrices, if it is one."""
    first, second = labels
    sizes = [dict(zip(own, x.shape, strict=True)) for own, x in zip(labels, tensors, strict=True)]
    batch, summed = ([c for c in first if c in second and (c in result) == is_kept] for is_kept in (True, False))
    free = [[c for c in own if c not in batch + summed] for own in labels]
    if any(len(set(own)) < len(own) for own in labels) or not set(free[0] + free[1]) <= set(result):
        return None
    if any(sizes[0][c] != sizes[1][c] for c in batch + summed):
        return None
    matrices = [
        x.with_dims(joined(x.dims[own.index(c)] for c in group) for group in (*batch, rows, summed))
        for x, own, rows in zip(tensors, labels, free, strict=True)
    ]
    order = batch + free[0] + free[1]
    y = reshape(b, _product(b, *matrices), [(sizes[0] | sizes[1])[c] for c in order])
    return y.permuted(map(order.index, result))


@rule("cdist _cdist_forward")
def _cdist(b: Builder, a: Arguments) -> Tensor:
    vectors = plain(b, a.x1), plain(b, a.x2)
    gaps = b.compute((*b.shape, a.x1.shape[-1]), "{0}[..., None, :] - {1}[..., None, :, :]", *vectors)
    y = Tensor.of(b.compute(b.shape, f"jnp.linalg.vector_norm({BUT_ZEROS}, axis=-1, ord={{1}})", gaps, a.p))
    if a.p == 2 and a.x2.ndim == 2:
        y.array.origin = Distances(a.x1, a.x2)
    return y


@rule("argmin")
def _argmin(b: Builder, a: Arguments) -> Tensor:
    origin = a.input.array.origin
    if isinstance(origin, Distances) and a.input.dims == a.input.axes and a.dim in (-1, a.input.ndim - 1):
        x, (axis,) = isolate(b, origin.vectors, -1)
        if axis == len(x.axes) - 1:
            like = x.resized([(-1, axis, Size.of(1))])
            return reshape(
                b, b.write(like, "nn.nearest_code({0}, {1})[..., None]", x, plain(b, origin.codebook)), b.shape
            )
    return index_of(b, a, "argmin")
