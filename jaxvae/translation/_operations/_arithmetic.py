"""Rules for elementwise operations, reductions, casts and the making of new tensors."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxvae.translation._builder import Builder, Filled, scalar
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._layout import broadcast, isolate, reshape, separate
from jaxvae.translation._operations._origins import Broadcast, Mask, Scores
from jaxvae.translation._operations._table import OPERATIONS, Arguments, Rule, rule, template_rule
from jaxvae.translation._program import Array, Code
from jaxvae.translation._sizes import Size, product
from jaxvae.translation._tensor import Factor, Tensor, joined, size_of

_NARROWED = {"float64": "float32", "int64": "int32", "complex128": "complex64", "bool": "bool_"}


def dtype_code(name: str) -> Code:
    return Code(f"jnp.{_NARROWED.get(name, name)}")


def pointwise(b: Builder, template: str, *values: Any, shape: Sequence[Size] | None = None) -> Tensor:
    """Writes elementwise code on tensors and numbers, with the tensors laid out alike."""
    shape = b.shape if shape is None else shape
    used = {i: x for i, x in enumerate(values) if isinstance(x, Tensor) and f"{{{i}}}" in template}
    if any(x.shape == tuple(shape) and Broadcast.source(x) is x for x in used.values()):
        used = {index: Broadcast.source(x) for index, x in used.items()}
    like, operands = broadcast(b, list(used.values()), shape)
    arranged = dict(zip(used, operands, strict=True))
    return b.write(like, template, *(arranged.get(index, x) for index, x in enumerate(values)))


def elementwise(template: str) -> Rule:
    """Returns the rule for an operation that treats every entry alone, and broadcasts its tensors.

    Args:
        template: JAX code, with `{0}`, `{1}` and so on for the operation's arguments in the order of its schema. It can
            use `jax`, `jnp`, `np`, `math`, `rearrange`, `nnx` and `nn`.
    """
    return template_rule(template, lambda b, a: pointwise(b, template, *a.values()))


BUT_ZEROS = "jnp.where({0} == 0, 0, {0})"
"""The same values, whose zeros get no gradient. That is PyTorch's choice for a length, where JAX's gives NaN or 1."""

_BOUNDS = {
    1.0: ("jnp.where({0} < {1}, {1}, {0})", "jnp.where({0} > {1}, {1}, {0})"),
    0.5: ("jnp.maximum({0}, {1})", "jnp.minimum({0}, {1})"),
    0.0: ("jnp.where({0} <= {1}, {1}, {0})", "jnp.where({0} >= {1}, {1}, {0})"),
}
"""The code for a lower and an upper bound, by the share of its gradient that a value on the bound keeps."""

_SAME_NAME = "ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2 logical_not sign sin"
_SAME_NAME += " sinh sqrt square tan tanh trunc reciprocal"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ELEMENTWISE = {
    **{name: f"jnp.{name}({{0}})" for name in _SAME_NAME.split()},
    **{name: f"jnp.arc{name[1:]}({{0}})" for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: f"jax.nn.{name}({{0}})" for name in ("log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu")},
    **{name: f"jnp.{name}({{0}}, {{1}})" for name in ("fmod", "logical_and", "logical_or", "maximum", "minimum")},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    **dict.fromkeys(("__and__", "bitwise_and"), "{0} & {1}"),
    **dict.fromkeys(("__or__", "bitwise_or"), "{0} | {1}"),
    "abs": f"jnp.abs({BUT_ZEROS})",
    "addcmul": "{0} + {3} * {1} * {2}",
    "atan2": "jnp.arctan2({0}, {1})",
    "bitwise_not": "~{0}",
    "celu": "jax.nn.celu({0}, {1})",
    "detach": "jax.lax.stop_gradient({0})",
    "elu": "jax.nn.elu({0}, {1})",
    "erf": "jax.lax.erf({0})",
    "floor_divide": "{0} // {1}",
    "hardsigmoid": "jax.nn.hard_sigmoid({0})",
    "hardswish": "jax.nn.hard_swish({0})",
    "hardtanh": "jnp.where({0} <= {1}, {1}, jnp.where({0} >= {2}, {2}, {0}))",
    "leaky_relu": "jnp.where({0} > 0, {0}, {1} * {0})",
    "lerp": "{0} + {2} * ({1} - {0})",
    "nan_to_num": "jnp.nan_to_num({0}, nan={1} or 0.0, posinf={2}, neginf={3})",
    "neg": "-{0}",
    "remainder": "{0} % {1}",
    "rsqrt": "jax.lax.rsqrt({0})",
    "softplus": "jnp.where({0} * {1} > {2}, {0}, jax.nn.softplus({0} * {1}) / {1})",
    "where": "jnp.where({0}, {1}, {2})",
}
OPERATIONS.update({f"aten.{name}": elementwise(template) for name, template in _ELEMENTWISE.items()})


def _keeps(b: Builder, x: Any) -> bool:
    """Returns whether a tensor already has the result's shape and dtype."""
    return isinstance(x, Tensor) and x.shape == b.shape and b.dtype == b.operand_dtypes[0]


