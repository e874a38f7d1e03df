"""Rules for views, slices, concatenations, repeats and other ways to pick entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxvae.translation._builder import Builder
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._layout import conform, isolate, plain, reshape, settle
from jaxvae.translation._operations._origins import Broadcast
from jaxvae.translation._operations._table import OPERATIONS, Arguments, Rule, rule, template_rule
from jaxvae.translation._program import Array, Call
from jaxvae.translation._rows import choose, concatenation, resample, without_time
from jaxvae.translation._sizes import Size, product
from jaxvae.translation._tensor import Factor, Tensor, size_of, solid

rule("alias clone contiguous lift_fresh_copy")(lambda b, a: a.input)
rule("squeeze")(lambda b, a: reshape(b, a.input, b.shape))
rule("permute")(lambda b, a: a.input.permuted(a.dims))
rule("t numpy_T")(lambda b, a: a.input.with_dims(reversed(a.input.dims)))


@rule("view reshape _unsafe_view view_as reshape_as flatten unflatten ravel")
def _reshape(b: Builder, a: Arguments) -> Tensor:
    y = reshape(b, a.input, b.shape)
    # A reshape that ends a shuffle of pixels makes a video again. The shuffle is written here, and not at each use.
    axes = list(map(solid, y.settled_axes())) if y.space and y.ndim in (4, 5) else [()]
    return settle(b, y) if axes[-1] and all(axis in map(solid, y.dims) for axis in axes[-3:]) else y


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Builder, a: Arguments) -> Tensor:
    if a.train and a.p:
        raise Unsupported("it draws random numbers even in evaluation")
    return a.input


@rule("unsqueeze")
def _unsqueeze(b: Builder, a: Arguments) -> Tensor:
    dim = a.dim % len(b.shape)
    return a.input.with_dims((*a.input.dims[:dim], (), *a.input.dims[dim:]))


@rule("transpose swapaxes swapdims mT")
def _transpose(b: Builder, a: Arguments) -> Tensor:
    x, *pair = a.values()
    order, (i, j) = list(range(x.ndim)), pair or (-2, -1)
    order[i], order[j] = order[j], order[i]
    return x.permuted(order)


@rule("movedim moveaxis")
def _movedim(b: Builder, a: Arguments) -> Tensor:
    marked = np.empty(tuple(range(a.input.ndim)))  # Each axis has its own number as its size.
    return a.input.permuted(np.moveaxis(marked, a.source, a.destination).shape)


def _index_code(x: Tensor, axis: int) -> str:
    return "..., " if axis and axis == len(x.axes) - 1 else ":, " * axis


def _bound(position: Size, length: Size) -> Size | None:
    """Returns a slice's bound as counted from whichever end makes it a constant, or None for the very end."""
    if position == length:
        return None
    return position - length if (position - length).is_fixed and not position.is_fixed else position


def _slice_code(x: Tensor, axis: int, start: Size, stop: Size, step: int = 1) -> tuple[str, list[Size | None]]:
    length = x.array.shape[axis]
    bounds = [None if start == Size.of(0) else _bound(start, length) or start, _bound(stop, length)]
    code = ":".join("" if bound is None else f"{{{index}}}" for index, bound in enumerate(bounds, 1))
    return f"[{_index_code(x, axis)}{code}{f':{step}' * (step > 1)}]", bounds


def narrow(b: Builder, x: Tensor, dim: int, start: Size, stop: Size, step: int = 1) -> Tensor:
    """Writes a slice whose bounds lie within the dimension."""
    size = (stop - start + (step - 1)) // step
    if size == x.shape[dim]:
        return x
    x, (axis,) = isolate(b, x, dim)
    like = x.resized([(dim, axis, size)])
    if step > 1 and 0 < axis < x.space == len(x.axes) - 1 and b.dtype.startswith("float"):
        strides = without_time([step if index == axis else 1 for index in range(1, x.space)], 1)
        layer = Call("nn.AvgPool", {"kernel_size": (1,) * len(strides), "strides": strides}, 2)
        return b.apply(like, layer, narrow(b, x, dim, start, stop))
    code, bounds = _slice_code(x, axis, start, stop, step)
    choices = {axis: lambda rows, i: rows[start.values[i] : stop.values[i] : step]}
    return choose(b, x, like, choices, lambda: b.write(like, "{0}" + code, x, *bounds))


def _clipped(bound: Size | int | None, length: Size, default: Size) -> Size:
    if bound is None:
        return default
    return Size.of(bound).map(lambda at, size: min(at, size) if at >= 0 else max(at + size, 0), length)


def _span(a: Arguments) -> tuple[Size, Size]:
    length = a.input.shape[a.dim]
    start = _clipped(a.start, length, Size.of(0))
    return start, _clipped(a.end, length, length).map(max, start)


