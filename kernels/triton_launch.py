"""Calls a Triton kernel from JAX, with its arguments given by name."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxvae.kernels.dispatch import Target

# jax-triton blanks TRITON_CACHE_DIR as it is imported, which would break the caller's use of Triton through PyTorch.
with mock.patch.dict(os.environ):
    import jax_triton


@dataclasses.dataclass(frozen=True)
class _Constants:
    """Shows a form's numbers as `constexpr`, which Triton asks of the bounds of blocks and of unrolled loops."""

    form: Any

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.form, name)
        return tl.constexpr(value) if isinstance(value, int | tuple) else value


def launch(
    kernel: Any,
    target: Target,
    grid: tuple[int, ...],
    inputs: Mapping[str, jax.Array | int | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | jax.Array | None],
    *,
    form: Any,
    warps: int = 4,
) -> dict[str, jax.Array]:
    """Runs `kernel(*inputs, *outputs, form)`, and gives the outputs by name.

    Integers are passed as the kernel runs, so one compilation serves all sizes, while `form` is compiled in. An output
    that is given as an array, which must be among the inputs too, is written in place. What is None or left out is a
    pointer that the kernel must not follow.
    """
    *names, _ = kernel.arg_names
    first_output = min(map(names.index, outputs))
    nothing = jnp.zeros(1)
    arguments = [nothing if inputs.get(name) is None else inputs[name] for name in names[:first_output]]
    results = [nothing if outputs.get(name) is None else outputs[name] for name in names[first_output:]]
    arrays = [argument for argument in arguments if not isinstance(argument, int)]
    aliases = {i: j for i, x in enumerate(arrays) for j, y in enumerate(results) if x is y and x is not nothing}
    values = jax_triton.triton_call(
        *arguments,
        kernel=kernel,
        name=kernel.__name__,
        out_shape=results,
        grid=grid,
        input_output_aliases=aliases,
        compute_capability=10 * target.capability[0] + target.capability[1],
        num_warps=warps,
        num_stages=1,
        form=_Constants(form),
    )
    made = dict(zip(names[first_output:], values, strict=True))
    return {name: made[name] for name, wanted in outputs.items() if wanted is not None}
