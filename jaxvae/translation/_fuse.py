"""Simplifies a program: drops what nothing reads, and folds padding, upsampling and gating into their neighbours."""

import collections
import dataclasses
import math
import re

from jaxvae.translation._operations import BUT_ZEROS, conv_call
from jaxvae.translation._program import Array, Call, Code, Program, Statement, leaves

_SILU = "jax.nn.silu({0})"


def simplify(program: Program) -> Program:
    statements = _needed(program.statements, leaves(program.result))
    pointwise = _fold_sigmoid, _fold_swiglu, _fold_rms_norm, _fold_gain, _fold_silu
    for fold in (*pointwise, *[_fold_padding] * 3, _fold_upsampling):
        context = _Context(statements, leaves(program.result))
        for statement in statements:
            fold(statement, context)
        statements = _needed(statements, leaves(program.result))
    return dataclasses.replace(program, statements=statements)


def _needed(statements: list[Statement], results: list[Array]) -> list[Statement]:
    needed, kept = set(results), []
    for statement in reversed(statements):
        if needed.intersection(statement.results):
            needed.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


class _Context:
    def __init__(self, statements: list[Statement], results: list[Array]) -> None:
        self._makers = {each.results[0]: each for each in statements}
        self._reads = collections.Counter([*results, *(x for each in statements for x in each.operands)])
        self._calls = collections.Counter(each.path for each in statements)

    def sole_source(self, x: Array, reads: int = 1) -> Statement | None:
        """Returns the statement that makes an array which is read only once, or so many times."""
        return self._makers.get(x) if self._reads[x] == reads else None

    def can_change(self, statement: Statement) -> bool:
        """Returns whether a statement calls a layer that no other does."""
        return statement.path is None or self._calls[statement.path] == 1


def _layer(statement: Statement | None, *names: str) -> Call | None:
    return statement.layer if statement and statement.layer and statement.layer.name in names else None


def _fold_sigmoid(product: Statement, context: _Context) -> None:
    for x, gate in (product.operands, product.operands[::-1]) if product.template == "{0} * {1}" else ():
        source = context.sole_source(gate)
        if source and source.template == "jax.nn.sigmoid({0})" and source.operands == [x]:
            product.template, product.operands = _SILU, [x]


def _fold_swiglu(product: Statement, context: _Context) -> None:
    """Recognises `value * silu(gate)` on the two halves of a linear layer's result, if nothing else reads that."""
    for x, y in (product.operands, product.operands[::-1]) if product.template == "{0} * {1}" else ():
        value, silu = context.sole_source(x), context.sole_source(y)
        gate = context.sole_source(silu.operands[0]) if silu and silu.template == _SILU else None
        if not (value and gate and len(value.operands) == 1 and value.operands == gate.operands):
            continue
        linear = context.sole_source(value.operands[0], reads=2)
        if linear and (layer := _layer(linear, "nnx.Linear")) and linear.wrapper == "{0}":
            half, is_odd = divmod(layer.arguments["out_features"], 2)
            first, second = f"{{0}}[..., :{half}]", f"{{0}}[..., {half}:]"
            if not is_odd and {value.template, gate.template} == {first, second}:
                linear.wrapper = f"nn.swiglu_with({{0}}{', gate_first=True' * (gate.template == first)})"
                linear.results, product.results = product.results, []


def _match(statement: Statement | None, context: _Context, *templates: str) -> tuple[Array, list[float]] | None:
    """Follows the last operand back through statements of these templates, in which `#` stands for a number.

    It returns the array that the earliest reads, and the numbers.
    """
    x, numbers = None, list[float]()
    for template in templates:
        pattern = re.escape(template).replace(re.escape("#"), r"([\d.e+-]+)")
        if statement is None or not (match := re.fullmatch(pattern, statement.template)):
            return None
        x, numbers = statement.operands[-1], numbers + list(map(float, match.groups()))
        statement = context.sole_source(x)
    return (x, numbers) if x else None