def _sum(sign: str, *, is_reversed: bool = False) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        x, y = (a.other, a.input) if is_reversed else (a.input, a.other)
        if scalar(y) == 0 and _keeps(b, x):
            return x
        return pointwise(b, f"{{0}} {sign} {'' if a.alpha == 1 else '{2} * '}{{1}}", x, y, a.alpha)

    return translate


OPERATIONS.update({"aten.add": _sum("+"), "aten.sub": _sum("-"), "aten.rsub": _sum("-", is_reversed=True)})


def _scaled(b: Builder, template: str, x: Any, y: Any, factor: float | None) -> Tensor:
    if factor == 1 and _keeps(b, x):
        return x
    result = pointwise(b, template, x, y)
    if factor is not None and (scores := Scores.of(x)) and result.axes == x.axes and scores.keys is None:
        result.array.origin = dataclasses.replace(scores, scale=scores.scale * factor)
    return result


@rule("mul")
def _mul(b: Builder, a: Arguments) -> Tensor:
    return _scaled(b, "{0} * {1}", a.input, a.other, scalar(a.other))


@rule("div true_divide")
def _div(b: Builder, a: Arguments) -> Tensor:
    if mode := a.get("rounding_mode"):
        template = "{0} // {1}" if mode == "floor" else "jnp.trunc({0} / {1}).astype({2})"
        return pointwise(b, template, a.input, a.other, dtype_code(b.dtype))
    divisor = scalar(a.other)
    return _scaled(b, "{0} / {1}", a.input, a.other, 1 / divisor if divisor else None)


def _share_on_bound(*, is_tensor: bool) -> float:
    """Asks the installed PyTorch for `clamp`'s gradient on a bound, since versions 2.13 and 2.14 differ in it."""
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(x.clamp(min=torch.zeros_like(x) if is_tensor else 0), x)[0])


@rule("clamp clip clamp_min clamp_max")
def _clamp(b: Builder, a: Arguments) -> Tensor:
    x, bounds = a.input, (a.get("min"), a.get("max"))
    templates = _BOUNDS[_share_on_bound(is_tensor=any(isinstance(bound, Tensor) for bound in bounds))]
    for template, bound in zip(templates, bounds, strict=True):
        x = x if bound is None else pointwise(b, template, x, bound)
    return x


@rule("pow")
def _pow(b: Builder, a: Arguments) -> Tensor:
    return pointwise(b, "jnp.square({0})" if scalar(a.exponent) == 2 else "jnp.power({0}, {1})", a.input, a.exponent)


@rule("gelu")
def _gelu(b: Builder, a: Arguments) -> Tensor:
    return pointwise(b, "jax.nn.gelu({0}, approximate={1})", a.input, a.approximate == "tanh")


@rule("round")
def _round(b: Builder, a: Arguments) -> Tensor:
    return pointwise(b, "jnp.round({0}, {1})" if a.get("decimals") else "jnp.round({0})", a.input, a.get("decimals"))


@rule("prelu")
def _prelu(b: Builder, a: Arguments) -> Tensor:
    slope = reshape(b, a.weight, (product(a.weight.shape), *[Size.of(1)] * (a.input.ndim - 2)))
    return pointwise(b, _ELEMENTWISE["leaky_relu"], a.input, slope)


