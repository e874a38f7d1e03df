"""Rules for padding, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxvae.translation._builder import Builder, fixed
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._layout import arrange, channels_last, isolate
from jaxvae.translation._operations._arithmetic import reduce
from jaxvae.translation._operations._table import Arguments, Rule, rule
from jaxvae.translation._program import Call
from jaxvae.translation._rows import MODES, Choice, choose, padded, without_time
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Tensor, joined, solid


def as_video(b: Builder, x: Tensor, rank: int) -> tuple[Tensor, list[int]]:
    """Lays (batch, channels, *space) out channels-last, and returns the axes of its `rank` dimensions of space.

    Frames, or pixels, that were folded into the batch keep their own axes.
    """
    if x.ndim != rank + 2:
        raise Unsupported("its input has no batch dimension")
    batch, channels, *space = x.dims
    axes = x.settled_axes() if x.space == 4 else ()
    if rank == 2 and axes and set(solid(batch)) == set(solid(joined(axes[:2]))):
        return arrange(b, x, (*axes[:2], *space, channels), 4), [2, 3]
    if rank == 1:
        is_folded = axes and set(solid(batch)) == set(solid(axes[0] + axes[2] + axes[3]))
        outer, *inner = (axes[0], axes[2], axes[3]) if is_folded else (batch, (), ())
        return arrange(b, x, (outer, *space, *inner, channels), 4), [1]
    return channels_last(b, x), list(range(1, rank + 1))


def _spatial(b: Builder, x: Tensor, rank: int) -> tuple[Tensor, list[int]]:
    """Does `as_video` for an operation that treats all channels alike, and so takes them wherever they lie."""
    axes = [x.axis_of(dim) or 0 for dim in range(-rank, 0)]
    is_ready = len(x.axes) == x.space + 1 and all(0 < axis < x.space for axis in axes)
    return (x, axes) if is_ready else as_video(b, x, rank)


def _result(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.resized((dim, axis, b.shape[dim]) for dim, axis in enumerate(axes, -len(axes)))


def per_axis(x: Tensor, axes: Sequence[int], values: Sequence[Any], neutral: Any) -> list[Any]:
    """Spreads the settings for some axes over all those of time and space."""
    given = dict(zip(axes, values, strict=True))
    return [given.get(axis, neutral) for axis in range(1, x.space)]


def per_dimension(values: Sequence[Any], rank: int) -> tuple[int, ...]:
    """Returns PyTorch's setting for each dimension. It may give one for all."""
    return tuple(fixed(value, "window") for value in (list(values) * rank if len(values) == 1 else values))


@rule("pad constant_pad_nd")
def _pad(b: Builder, a: Arguments) -> Tensor:
    mode, value = a.get("mode", "constant").replace("constant", "zeros"), a.get("value", 0)
    pairs = [(Size.of(a.pad[i]), Size.of(a.pad[i + 1])) for i in range(0, len(a.pad), 2)]
    amounts = {-1 - i: pair for i, pair in enumerate(pairs) if any(pair[0].values + pair[1].values)}
    if not amounts:
        return a.input
    x, axes = isolate(b, a.input, *amounts)
    like = x.resized((dim, axis, b.shape[dim]) for dim, axis in zip(amounts, axes, strict=True))

    def choice(before: Size, after: Size) -> Choice:
        return lambda rows, i: padded(rows, before.values[i], after.values[i], mode)

    def otherwise() -> Tensor:
        by_axis = dict(zip(axes, amounts.values(), strict=True))
        widths = tuple(by_axis.get(axis, (0, 0)) for axis in range(len(x.axes)))
        if not value and len(x.axes) == x.space + 1 and all(0 < axis < x.space for axis in axes):
            return b.write(like, "nn.Pad({1}, {2})({0})", x, widths[1:-1], mode)
        if mode == "zeros":
            gaps = tuple((*pair, 0) for pair in widths)
            return b.write(like, "jax.lax.pad({0}, jnp.array({2}, {0}.dtype), {1})", x, gaps, value)
        if min(min(size.values) for pair in amounts.values() for size in pair) < 0:
            raise Unsupported("it both crops and pads by copying")
        return b.write(like, "jnp.pad({0}, {1}, {2})", x, widths, MODES[mode])

    choices = {axis: choice(*pair) for axis, pair in zip(axes, amounts.values(), strict=True)}
    return otherwise() if value else choose(b, x, like, choices, otherwise)


