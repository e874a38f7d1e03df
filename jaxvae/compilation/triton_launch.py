"""Calls a Triton kernel from JAX, with its arguments given by name."""

import dataclasses
import functools
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxvae.compilation.in_place import fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_import import import_jax_triton

jax_triton = import_jax_triton()


@dataclasses.dataclass(frozen=True)
class _Constants:
    """Presents a config's numbers as `constexpr`, which Triton needs for the bounds of blocks and unrolled loops."""

    config: Any

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.config, name)
        return tl.constexpr(value) if isinstance(value, int | tuple) else value


class _Number(int):
    """An integer that equals only its own kind, since jax-triton recompiles wherever an argument equals 1."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Number) and int(self) == int(other)

    __hash__ = int.__hash__


def launch(
    kernel: Any,
    target: Target,
    grid: tuple[int, ...],
    inputs: Mapping[str, jax.Array | int | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | str | None],
    *,
    config: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel(*inputs, *outputs, config)` on `config.warps` warps, and returns the outputs by name.

    Integers are passed as the kernel runs, so one compilation serves all sizes, while `config` is compiled in. An
    output that names an input is written in its place. An argument that is None or left out becomes a pointer that the
    kernel must not follow.
    """
    *names, _ = kernel.arg_names
    first_output = min(map(names.index, outputs))
    input_names, output_names = names[:first_output], names[first_output:]
    numbers = tuple((name, value) for name, value in inputs.items() if isinstance(value, int))
    arrays = {name: inputs.get(name) for name in input_names if name not in dict(numbers)}
    types = tuple(outputs.get(name) for name in output_names)
    path, capability = f"{kernel.fn.__module__}:{kernel.__name__}", 10 * target.capability[0] + target.capability[1]
    results = _call(_Launch(path, capability, grid, numbers, types, config), arrays)
    return {name: y for name, y in zip(output_names, results, strict=True) if outputs.get(name) is not None}


class _Launch(NamedTuple):
    """The static part of a launch. It has the kernel's name in place of the kernel, so that it can be pickled."""

    kernel: str
    capability: int
    grid: tuple[int, ...]
    numbers: tuple[tuple[str, int], ...]
    outputs: tuple[jax.ShapeDtypeStruct | str | None, ...]
    config: Any


@functools.partial(exported_kernel, compile_key=lambda launch: (launch.kernel, launch.config))
@fenced
def _call(launch: _Launch, arrays: dict[str, jax.Array | None]) -> list[jax.Array]:
    kernel, nothing, numbers = pkgutil.resolve_name(launch.kernel), jnp.zeros(1), dict(launch.numbers)
    pointers = {name: nothing if x is None else x for name, x in arrays.items()}
    names = kernel.arg_names[: -1 - len(launch.outputs)]
    order = [name for name in names if name in pointers]
    return jax_triton.triton_call(
        *(pointers[name] if name in pointers else _Number(numbers[name]) for name in names),
        kernel=kernel,
        name=kernel.__name__,
        out_shape=[pointers[y] if isinstance(y, str) else nothing if y is None else y for y in launch.outputs],
        grid=launch.grid,
        input_output_aliases={order.index(y): i for i, y in enumerate(launch.outputs) if isinstance(y, str)},
        compute_capability=launch.capability,
        num_warps=launch.config.warps,
        num_stages=1,
        config=_Constants(launch.config),
    )
