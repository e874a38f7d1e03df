"""Rules for the operations that have weights.

Where a submodule holds just the weights of one operation, it becomes a layer, whose kind tells `load_state_dict` how
they are laid out. Any other weights keep PyTorch's layout, and the code arranges them.
"""

from typing import Any

from jaxvae.translation._builder import Builder, fixed
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._layout import arrange, isolate, plain, reshape, separate
from jaxvae.translation._operations._arithmetic import pointwise, reduce
from jaxvae.translation._operations._table import Arguments, Rule, rule
from jaxvae.translation._operations._windows import as_video, per_axis, per_dimension, same, same_padding
from jaxvae.translation._program import Call
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Tensor, joined, solid

RMS_EPSILON = 2.0**-23
"""The epsilon of an RMS norm that is given none, which is that of float32."""

_ONE = Size.of(1)
_CONV_DEFAULTS = {"strides": 1, "output_padding": 0, "kernel_dilation": 1, "feature_group_count": 1, "use_bias": True}


def _last_axis(b: Builder, x: Tensor, dim: int) -> Tensor:
    """Lays the tensor out with this dimension as the array's last axis."""
    x, (axis,) = isolate(b, x, dim)
    axes = (*x.axes[:axis], *x.axes[axis + 1 :], x.axes[axis])
    return arrange(b, x, axes, x.space if axis >= x.space else 0)


def _linear(b: Builder, x: Tensor, dim: int, weight: Tensor, bias: Tensor | None) -> Tensor:
    x = _last_axis(b, x, dim)
    like = x.resized([(dim, len(x.axes) - 1, weight.shape[0])])
    if path := b.owner(weight=weight, bias=bias):
        widths = {"in_features": int(weight.shape[1]), "out_features": int(weight.shape[0])}
        layer = Call("nnx.Linear", {**widths, "use_bias": bias is not None}, 2, {"use_bias": True}, True)
        return b.apply(like, layer, x, path)
    y = b.write(like, "{0} @ {1}.T", x, plain(b, reshape(b, weight, weight.shape[:2])))
    return y if bias is None else b.write(like, "{0} + {1}", y, plain(b, bias))


rule("linear")(lambda b, a: _linear(b, a.input, -1, a.weight, a.bias))


