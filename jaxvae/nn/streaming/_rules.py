"""Which of JAX's primitives treat the entries along an axis independently."""

import math
from typing import Any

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
"""Those of the second kind cannot work along an axis without removing it or changing its size."""

SIZE_PARAMETERS = frozenset({"limit_indices", "new_sizes", "shape", "slice_sizes"})
"""Those that spell out a result's shape, and so may differ with the length of the clip."""

LAYOUT_ONLY = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "sharding_constraint", "squeeze", "transpose"}
)
"""`jax.numpy` uses more or fewer of these when an axis has one entry."""

CALLS = frozenset({"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})
"""Those that only run a program on their operands."""


def is_independent(eqn: Any, axes: list[int | None]) -> bool:
    """Whether `eqn` works on each entry of its operands' `axes` alone, given that every result keeps that axis whole.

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


def reshaped_runs(eqn: Any, axis: int, new_axis: int, runs: int, frames: int) -> int | None:
    """How many `runs` of the clip's `frames` lie along `new_axis` after a reshape; None if it cuts across frames."""
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    new_runs, rest = divmod(math.prod(before[:axis]) * runs, math.prod(after[:new_axis]))
    is_whole = eqn.params["dimensions"] is None and not rest and after[new_axis] % (new_runs * frames) == 0
    return new_runs if is_whole else None
