"""Gathers lists of arrays that differ in length, shape, rank and dtype."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvae.parallel.collectives._processes import Message, checked_processes, exchange
from jaxvae.parallel.mesh import defensive_copy, replicate


def ragged_gather(lists: Sequence[Sequence[Any]], *, mesh: Mesh | None = None) -> list[Any]:
    """Joins the devices' lists into one whose arrays are on every device of the mesh. Global, within one process.

    Args:
        lists: One list of arrays for each participant, wherever the arrays are now. Lists may be empty.
        mesh: Where the arrays go; by default the mesh of `jax.set_mesh`. With no mesh they stay where they are.

    Returns:
        The first participant's arrays, then the second's, and so on. A NumPy array whose dtype JAX would narrow or
        cannot hold (int64, strings) stays a NumPy array.
    """
    arrays: list[Any] = []
    for index, theirs in enumerate(lists):
        _check_list(theirs, f"lists[{index}]")
        arrays += map(defensive_copy, theirs)
    return [replicate(x, mesh) if _fits_a_device(x) else x for x in arrays]


def process_ragged_gather(arrays: Sequence[Any], *, processes: Sequence[int] | None = None) -> list[np.ndarray]:
    """Joins the processes' lists into one, which each of them gets. Per process: call it outside `jit`, in all of them.

    Args:
        arrays: This process's NumPy or JAX arrays. No process need know how many the others have, nor their shapes.
        processes: The indices of the processes that take part, in the order wanted; by default all.

    Returns:
        NumPy arrays, bit for bit as they were given: the first process's, then the second's, and so on.
    """

    def compose() -> Message:
        _check_list(arrays, "arrays")
        return Message([to_host(x, f"arrays[{index}]") for index, x in enumerate(arrays)])

    return [x for message in exchange(compose, checked_processes(processes)) for x in message.arrays]


def to_host(x: Any, name: str) -> np.ndarray:
    """Copies `x` into a NumPy array that holds no Python objects."""
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array that this process can read, outside jit. {error}") from error
    if array.dtype.hasobject:
        raise ValueError(f"{name} holds Python objects ({type(x).__name__}). Only numbers and strings can be gathered.")
    return array.copy()


def _check_list(arrays: Any, name: str) -> None:
    if not isinstance(arrays, list | tuple):
        raise ValueError(f"{name} must be a list of arrays, not {type(arrays).__name__}. Wrap a lone array in [ ].")


def _fits_a_device(x: Any) -> bool:
    if not isinstance(x, np.ndarray | np.generic):
        return True
    is_number = x.dtype == bool or jax.dtypes.issubdtype(x.dtype, np.number)
    return is_number and x.dtype.kind != "m" and jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
