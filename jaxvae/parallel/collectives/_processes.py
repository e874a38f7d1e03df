"""Passes host data between the processes of a `jax.distributed` job.

Only its owner knows an array's shape and dtype, so a description travels first and then one flat buffer. The buffer
is bytes, because JAX would silently narrow 64-bit numbers and has no strings.
"""

import ast
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvae.parallel.mesh import AxisName, axis_names

# Buffers cross in pieces, which bounds the device memory that they borrow and keeps every count far below 2**31.
# A piece's length is a power of two, so that only a few programs are ever compiled.
_SMALLEST_PIECE = 1 << 12
_LARGEST_PIECE = 1 << 24


class Message(NamedTuple):
    """What one process tells the others: arrays, and any metadata that JSON can hold."""

    arrays: list[np.ndarray]
    metadata: Any = None


def process_group(mesh: Mesh, axis_name: AxisName) -> tuple[int, ...]:
    """Returns the processes whose devices lie along `axis_name` with this process's, in mesh order. Per process.

    On a `("batch", "time")` mesh of shape `(2, 2)` with one device a process, `process_group(mesh, "time")` is `(0, 1)`
    in processes 0 and 1, and `(2, 3)` in the other two.

    Args:
        mesh: A mesh over the devices of several processes.
        axis_name: A mesh axis, or a tuple of them.
    """
    names = axis_names(axis_name)
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(f"axis_name={axis_name!r} is not among the mesh's axes, {mesh.axis_names}.")
    grid = np.moveaxis(mesh.devices, [mesh.axis_names.index(name) for name in names], range(-len(names), 0))
    rows = grid.reshape(-1, math.prod(mesh.shape[name] for name in names))
    groups = {tuple(dict.fromkeys(device.process_index for device in row)) for row in rows}
    mine = sorted(group for group in groups if jax.process_index() in group)
    if len(mine) != 1:
        raise ValueError(
            f"Process {jax.process_index()} must be in exactly one group along {axis_name!r}, but is in {mine}. "
            "Order the mesh's devices so that a process's devices share their partners."
        )
    return mine[0]


def checked_processes(processes: Sequence[int] | None) -> tuple[int, ...]:
    """Returns the processes that take part in an exchange, which by default are all."""
    everyone = range(jax.process_count())
    group = tuple(everyone if processes is None else processes)
    if len(set(group)) != len(group) or not set(group) <= set(everyone) or jax.process_index() not in group:
        raise ValueError(
            f"processes={group} must be distinct indices below {len(everyone)} that include this process's own, "
            f"{jax.process_index()}."
        )
    return group


def exchange(compose: Callable[[], Message], processes: tuple[int, ...]) -> list[Message]:
    """Returns every process's `compose()`, in the order of `processes`.

    If `compose` raises in one process, the others raise too, rather than wait for data that will never come.
    """
    if len(processes) == 1:
        return [compose()]
    try:
        description, buffer = pack(compose())
    except Exception as error:
        _all_gather_json({"error": f"{type(error).__name__}: {error}"}, processes)
        raise
    descriptions = _all_gather_json(description, processes)
    for process, theirs in zip(processes, descriptions, strict=True):
        if "error" in theirs:
            raise ValueError(f"Process {process} could not bring its data. {theirs['error']}")
    buffers = _all_gather_bytes(buffer, [theirs["bytes"] for theirs in descriptions], processes)
    return [unpack(*parts) for parts in zip(descriptions, buffers, strict=True)]


def pack(message: Message) -> tuple[dict[str, Any], np.ndarray]:
    """Turns a message into a description for JSON and a flat `uint8` buffer."""
    flat = [np.frombuffer(array.tobytes(), np.uint8) for array in message.arrays]
    buffer = np.concatenate([np.empty(0, np.uint8), *flat])
    arrays = [(_describe(array.dtype), array.shape) for array in message.arrays]
    return {"arrays": arrays, "bytes": buffer.size, "metadata": message.metadata}, buffer


def unpack(description: dict[str, Any], buffer: np.ndarray) -> Message:
    """Undoes `pack`. The arrays are copies, so each is aligned and none keeps the buffer alive."""
    arrays, start = [], 0
    for dtype, shape in description["arrays"]:
        array = np.ndarray(shape, _dtype(dtype), buffer, offset=start).copy()
        arrays.append(array)
        start += array.nbytes
    return Message(arrays, description["metadata"])


def _describe(dtype: np.dtype) -> str:
    # NumPy's own file format knows bfloat16 and the like only as raw bytes, so those go by name.
    return repr(dtype.name if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype))


def _dtype(description: str) -> np.dtype:
    return np.lib.format.descr_to_dtype(ast.literal_eval(description))


def _all_gather_json(value: Any, processes: tuple[int, ...]) -> list[Any]:
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    headers = _all_gather_bytes(np.array([text.size], "<u8").view(np.uint8), [8] * len(processes), processes)
    lengths = [int(header.view("<u8")[0]) for header in headers]
    return [json.loads(theirs.tobytes()) for theirs in _all_gather_bytes(text, lengths, processes)]


def _all_gather_bytes(mine: np.ndarray, lengths: list[int], processes: tuple[int, ...]) -> list[np.ndarray]:
    """Returns every process's buffer, given the length of each. The data goes through one device of each process."""
    devices = [jax.local_devices(process)[0] for process in processes]
    mesh = Mesh(np.array(devices), ("process",))
    width = min(max(_SMALLEST_PIECE, 1 << (max(lengths) - 1).bit_length()), _LARGEST_PIECE)
    buffers = [np.empty(length, np.uint8) for length in lengths]
    for start in range(0, max(lengths), width):
        piece, part = np.zeros((1, width), np.uint8), mine[start : start + width]
        piece[0, : part.size] = part
        with jax.set_mesh(mesh):
            pieces = jax.make_array_from_single_device_arrays(
                (len(devices), width),
                NamedSharding(mesh, PartitionSpec("process")),
                [jax.device_put(piece, jax.local_devices()[0])],
            )
            gathered = np.asarray(jax.jit(_identity, out_shardings=PartitionSpec())(pieces).addressable_data(0))
        for buffer, theirs in zip(buffers, gathered, strict=True):
            target = buffer[start : start + width]
            target[:] = theirs[: target.size]
    return buffers


def _identity(x: jax.Array) -> jax.Array:
    return x