rule("slice")(lambda b, a: narrow(b, a.input, a.dim, *_span(a), a.step))


@rule("narrow")
def _narrow(b: Builder, a: Arguments) -> Tensor:
    start = _clipped(a.start, a.input.shape[a.dim], Size.of(0))
    return narrow(b, a.input, a.dim, start, start + a.length)


def _select(b: Builder, x: Tensor, dim: int, index: Size | int) -> Tensor:
    start = _clipped(index, x.shape[dim], Size.of(0))
    y = narrow(b, x, dim, start, start + 1)
    return y.with_dims(group for index, group in enumerate(y.dims) if index != dim % x.ndim)


rule("select")(lambda b, a: _select(b, a.input, a.dim, a.index))
rule("unbind")(lambda b, a: [_select(b, a.input, a.dim, index) for index in range(len(b.shapes))])


@rule("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def _split(b: Builder, a: Arguments) -> list[Tensor]:
    x = a.input if len(b.shapes) == 1 else isolate(b, a.input, a.dim)[0]
    parts, start = [], Size.of(0)
    for shape in b.shapes:
        parts.append(narrow(b, x, a.dim, start, start + shape[a.dim]))
        start += shape[a.dim]
    return parts


@rule("slice_scatter select_scatter")
def _scatter(b: Builder, a: Arguments) -> Tensor:
    if "index" in vars(a):
        start = _clipped(a.index, a.input.shape[a.dim], Size.of(0))
        (start, stop), step = (start, start + 1), 1
    else:
        (start, stop), step = _span(a), a.step
    size, dim = (stop - start + (step - 1)) // step, a.dim % a.input.ndim
    part = reshape(b, a.src, (*b.shape[:dim], size, *b.shape[dim + 1 :]))
    if step == 1:
        before, after = (narrow(b, a.input, dim, *span) for span in ((Size.of(0), start), (stop, b.shape[dim])))
        return concatenate(b, [before, part, after], dim)
    x, (axis,) = isolate(b, a.input, dim)
    code, bounds = _slice_code(x, axis, start, stop, step)
    part = conform(b, part, x.resized([(dim, axis, size)]), keep_rank=True)
    return b.write(x, f"jnp.asarray({{0}}).at{code}.set({{3}})", x, *bounds, part)


def concatenate(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [x for x in parts if any(product(x.shape).values)]
    if len(parts) == 1:
        return parts[0]
    first = max(parts, key=lambda x: (x.space, not x.shape[dim].is_one))
    lead, (axis,) = isolate(b, settle(b, first), dim)
    like = lead.resized([(dim, axis, sum((x.shape[dim] for x in parts), Size.of(0)))])
    parts = [
        lead if x is first else conform(b, x, lead.resized([(dim, axis, x.shape[dim])]), keep_rank=True) for x in parts
    ]
    rows = concatenation(b, parts, axis)
    if rows and (y := resample(b, like, rows)):
        return y
    y = b.write(like, "jnp.concatenate({0}, {1})", parts, -1 if axis == len(like.axes) - 1 else axis)
    y.array.origin = rows
    return y


rule("cat concat concatenate")(lambda b, a: concatenate(b, a.tensors, a.dim))


@rule("stack")
def _stack(b: Builder, a: Arguments) -> Tensor:
    return concatenate(b, [_unsqueeze(b, Arguments(input=x, dim=a.dim)) for x in a.tensors], a.dim)


def _repeat(b: Builder, x: Tensor, dim: int, size: Size, *, interleaves: bool) -> Tensor:
    """Lengthens one dimension, by repeating each entry if it `interleaves`, and otherwise all of them in turn."""
    x, (axis,) = isolate(b, x, dim)
    like, count = x.resized([(dim, axis, size)]), size // x.shape[dim]
    interleaves, is_last = interleaves or x.shape[dim].is_one, axis == len(x.axes) - 1

    def otherwise() -> Tensor:
        if interleaves:
            return b.write(like, "jnp.repeat({0}, {1}, {2})", x, count, -1 if is_last else axis)
        return b.write(like, "jnp.tile({0}, {1})", x, (count, *[1] * (len(x.axes) - 1 - axis)))

    repeat: Any = np.repeat if interleaves else np.tile
    return choose(b, x, like, {axis: lambda rows, i: repeat(rows, count.values[i])}, otherwise)


@rule("repeat tile expand expand_as broadcast_to")
def _tile(b: Builder, a: Arguments) -> Tensor:
    y = x = a.input.with_dims(((),) * (len(b.shape) - a.input.ndim) + a.input.dims)
    longer = [dim for dim, size in enumerate(b.shape) if size != x.shape[dim]]
    for dim in longer:
        y = _repeat(b, y, dim, b.shape[dim], interleaves=False)
    if longer and all(x.shape[dim].is_one for dim in longer) and y.array.origin is None:
        y.array.origin = Broadcast(x, y.dims)
    return y


@rule("repeat_interleave")
def _repeat_interleave(b: Builder, a: Arguments) -> Tensor:
    if isinstance(a.repeats, Tensor):
        raise Unsupported("its repeats are a tensor")
    x, dim = (reshape(b, a.input, [product(a.input.shape)]), 0) if a.dim is None else (a.input, a.dim)
    return x if x.shape == b.shape else _repeat(b, x, dim, b.shape[dim], interleaves=True)


@rule("flip roll")
def _flip_or_roll(b: Builder, a: Arguments) -> Tensor:
    if not a.dims:
        raise Unsupported("it is given no dimensions")
    x, axes = isolate(b, a.input, *a.dims)
    template = "jnp.roll({0}, {2}, {1})" if "shifts" in vars(a) else "jnp.flip({0}, {1})"
    return b.write(x, template, x, tuple(axes), tuple(a.get("shifts", ())))


@rule("pixel_shuffle")
def _pixel_shuffle(b: Builder, a: Arguments) -> Tensor:
    factor, (*_, height, width) = Size.of(a.upscale_factor), a.input.shape
    x = reshape(b, a.input, (*b.shape[:-2], factor, factor, height, width))
    return settle(b, reshape(b, x.permuted([*range(x.ndim - 4), -2, -4, -1, -3]), b.shape))


@rule("pixel_unshuffle")
def _pixel_unshuffle(b: Builder, a: Arguments) -> Tensor:
    factor, (*_, height, width) = Size.of(a.downscale_factor), b.shape
    x = reshape(b, a.input, (*a.input.shape[:-2], height, factor, width, factor))
    return settle(b, reshape(b, x.permuted([*range(x.ndim - 4), -3, -1, -4, -2]), b.shape))


@rule("embedding")
def _embedding(b: Builder, a: Arguments) -> Tensor:
    if a.padding_idx >= 0 or a.scale_grad_by_freq:
        raise Unsupported("padding_idx and scale_grad_by_freq change its gradient")
    x, features = a.indices, (Factor(b.shape[-1]),)
    if x.space and len(x.axes) == x.space + 1 and size_of(x.axes[-1]).is_one:
        template, axes = "{0}[{1}[..., 0]]", (*x.axes[:-1], features)
    else:
        template, axes = "{0}[{1}]", (*x.axes, features)
    like = Tensor(Array(tuple(map(size_of, axes))), axes, (*x.dims, features), x.space)
    table = plain(b, a.weight)
    return b.write(
        like, template if table.array.value is None else template.replace("{0}", "jnp.asarray({0})"), table, x
    )


def _plain_all(b: Builder, value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_all(b, part) for part in value]
    return plain(b, value) if isinstance(value, Tensor) else value


def in_torch_layout(template: str) -> Rule:
    """Returns the rule for code that takes its arrays, and gives its results, with their axes in PyTorch's order.

    Args:
        template: JAX code, as for `elementwise`. It gives a tuple if the operation has several results.
    """

    def translate(b: Builder, a: Arguments) -> Any:
        y = b.compute(b.shape if len(b.shapes) == 1 else (), template, *_plain_all(b, a.values()))
        if len(b.shapes) == 1:
            return Tensor.of(y)
        return [Tensor.of(b.compute(shape, "{0}[{1}]", y, index)) for index, shape in enumerate(b.shapes)]

    return template_rule(template, translate)


_IN_TORCH_LAYOUT = {
    "gather": "jnp.take_along_axis({0}, {2}, {1})",
    "index_select": "jnp.take({0}, {2}, {1})",
    "one_hot": "jax.nn.one_hot({0}, {1}, dtype=jnp.int32)",
    "outer": "jnp.outer({0}, {1})",
}
OPERATIONS.update({f"aten.{name}": in_torch_layout(template) for name, template in _IN_TORCH_LAYOUT.items()})


@rule("meshgrid")
def _meshgrid(b: Builder, a: Arguments) -> list[Tensor]:
    lines = [plain(b, reshape(b, x, [product(x.shape)])) for x in a.tensors]
    grids = b.compute((), "jnp.meshgrid(*{0}, indexing={1})", lines, a.get("indexing", "ij"))
    return [Tensor.of(b.compute(shape, "{0}[{1}]", grids, index)) for index, shape in enumerate(b.shapes)]


@rule("index")
def _index(b: Builder, a: Arguments) -> Tensor:
    code = ", ".join(":" if x is None else f"{{{index}}}" for index, x in enumerate(a.indices, 1))
    return Tensor.of(b.compute(b.shape, f"jnp.asarray({{0}})[{code}]", *_plain_all(b, [a.input, *a.indices])))
