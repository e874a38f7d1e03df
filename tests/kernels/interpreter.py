"""Runs the Triton kernels in Triton's own interpreter, from inside JAX programs on a CPU.

`TRITON_INTERPRET=1` must be set before Triton is imported. This takes the place of jax-triton's one function, so it
checks addresses, masks and arithmetic, but not the compiler.
"""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import threading
from unittest import mock

import jax
import numpy as np
import pytest

from jaxvae.compilation.target import Target

A100 = Target("gpu", (8, 0), 108)

has_triton = all(map(importlib.util.find_spec, ("triton", "jax_triton")))
is_on = has_triton and os.environ.get("TRITON_INTERPRET") == "1"

_TYPES = {"float32": "*fp32", "float16": "*fp16", "int32": "*i32"}
_one_at_a_time = threading.Lock()


def _pointer(array):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    kind = tl.str_to_ty(_TYPES[array.dtype.name], None)
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _without_idle_work():
    """For one launch, of which a third would go to these two.

    The interpreter patches the language anew at each call of a function, and it looks for overflows in each sum of
    integers, only to drop the answer.
    """
    from triton.runtime import interpreter

    patch, builder, scopes = interpreter._patch_lang, interpreter.interpreter_builder, {}

    def once_for_each_module(fn):
        if fn.__module__ not in scopes:
            scopes[fn.__module__] = patch(fn)
        return scopes[fn.__module__]

    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", once_for_each_module),
        mock.patch.object(builder, "options", options),
    ):
        yield


def _triton_call(*arguments, kernel, out_shape, grid, input_output_aliases, config, **_):
    import triton.language as tl

    def run(*arrays):
        arrays = [np.array(array, order="C") for array in arrays]
        outputs = [np.full(y.shape, np.nan, y.dtype) for y in out_shape]
        for i, j in input_output_aliases.items():
            outputs[j] = arrays[i]
        pointers = map(_pointer, arrays)
        # Under NumPy 2.4 and later, the interpreter cannot count a loop up to a size that is not a constant.
        inputs = [tl.constexpr(int(x)) if isinstance(x, int) else next(pointers) for x in arguments]
        with _one_at_a_time, _without_idle_work(), np.errstate(over="ignore"):
            kernel[grid](*inputs, *map(_pointer, outputs), config=config.config)
        return outputs

    types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in out_shape]
    return jax.pure_callback(run, types, *(argument for argument in arguments if not isinstance(argument, int)))


def _tanh(x):
    import triton.language as tl

    return 2 / (1 + tl.exp(-2 * x)) - 1


def install(monkeypatch):
    if not is_on or not importlib.metadata.version("triton").startswith("3.6."):
        pytest.skip("needs Triton 3.6, jax-triton and TRITON_INTERPRET=1")
    monkeypatch.setattr("jaxvae.compilation.triton_launch.jax_triton.triton_call", _triton_call)
    monkeypatch.setattr("triton.language.constexpr.__rmod__", lambda self, other: other % self.value, raising=False)
    monkeypatch.setattr("jaxvae.kernels.conv.triton.blocks.quick_tanh", _tanh)  # It cannot read assembly.
    _let_loops_take_computed_bounds(monkeypatch)


def _let_loops_take_computed_bounds(monkeypatch):
    """The interpreter holds a number as an array of one element, of which NumPy 2.4 no longer makes an `int`."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)