@rule("masked_fill")
def _masked_fill(b: Builder, a: Arguments) -> Tensor:
    y, scores = pointwise(b, "jnp.where({1}, {2}, {0})", a.input, a.mask, a.value), Scores.of(a.input)
    if scores and scalar(a.value) == -math.inf and Mask.of(a.mask) == Mask("future") and y.axes == a.input.axes:
        y.array.origin = dataclasses.replace(scores, causal=(a.input.axis_of(-2), a.input.axis_of(-1)))
    return y


@rule("to _to_copy type_as")
def _cast(b: Builder, a: Arguments) -> Tensor:
    if dtype_code(b.dtype) == dtype_code(b.operand_dtypes[0]):
        return a.input
    y = b.write(a.input, "{0}.astype({1})", a.input, dtype_code(b.dtype))
    if b.dtype == "bool" and Mask.of(a.input) in (Mask("past"), Mask("future")):
        y.array.origin = a.input.array.origin
    return y


@rule("copy")
def _copy(b: Builder, a: Arguments) -> Tensor:
    if a.src.shape == b.shape:
        return a.src if b.dtype.startswith("float") else b.write(a.src, "{0}.astype({1})", a.src, dtype_code(b.dtype))
    return pointwise(b, "jnp.zeros_like({0}) + {1}", a.input, a.src)


def _filler(value: float | None) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        given = a.get("fill_value", a.get("value")) if value is None else value
        if (number := scalar(given)) is None:
            raise Unsupported("what it fills with is not a constant")
        x = a.get("input")
        like = x if isinstance(x, Tensor) and x.shape == b.shape else Tensor.of(Array(b.shape))
        kind = bool if b.dtype == "bool" else int if "int" in b.dtype else float
        return b.fill(like, kind(number))

    return translate


for _names, _value in (("zeros empty", 0), ("ones", 1), ("full", None)):
    for _name in _names.split():
        rule(f"{_name} {_name}_like new_{_name}")(_filler(_value))
rule("fill")(_filler(None))
rule("zero")(_filler(0))


@rule("arange")
def _arange(b: Builder, a: Arguments) -> Tensor:
    start, step = a.get("start", 0), a.get("step", 1)
    template = "jnp.arange({0}, dtype={1})" + " * {2}" * (step != 1) + " + {3}" * (start != 0)
    return b.write(Tensor.of(Array(b.shape)), template, b.shape[0], dtype_code(b.dtype), step, start)


@rule("linspace")
def _linspace(b: Builder, a: Arguments) -> Tensor:
    template = "jnp.linspace({0}, {1}, {2}, dtype={3})"
    return b.write(Tensor.of(Array(b.shape)), template, a.start, a.end, a.steps, dtype_code(b.dtype))


