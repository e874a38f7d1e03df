"""Follows a clip's frames through two traces of a model at different lengths, and refuses whatever mixes them."""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxvae.nn._layer import NotStreamable
from jaxvae.nn.streaming._trace import placeholder
from jaxvae.parallel.mesh import TIME

INPUT = -1
"""The number of the model's input as a source of frames. The other sources are the calls of layers, by their index."""

_LENGTH = (
    "what it does depends on the number of frames or on a frame's position, which a chunk does not tell it. Write it "
    "as a jaxvae.nn.Layer, whose advance() can keep a state"
)


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh device_put digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg nextafter not
    one_minus_square or population_count pow real reduce_precision rem reshard round rsqrt select_n sharding_constraint
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_KEEP_OR_RESIZE = """
    argmax argmin broadcast_in_dim concatenate dot_general dynamic_slice reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum reduce_xor slice split squeeze stack tile transpose unstack
"""
_ALWAYS = frozenset(_ELEMENTWISE.split() + _KEEP_OR_RESIZE.split())
"""The primitives that never mix frames unnoticed: the second kind removes or resizes any axis that it works along."""

_SIZE_PARAMETERS = frozenset({"limit_indices", "new_sizes", "shape", "slice_sizes"})
"""The parameters that spell out a result's shape, and so may differ with the length of the clip."""