def _convolution(rank: int, *, transposed: bool) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        kernel = tuple(fixed(size, "kernel") for size in a.weight.shape[2:])
        strides, dilation = per_dimension(a.stride, rank), per_dimension(a.dilation, rank)
        if isinstance(a.padding, str):
            reaches = [(k - 1) * d * (a.padding == "same") for k, d in zip(kernel, dilation, strict=True)]
            pairs = [(reach // 2, reach - reach // 2) for reach in reaches]
        else:
            pairs = [(amount, amount) for amount in per_dimension(a.padding, rank)]
        is_pointwise = (kernel, strides, pairs, a.groups, transposed) == ((1,), (1,), [(0, 0)], 1, False)
        if is_pointwise and a.input.ndim == 3 and a.input.space and a.input.axis_of(2) is None:
            return _linear(b, a.input, 1, a.weight, a.bias)  # It runs over pixels that were put in a row.
        x, axes = as_video(b, a.input, rank)
        like = x.resized([(1, x.space, b.shape[1]), *((d, axis, b.shape[d]) for d, axis in enumerate(axes, 2))])
        path = None if transposed and rank == 1 else b.owner(weight=a.weight, bias=a.bias)

        def spread(values: Any, neutral: Any) -> Any:
            return per_axis(x, axes, values, neutral) if rank == 1 and not path else values

        options = {"strides": same(spread(strides, 1)), "padding": same_padding(spread(pairs, (0, 0)))}
        if transposed:
            options["output_padding"] = same(spread(per_dimension(a.output_padding, rank), 0))
        options |= {"kernel_dilation": same(spread(dilation, 1)), "feature_group_count": fixed(a.groups, "groups")}
        defaults = {**_CONV_DEFAULTS, **({"padding": 0} if transposed else {})}
        if not path:
            rest = Call(
                "", {**options, "transposed": transposed}, 0, {**defaults, "transposed": False}, template="{arguments}"
            )
            bias = None if a.bias is None else plain(b, a.bias)
            template = f"nn.convolve({{0}}, {{1}}{', {2}' * bool(bias)}, {{3}})"
            return b.write(like, template, x, _kernel(b, a.weight, a.groups if transposed else None), bias, rest.code())
        arguments = {"in_features": fixed(a.input.shape[1], "width"), "out_features": int(b.shape[1])}
        arguments |= {"kernel_size": kernel, **options, "use_bias": a.bias is not None}  # type: ignore[dict-item]
        if transposed:
            return b.apply(like, Call("nn.ConvTranspose", arguments, 3, defaults, True), x, path)
        return b.apply(like, conv_call(arguments, pairs, ["zeros"] * rank), x, path)

    return translate


def conv_call(arguments: dict[str, Any], pairs: list[tuple[int, int]], modes: list[str]) -> Call:
    """Returns the call of a `Conv`, `CausalConv` or `TemporalConv` with this padding. It keeps that in its `facts`."""
    kernel, facts = arguments["kernel_size"], (dict(arguments), tuple(pairs), tuple(modes))
    arguments, dilation = dict(arguments), arguments["kernel_dilation"]
    past = (kernel[0] - 1) * (dilation if isinstance(dilation, int) else dilation[0])
    name, defaults = "nn.Conv", {**_CONV_DEFAULTS, "padding_mode": "zeros", "upsample": False}
    if len(kernel) == 1:
        padding = "CAUSAL" if past and pairs[0] == (past, 0) else same(pairs[0])
        arguments |= {"kernel_size": kernel[0], "padding": padding, "padding_mode": modes[0]}
        return Call("nn.TemporalConv", arguments, 3, defaults, True, facts=facts)
    if len(kernel) == 3 and past and pairs[0] == (past, 0) and modes[0] in ("zeros", "replicate"):
        name, arguments["time_padding_mode"], defaults["time_padding_mode"] = "nn.CausalConv", modes[0], "zeros"
        arguments["kernel_size"], pairs, modes = same(kernel), pairs[1:], modes[1:]
    used = [mode for mode, pair in zip(modes, pairs, strict=True) if any(pair)] or ["zeros"]
    arguments |= {"padding": same_padding(pairs), "padding_mode": used[0] if len(set(used)) == 1 else tuple(modes)}
    if set(kernel) == {1}:
        defaults["padding"] = 0
    return Call(name, arguments, 3, defaults, True, facts=facts)


def _kernel(b: Builder, weight: Tensor, transposed_groups: int | None) -> Tensor:
    """Lays a kernel out as (*space, in / groups, out). One of a single dimension runs along time."""
    if transposed_groups is None:
        outputs, inputs, *space = weight.dims
    else:
        weight = reshape(
            b, weight, (Size.of(transposed_groups), weight.shape[0] // transposed_groups, *weight.shape[1:])
        )
        groups, inputs, outputs, *space = weight.dims
        outputs = groups + outputs
    return arrange(b, weight, (*space, *[(), ()] * (len(space) == 1), inputs, outputs))


for _rank in (1, 2, 3):
    rule(f"conv{_rank}d")(_convolution(_rank, transposed=False))
    rule(f"conv_transpose{_rank}d")(_convolution(_rank, transposed=True))


def _affine(b: Builder, y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Multiplies by a gain and adds a bias, either of which may be None, that lie before `trailing` dimensions."""
    for template, x in (("{0} * {1}", weight), ("{0} + {1}", bias)):
        y = y if x is None else pointwise(b, template, y, x.with_dims(x.dims + ((),) * trailing))
    return y


def _group_norm(b: Builder, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    batch, channels, *rest = x.dims
    axes = x.settled_axes() if x.space else ()
    folded = [n for n in range(1, x.space - 1) if set(solid(batch)) == set(solid(joined(axes[:n])))]
    if folded and set(solid(channels)) == set(solid(axes[-1])):
        x = arrange(b, x, (*axes[:-1], channels), x.space)
    else:
        folded, x = [1], arrange(b, x, (batch, joined(rest[:-1]), joined(rest[-1:]), channels), 3)
    arguments = {"num_features": fixed(x.shape[1], "width"), "num_groups": groups, "epsilon": eps}
    defaults = {"epsilon": 1e-6, "silu": False, "per_frame": False}
    layer = Call("nn.GroupNorm", {**arguments, "silu": False, "per_frame": folded[-1] == 2}, 2, defaults)
    if weight and bias and (path := b.owner(weight=weight, bias=bias)):
        return b.apply(x, layer, x, path)
    return _affine(b, b.apply(x, layer, x), weight, bias, x.ndim - 2)


rule("group_norm")(lambda b, a: _group_norm(b, a.input, fixed(a.num_groups, "groups"), a.weight, a.bias, a.eps))


@rule("batch_norm instance_norm _native_batch_norm_legit_no_training")
def _batch_norm(b: Builder, a: Arguments) -> Any:
    x, features = a.input, fixed(a.input.shape[1], "width")
    if a.get("training"):
        raise Unsupported("it takes its statistics from the batch even in evaluation")
    if a.get("use_input_stats"):
        return _group_norm(b, x, features, a.weight, a.bias, a.eps)
    if path := b.owner(weight=a.weight, bias=a.bias, running_mean=a.running_mean, running_var=a.running_var):
        arguments = {"num_features": features, "use_running_average": True, "epsilon": a.eps}
        arguments |= {"use_scale": a.weight is not None, "use_bias": a.bias is not None}
        layer = Call("nnx.BatchNorm", arguments, 1, {"epsilon": 1e-5, "use_scale": True, "use_bias": True}, True)
        x = _last_axis(b, x, 1)
        y = b.apply(x, layer, x, path)
    else:
        mean, variance = (v.with_dims(v.dims + ((),) * (x.ndim - 2)) for v in (a.running_mean, a.running_var))
        y = pointwise(b, "({0} - {1}) * jax.lax.rsqrt({2} + {3})", x, mean, variance, a.eps)
        y = _affine(b, y, a.weight, a.bias, x.ndim - 2)
    return y if len(b.shapes) == 1 else [y, None, None]


@rule("layer_norm")
def _layer_norm(b: Builder, a: Arguments) -> Tensor:
    if len(a.normalized_shape) == 1 and (path := b.owner(weight=a.weight, bias=a.bias)):
        arguments = {"num_features": int(b.shape[-1]), "epsilon": a.eps, "use_bias": a.bias is not None}
        layer = Call(
            "nnx.LayerNorm", {**arguments, "use_fast_variance": False}, 1, {"epsilon": 1e-6, "use_bias": True}, True
        )
        x = _last_axis(b, a.input, -1)
        return b.apply(x, layer, x, path)
    x, axes = separate(b, a.input, range(-len(a.normalized_shape), 0))
    y = b.write(x, 'jax.nn.standardize({0}, {1}, epsilon={2}, algorithm="stable")', x, same(axes or [()]), a.eps)
    return _affine(b, y, a.weight, a.bias)


@rule("rms_norm")
def _rms_norm(b: Builder, a: Arguments) -> Tensor:
    eps, dims = a.get("eps", RMS_EPSILON), range(-len(a.normalized_shape), 0)
    if len(dims) == 1 and (path := b.owner(weight=a.weight)):
        x, arguments = _last_axis(b, a.input, -1), {"num_features": int(b.shape[-1]), "epsilon": eps}
        if x.space and len(x.axes) == x.space + 1:
            return b.apply(x, Call("nn.RMSNorm", {**arguments, "silu": False}, 1, {"silu": False}), x, path)
        return b.apply(x, Call("nnx.RMSNorm", arguments, 1, takes_rngs=True), x, path)
    mean_square = reduce(b, a.input, dims, True, "jnp.square({0}).mean({1})")
    return _affine(b, pointwise(b, "{0} * jax.lax.rsqrt({1} + {2})", a.input, mean_square, eps), a.weight, None)