def reduce(b: Builder, x: Tensor, dims: Any, keepdim: bool, template: str, *more: Any) -> Tensor:
    """Writes a reduction, whose template has `{0}` for the array and `{1}` for the axis and any `keepdims`."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    dims = sorted(dim % max(x.ndim, 1) for dim in dims)
    x, axes = separate(b, x, dims) if x.ndim else (x, ())
    # A video keeps its axes, so that it stays a video.
    keeps = bool(x.space) and (min(axes, default=0) < x.space or len(x.axes) - len(axes) == x.space)
    units = {axis: (Factor(Size.of(1)),) for axis in axes}
    new = tuple(units.get(axis, group) for axis, group in enumerate(x.axes) if keeps or axis not in axes)
    left = [units.get(x.axis_of(dim), ()) if keeps else () for dim in range(x.ndim)]  # type: ignore[arg-type]
    result_dims = tuple(left[i] if i in dims else dim for i, dim in enumerate(x.dims) if keepdim or i not in dims)
    axis = -1 if axes == (len(x.axes) - 1,) else axes[0] if len(axes) == 1 else axes
    like = Tensor(Array(tuple(map(size_of, new))), new, result_dims, x.space)
    return b.write(like, template, x, Code(f"axis={axis}{', keepdims=True' * keeps}"), *more)


def _reduction(template: str) -> Rule:
    return lambda b, a: reduce(b, a.input, a.get("dim"), a.get("keepdim", False), template)


for _name in ("mean", "sum", "prod", "amax", "amin", "any", "all"):
    rule(_name)(_reduction(f"{{0}}.{_name.replace('am', 'm')}({{1}})"))
rule("logsumexp")(_reduction("jax.nn.logsumexp({0}, {1})"))


def _spread(name: str, *, with_mean: bool) -> Rule:
    def translate(b: Builder, a: Arguments) -> Any:
        correction, where = a.get("correction", int(a.get("unbiased", True))), (a.get("dim"), a.get("keepdim", False))
        y = reduce(b, a.input, *where, f"{{0}}.var({{1}}{', ddof={2}' * bool(correction)})", correction)
        y = b.write(y, f"jnp.sqrt({BUT_ZEROS})", y) if name == "std" else y
        return [y, reduce(b, a.input, *where, "{0}.mean({1})")] if with_mean else y

    return translate


for _name in ("var", "std"):
    rule(_name)(_spread(_name, with_mean=False))
    rule(f"{_name}_mean")(_spread(_name, with_mean=True))


@rule("linalg_vector_norm")
def _vector_norm(b: Builder, a: Arguments) -> Tensor:
    template = f"jnp.linalg.vector_norm({BUT_ZEROS}, {{1}}" + ", ord={2}" * (a.ord != 2) + ")"
    return reduce(b, a.input, a.dim, a.keepdim, template, a.ord)


def index_of(b: Builder, a: Arguments, name: str) -> Tensor:
    """Writes `argmin` or `argmax`, which count along one axis."""
    x, dim = (reshape(b, a.input, [product(a.input.shape)]), 0) if a.dim is None else (a.input, a.dim)
    x, _ = isolate(b, x, dim)
    if x.shape[dim].is_one:
        return b.fill(Tensor.of(Array(b.shape)), 0)
    return reshape(b, reduce(b, x, dim, False, f"{{0}}.{name}({{1}})"), b.shape)


def _extreme(name: str) -> Rule:
    def translate(b: Builder, a: Arguments) -> Any:
        if a.get("other") is not None:
            return pointwise(b, f"jnp.{name}imum({{0}}, {{1}})", a.input, a.other)
        y = reduce(b, a.input, a.get("dim"), a.get("keepdim", False), f"{{0}}.{name}({{1}})")
        return y if a.get("dim") is None else [y, index_of(b, a, f"arg{name}")]

    return translate


OPERATIONS.update({"aten.max": _extreme("max"), "aten.min": _extreme("min")})
rule("argmax")(lambda b, a: index_of(b, a, "argmax"))


def along(b: Builder, x: Tensor, dim: int, template: str, *more: Any) -> tuple[Tensor, int]:
    """Writes code that works along one axis, which is `{1}`, and keeps the shape. It also returns that axis."""
    x, (axis,) = isolate(b, x, dim)
    return b.write(x, template, x, -1 if axis == len(x.axes) - 1 else axis, *more), axis


rule("cumsum")(lambda b, a: along(b, a.input, a.dim, "{0}.cumsum({1})")[0])
rule("log_softmax _log_softmax")(lambda b, a: along(b, a.input, a.dim, "jax.nn.log_softmax({0}, {1})")[0])


@rule("glu")
def _glu(b: Builder, a: Arguments) -> Tensor:
    x, (axis,) = isolate(b, a.input, a.dim)
    return b.write(x.resized([(a.dim, axis, b.shape[a.dim])]), "jax.nn.glu({0}, {1})", x, axis)


def _triangle(name: str) -> Rule:
    def translate(b: Builder, a: Arguments) -> Tensor:
        x, axes = isolate(b, a.input, -2, -1)
        if axes != [len(x.axes) - 2, len(x.axes) - 1]:
            raise Unsupported("its matrices are not the last two axes of a channels-last array")
        y = b.write(x, f"jnp.{name}({{0}}, {{1}})", x, a.diagonal)
        kinds = {
            ("tril", 0, Filled(1)): "past",
            ("triu", 1, Filled(1)): "future",
            ("triu", 1, Filled(-math.inf)): "-inf",
        }
        if isinstance(x.array.origin, Filled) and x.shape[-1] == x.shape[-2] and len(joined(x.axes)) == 2:
            kind = kinds.get((name, a.diagonal, x.array.origin))
            y.array.origin = kind and Mask(kind)
        return y

    return translate


OPERATIONS.update({"aten.tril": _triangle("tril"), "aten.triu": _triangle("triu")})