def _pool(name: str, rank: int) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        x, axes = _spatial(b, a.input, rank)
        kernel, strides, padding = (
            per_dimension(v, rank) for v in (a.kernel_size, a.stride or a.kernel_size, a.padding)
        )
        if set(a.get("dilation", [1])) != {1} or a.get("divisor_override"):
            raise Unsupported("it has a dilation or a divisor_override")
        counts_padding = a.get("count_include_pad", True)
        if a.ceil_mode and name == "nn.AvgPool" and counts_padding and any(padding):
            raise Unsupported("it counts its padding and has ceil_mode")
        # With this much more at the end, rounding down gives the windows that PyTorch's ceil_mode does.
        ends = [p + a.ceil_mode * min(s - 1, k - 1 - p) for k, s, p in zip(kernel, strides, padding, strict=True)]
        settings = [
            per_axis(x, axes, *each)
            for each in ((kernel, 1), (strides, 1), (list(zip(padding, ends, strict=True)), (0, 0)))
        ]
        is_flat = x.space == 4 and 1 not in axes
        kernel, strides, pairs = (tuple(values[is_flat:]) for values in settings)
        arguments = {"kernel_size": kernel, "strides": same(strides), "padding": same_padding(pairs)}
        layer, like = Call(name, arguments, 1, {"strides": same(kernel), "padding": 0}), _result(b, x, axes)
        y = b.apply(like, layer, x)
        if name == "nn.AvgPool" and any(ends) and (a.ceil_mode or not counts_padding):
            return b.write(like, "{0} / {1}", y, b.apply(like, layer, b.write(x, "jnp.ones_like({0})", x)))
        return y

    return translate


def same(values: Sequence[Any]) -> Any:
    """Returns one value for all dimensions if they agree, and otherwise all of them."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def same_padding(pairs: Sequence[tuple[int, int]]) -> Any:
    return same([pair[0] for pair in pairs]) if all(before == after for before, after in pairs) else tuple(pairs)


def _adaptive_pool(name: str, rank: int) -> Rule:
    def translate(b: Builder, a: Arguments) -> Any:
        old, new = a.input.shape[-rank:], b.shape[-rank:]
        if all(size.is_one or size == own for size, own in zip(new, old, strict=True)):
            dims = [dim for dim in range(-rank, 0) if old[dim] != new[dim]]
            y = (
                reduce(b, a.input, dims, True, f"{{0}}.{'max' if name == 'nn.MaxPool' else 'mean'}({{1}})")
                if dims
                else a.input
            )
        elif all(size.divides(own) and (own // size).is_fixed for size, own in zip(new, old, strict=True)):
            kernel = [int(own // size) for size, own in zip(new, old, strict=True)]
            y = _pool(name, rank)(
                b, Arguments(input=a.input, kernel_size=kernel, stride=[], padding=[0], ceil_mode=False)
            )
        else:
            raise Unsupported("its windows change with the input's size")
        return y if len(b.shapes) == 1 else [y, Unsupported("its indices are used")]

    return translate


def _resize(method: str, rank: int) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        x, axes = _spatial(b, a.input, rank)
        like, old, new = _result(b, x, axes), a.input.shape[-rank:], b.shape[-rank:]
        whole = [size // own if own.divides(size) else None for size, own in zip(new, old, strict=True)]
        factors = a.get("scale_factors") or [int(n) if n and n.is_fixed else None for n in whole]
        if any(isinstance(value, float) for name, value in vars(a).items() if name.startswith("scales")):
            raise Unsupported("it is given both a size and factors")
        corners = bool(a.get("align_corners"))
        options = {"method": method.replace("-exact", ""), "align_corners": corners}

        def otherwise() -> Tensor:
            if None in factors:
                sizes = like.array.shape[1 + (x.space == 4 and 1 not in axes) : -1]
                return b.write(
                    like,
                    f"nn.resize({{0}}, {{1}}, {{2}}{', align_corners=True' * corners})",
                    x,
                    sizes,
                    options["method"],
                )
            spread = without_time(per_axis(x, axes, [int(f) if f % 1 == 0 else f for f in factors], 1), 1)
            defaults = {"method": "linear", "align_corners": False}
            return b.apply(like, Call("nn.Resize", {"factors": spread, **options}, 1, defaults), x)

        def repeat(count: Size) -> Choice:
            return lambda rows, i: np.repeat(rows, count.values[i])

        if method != "linear" and all(n and (f is None or f == int(n)) for n, f in zip(whole, factors, strict=True)):
            choices = {axis: repeat(n) for axis, n in zip(axes, whole, strict=True) if n}
            return choose(b, x, like, choices, otherwise)
        if method == "nearest-exact":
            raise Unsupported("its factors are not whole")
        return otherwise()

    return translate


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _kind in ("avg", "max"):
        rule(f"{_kind}_pool{_rank}d")(_pool(f"nn.{_kind.title()}Pool", _rank))
        rule(f"adaptive_{_kind}_pool{_rank}d")(_adaptive_pool(f"nn.{_kind.title()}Pool", _rank))
    rule(f"upsample_nearest{_rank}d")(_resize("nearest", _rank))
    rule(f"_upsample_nearest_exact{_rank}d")(_resize("nearest-exact", _rank))
    rule(f"upsample_{_linear}{_rank}d")(_resize("linear", _rank))