_CALLS = frozenset({"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})
"""The primitives that only run an inner program on their operands."""


class _FrameAxis(NamedTuple):
    """Says that `runs` runs of `length` frames, such as one for each sample, lie along `axis` of an array.

    One frame may take several entries of that axis.
    """

    axis: int
    runs: int
    length: int
    source: int | None
    """Where the frames come from, or None if they are all alike, as those of a broadcast bias are."""


class FrameSource(NamedTuple):
    """Says that a video has `rate` frames for each frame of `source`."""

    source: int
    rate: int


class FrameFlow:
    """Reads two traces side by side. An axis whose size differs between them is the one that holds the frames."""

    def __init__(self, name: str, program: Any, other: Any) -> None:
        self.counts = {INPUT: program.in_avals[0].shape[TIME]}
        """The frames of each source, in the first trace."""
        self.joins: list[tuple[int, int]] = []
        """Sources whose frames meet in an operation, and so must keep pace."""
        self.calls: list[tuple[str, FrameSource | None]] = []
        """Each layer that is called on a video, and what it reads; None if its time is not the clip's."""
        self._name, self._stack = name, list[Any]()
        results = self._follow(program, other, [_FrameAxis(TIME, 1, self.counts[INPUT], INPUT)])
        self.results = [self._source_of(*pair, "result") for pair in zip(results, program.out_avals, strict=True)]

    def _follow(self, program: Any, other: Any, operands: list[_FrameAxis | None]) -> list[_FrameAxis | None]:
        fixed, other_fixed = _constants(program), _constants(other)
        program, other = getattr(program, "jaxpr", program), getattr(other, "jaxpr", other)
        known = dict(zip(program.invars, operands, strict=True))

        def read(variables: list[Any]) -> list[_FrameAxis | None]:
            return [None if isinstance(x, core.Literal) else known.get(x) for x in variables]

        for eqn, other_eqn in itertools.zip_longest(program.eqns, other.eqns):
            self._stack.append(eqn or other_eqn)
            if eqn is None or other_eqn is None or eqn.primitive != other_eqn.primitive:
                self._refuse(_LENGTH)
            if not _same(fixed(eqn.invars), other_fixed(other_eqn.invars)):
                self._refuse(_LENGTH)
            known.update(zip(eqn.outvars, self._apply(eqn, other_eqn, read(eqn.invars)), strict=True))
            self._stack.pop()
        if not _same(fixed(program.outvars), other_fixed(other.outvars)):
            self._refuse(_LENGTH)
        return read(program.outvars)

    def _apply(self, eqn: Any, other_eqn: Any, operands: list[_FrameAxis | None]) -> list[_FrameAxis | None]:
        name = eqn.primitive.name
        mixes = (
            f"it applies {name} across frames. To mix frames, use the layers of jaxvae.nn, such as CausalConv, Pad "
            "(which also crops), AvgPool, Resize and GroupNorm(per_frame=True), or write a Layer"
        )
        axes = [_varying(x.aval, y.aval) for x, y in zip(eqn.outvars, other_eqn.outvars, strict=False)]
        given = [(x, v.aval.shape[x.axis]) for x, v in zip(operands, eqn.invars, strict=True) if x is not None]
        if eqn.primitive is placeholder and eqn.params["index"] is not None:
            return [self._call(eqn, operands[0])]
        if name in _CALLS or not (given or any(axes)):
            if not _same(_numeric_parameters(eqn), _numeric_parameters(other_eqn)):
                self._refuse(_LENGTH)
            results: list[_FrameAxis | None] = [None] * len(axes)
            for inner, other_inner in zip(_programs(eqn), _programs(other_eqn), strict=True):
                nothing: list[_FrameAxis | None] = [None] * len(getattr(inner, "jaxpr", inner).invars)
                passed = self._follow(inner, other_inner, operands if name in _CALLS else nothing)
                results = passed if name in _CALLS else results
            return results
        if not axes:
            return []
        if any(len(found) != 1 for found in axes):
            self._refuse(mixes)
        sizes = [y.aval.shape[axis] for y, (axis,) in zip(eqn.outvars, axes, strict=True)]
        if not given:
            if name != "broadcast_in_dim" and (name != "iota" or (eqn.params["dimension"],) == axes[0]):
                self._refuse(_LENGTH)
            return [_FrameAxis(axes[0][0], 1, sizes[0], None)]
        lead = self._joined(given, mixes)
        if name == "reshape":
            runs = _reshaped_runs(eqn, lead.axis, axes[0][0], lead.runs, lead.length) or self._refuse(mixes)
            return [lead._replace(axis=axes[0][0], runs=runs)]
        held = [None if x is None else x.axis for x in operands]
        is_apart = set(held) <= {0, None} if eqn.primitive is placeholder else _is_independent(eqn, held)
        if not is_apart or len({*sizes, *(size for _, size in given)}) > 1:
            self._refuse(mixes)
        if not _same(_numeric_parameters(eqn), _numeric_parameters(other_eqn)):
            self._refuse(_LENGTH)
        return [lead._replace(axis=axis) for (axis,) in axes]

    def _joined(self, given: list[tuple[_FrameAxis, int]], reason: str) -> _FrameAxis:
        """Returns the operand with the fewest frames, if each frame of the others lies within one of those."""
        lead = min((x for x, _ in given), key=lambda x: (x.source is None, x.length))
        for x, size in given:
            is_constant = x.source is None and x.length == size
            if not is_constant and (x.runs != lead.runs or x.length % lead.length):
                self._refuse(reason)
            if x.source is not None and lead.source is not None:
                self.joins.append((lead.source, x.source))
        return lead

    def _call(self, eqn: Any, x: _FrameAxis | None) -> _FrameAxis | None:
        name, index = eqn.params["name"], eqn.params["index"]
        if len(self._stack) > 1:
            self._refuse(f"it calls {name} inside jit, remat or a loop, which no state can leave. Call it directly")
        if x is None or (x.axis == 0 and not eqn.params["opaque"]):
            self.calls.append((name, None))
            return x
        if eqn.params["refusal"]:
            raise NotStreamable(eqn.params["refusal"])
        self.calls.append((name, self._source_of(x, eqn.invars[0].aval, f"input to {name}")))
        self.counts[index] = eqn.params["shape"][TIME]
        return _FrameAxis(TIME, 1, self.counts[index], index)

    def _source_of(self, x: _FrameAxis | None, array: Any, what: str) -> FrameSource:
        if x is None or x.source is None or (x.axis, x.runs) != (TIME, 1):
            self._refuse(f"its {what} does not have the clip's frames, in order, along axis 1. Keep them there")
        return FrameSource(x.source, array.shape[TIME] // x.length)

    def _refuse(self, reason: str) -> NoReturn:
        scopes = re.findall("<(.*?)>", "".join(str(eqn.source_info.name_stack) for eqn in self._stack))
        line = source_info_util.summarize(self._stack[0].source_info) if self._stack else ""
        where = f" The code is at {line}." if line else ""
        raise NotStreamable(f"{scopes[-1] if scopes else self._name} cannot be streamed: {reason}.{where}")


def _varying(array: Any, other: Any) -> tuple[int, ...]:
    shapes = getattr(array, "shape", ()), getattr(other, "shape", ())
    return tuple(axis for axis, (a, b) in enumerate(itertools.zip_longest(*shapes)) if a != b)


def _programs(eqn: Any) -> list[Any]:
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else (value,)))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def _constants(program: Any) -> Callable[[list[Any]], list[Any]]:
    """Returns a function that reads the values that were fixed when `program` was traced, and 0 for any other."""
    captured = dict(zip(program.jaxpr.constvars, program.consts, strict=True)) if hasattr(program, "consts") else {}
    return lambda variables: [x.val if isinstance(x, core.Literal) else captured.get(x, 0) for x in variables]


def _numeric_parameters(eqn: Any) -> list[Any]:
    values = [value for name, value in eqn.params.items() if name not in _SIZE_PARAMETERS]
    return [x for x in jax.tree.leaves(values) if isinstance(x, int | float)]


def _same(values: list[Any], others: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return a is b
        a, b = np.asarray(a), np.asarray(b)
        return a.shape == b.shape and a.tobytes() == b.tobytes()

    return len(values) == len(others) and all(map(same, values, others))


def _is_independent(eqn: Any, axes: list[int | None]) -> bool:
    """Returns whether `eqn` treats each entry along its operands' `axes` alone, if every result keeps that axis.

    An operand without the axis has None. A primitive that is not known here is taken to mix the entries.
    """
    name, params, axis = eqn.primitive.name, eqn.params, axes[0]
    shape = eqn.invars[0].aval.shape
    if name in _ALWAYS:
        return True
    if name == "gather":
        batched = axis in params["dimension_numbers"].operand_batching_dims
        return axis is None or batched or (axes[1] is None and params["slice_sizes"][axis] == shape[axis])
    if axis is None:
        return False
    if name.startswith("cum"):
        return axis != params["axis"]
    if name.startswith("reduce_window"):
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        indexed = (*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims)
        return axis not in indexed and axes[1] is None and axes[2] is not None
    match name:
        case "conv_general_dilated":
            return axes[1] is None and _convolves_apart(eqn, axis)
        case "dynamic_update_slice":
            return axes[1] == axis
        case "fft":
            return axis < len(shape) - len(params["fft_lengths"])
        case "pad":
            return not any(params["padding_config"][axis])
        case "rev":
            return axis not in params["dimensions"]
        case "sort":
            return axis != params["dimension"]
        case "top_k":
            return axis != params.get("axis", -1) % len(shape)
    return False


def _convolves_apart(eqn: Any, axis: int) -> bool:
    (batch, _, *space), (_, _, *taps), _ = eqn.params["dimension_numbers"]
    if axis not in space:
        return axis == batch and eqn.params["batch_group_count"] == 1
    index = space.index(axis)
    return eqn.invars[1].aval.shape[taps[index]] == 1 and not any(eqn.params["padding"][index])


def _reshaped_runs(eqn: Any, axis: int, new_axis: int, runs: int, frames: int) -> int | None:
    """Returns how many runs of `frames` lie along `new_axis` after a reshape, or None if it cuts across frames."""
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    new_runs, rest = divmod(math.prod(before[:axis]) * runs, math.prod(after[:new_axis]))
    is_whole = eqn.params["dimensions"] is None and not rest and after[new_axis] % (new_runs * frames) == 0
    return new_runs if is_whole else None