def _fold_rms_norm(last: Statement, context: _Context) -> None:
    """Recognises `normalize(x) * channels**0.5`, and `x * rsqrt(mean(x**2) + epsilon)`."""
    shape = last.results[0].shape
    if len(shape) not in (4, 5) or not shape[-1].is_fixed or not last.operands:
        return
    x, epsilon, quotient = None, 0.0, context.sole_source(last.operands[0])
    length = ("jnp.where({0} < 1e-12, 1e-12, {0})", f"jnp.linalg.vector_norm({BUT_ZEROS}, axis=-1, keepdims=True)")
    if (found := _match(last, context, "{0} * #", "{0} / {1}", *length)) and quotient:
        x = found[0] if quotient.operands[0] is found[0] and math.isclose(found[1][0] ** 2, int(shape[-1])) else None
    for start in (("{0} * {1}", "jax.lax.rsqrt({0})"), ("{0} / {1}", "jnp.sqrt({0})")):
        found = _match(last, context, *start, "{0} + #", "{0}.mean(axis=-1, keepdims=True)", "jnp.square({0})")
        if found and found[0] is last.operands[0]:
            x, (epsilon,) = found
    if x:
        arguments = {"num_features": int(shape[-1]), "epsilon": epsilon, "use_scale": False, "silu": False}
        last.template, last.operands = "", [x]
        last.layer = Call("nn.RMSNorm", arguments, 1, {"epsilon": 0.0, "silu": False})


def _fold_gain(product: Statement, context: _Context) -> None:
    for x, gain in (product.operands, product.operands[::-1]) if product.template == "{0} * {1}" else ():
        norm, flat = context.sole_source(x), _match(context.sole_source(gain), context, "{0}.reshape(#)")
        layer, weight = _layer(norm, "nn.RMSNorm"), flat[0] if flat else gain
        if norm and layer and not norm.path and weight.path and gain.shape == x.shape[-1:]:
            arguments = {"gain": Code("{0}"), "epsilon": layer.arguments["epsilon"], "silu": False}
            product.template, product.operands, product.gain = "", norm.operands, weight
            product.layer = Call("nn.rms_norm_with", arguments, 1, layer.defaults)


def _fold_silu(silu: Statement, context: _Context) -> None:
    norm = context.sole_source(silu.operands[0]) if silu.template == _SILU else None
    layer = _layer(norm, "nn.GroupNorm", "nn.RMSNorm", "nn.rms_norm_with")
    if norm and layer and context.can_change(norm) and not layer.arguments["silu"]:
        norm.layer, norm.results, silu.results = layer.replace(silu=True), silu.results, []


def _conv_and_source(conv: Statement, context: _Context, name: str) -> tuple[Call, Statement, Call] | None:
    layer = _layer(conv, "nn.Conv", "nn.CausalConv", "nn.TemporalConv")
    source = context.sole_source(conv.operands[0]) if layer and context.can_change(conv) else None
    return (layer, source, source.layer) if layer and source and source.layer and _layer(source, name) else None


def _fold_padding(conv: Statement, context: _Context) -> None:
    if not (found := _conv_and_source(conv, context, "nn.Pad")):
        return
    layer, source, pad = found
    arguments, pairs, modes = layer.facts
    axes = {1: [0], 2: [1, 2], 3: [0, 1, 2]}[len(pairs)]
    pairs, modes, mode = list(pairs), list(modes), pad.arguments["mode"]
    for axis, more in enumerate(((0, 0), *pad.arguments["padding"])[-3:]):
        if not any(more):
            continue
        if axis not in axes or min(more) < 0:
            return
        at = axes.index(axis)
        if any(pairs[at]) and (modes[at] != mode or mode not in ("zeros", "replicate")):
            return
        pairs[at], modes[at] = (pairs[at][0] + more[0], pairs[at][1] + more[1]), mode
    conv.layer, conv.operands = conv_call(arguments, pairs, modes), source.operands


def _fold_upsampling(conv: Statement, context: _Context) -> None:
    if not (found := _conv_and_source(conv, context, "nn.Upsample")):
        return
    layer, source, upsample = found
    arguments, pairs, modes = layer.facts
    is_plain = all(arguments[name] == 1 for name in ("strides", "kernel_dilation", "feature_group_count"))
    has_border = arguments["kernel_size"][-2:] == (3, 3) and pairs[-2:] == ((1, 1),) * 2 and "reflect" not in modes[-2:]
    if is_plain and has_border and upsample.arguments["factors"] == (2, 2):
        conv.layer, conv.operands = layer.replace(upsample=True), source.operands
