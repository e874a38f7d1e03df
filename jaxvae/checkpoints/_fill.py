"""Puts named tensors into a model: all of them, or none."""

import difflib
import itertools
import os
from collections.abc import Collection, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._tensors import FLOAT_DTYPES, INTEGER_DTYPES, LazyTensor, Tensors
from jaxvae.checkpoints._variables import MappedVariable, batch_counters, named_variables
from jaxvae.models import VAE

_ALIGNMENT = 64  # bytes, as XLA's CPU back end needs
_TILE = (8, 128)  # input and output channels
_MOST_THREADS = 8
_ELEMENTS_WORTH_A_THREAD = 2**17
_MOST_LISTED = 12


def check_mesh(mesh: Mesh | None) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh={mesh!r} is not a mesh of devices. Make one like jax.make_mesh((2,), ('height',)).")


def check_fits(model: nnx.Module, tensors: Tensors, where: str = "the checkpoint", way_out: str = "") -> None:
    """Lists the missing, unused and misshapen tensors together, reading none."""
    wanted, counters = named_variables(model), batch_counters(model)
    given = {name: mapped for name, mapped in wanted.items() if name in tensors}
    filled = {id(mapped.variable) for mapped in given.values()}
    missing = [name for name, mapped in wanted.items() if id(mapped.variable) not in filled]
    unused = [name for name in tensors if name not in wanted and name not in counters]
    faults = {
        "missing": _with_nearest({name: name for name in missing}, unused),
        "unused": _with_nearest({name: _both_names(name, tensors[name]) for name in unused}, missing),
        "misshapen": [
            f"{_both_names(name, tensors[name])} is {tensors[name].shape}, not {mapped.torch_shape}"
            for name, mapped in given.items()
            if not mapped.layout.accepts(tensors[name].shape)
        ],
        "quantised or of the wrong dtype": [
            f"{_both_names(name, tensors[name])} is {tensors[name].dtype}"
            for name, mapped in given.items()
            if tensors[name].dtype not in (FLOAT_DTYPES if _is_float(mapped) else INTEGER_DTYPES)
        ],
    }
    if lines := [f"{len(names)} {kind}: {listing(names, _MOST_LISTED)}" for kind, names in faults.items() if names]:
        kind = f"{model.family} model" if isinstance(model, VAE) else type(model).__name__
        way_out = way_out or "Check that the weights and the config belong together."
        raise CheckpointError(
            "\n".join([f"The tensors of {where} do not fit this {kind}.", *(f"  {line}." for line in lines), way_out])
        )


def fill(model: nnx.Module, tensors: Tensors, mesh: Mesh | None, *, runs_in_float16: bool = False) -> None:
    """Gives the model `tensors`, which fit it. They are read one at a time, and it changes only once all are placed."""
    placed: dict[int, tuple[str, MappedVariable, jax.Array]] = {}
    with ThreadPoolExecutor(_MOST_THREADS, "jaxvae-load") as pool:
        for name, mapped in named_variables(model).items():
            if name not in tensors:
                continue
            value = _packed(_arranged(mapped, name, tensors[name], runs_in_float16), mapped.variable.dtype, pool)
            if earlier := placed.get(id(mapped.variable)):
                if not np.array_equal(earlier[2], value, equal_nan=True):
                    raise CheckpointError(
                        f"The model has one variable for {earlier[0]} and {name}, but they differ. Give each its own."
                    )
                continue
            # Waiting keeps host copies from piling up behind a slow transfer.
            placed[id(mapped.variable)] = (
                name,
                mapped,
                _place(value, mapped.variable.get_value(), mesh).block_until_ready(),
            )
    for _, mapped, array in placed.values():
        mapped.variable.set_value(array)


def _arranged(mapped: MappedVariable, name: str, tensor: LazyTensor, runs_in_float16: bool) -> np.ndarray:
    arranged = mapped.arrange(tensor)
    if mapped.variable.dtype == np.float16 or (runs_in_float16 and isinstance(mapped.variable, nnx.Param)):
        _check_float16(_both_names(name, tensor), arranged)
    return arranged


def _is_float(mapped: MappedVariable) -> bool:
    return bool(jnp.issubdtype(mapped.variable.dtype, jnp.floating))


def _check_float16(name: str, values: np.ndarray) -> None:
    sizes = np.abs(values.astype(np.float32))
    largest, limit = sizes.max(initial=0, where=np.isfinite(sizes)), float(np.finfo(np.float16).max)
    if largest > limit:
        raise CheckpointError(
            f"{name} holds a value of size {largest:.6g}, but float16 ends at {limit:.0f}. Use bfloat16 or float32."
        )


def _packed(view: np.ndarray, dtype: np.dtype, pool: Executor) -> np.ndarray:
    """Returns a contiguous copy in `dtype`, aligned so that CPU devices share it instead of each making their own."""
    size = view.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + size].view(dtype).reshape(view.shape)
    if view.ndim < 2:
        copy[...] = view
        return copy
    # A kernel's axes are reversed on the way. Tiles that stay in the cache make that several times faster.
    rows, columns = _TILE
    corners = list(itertools.product(range(0, view.shape[-1], columns), range(0, view.shape[-2], rows)))

    def copy_tiles(share: list[tuple[int, int]]) -> None:
        for j, i in share:
            copy[..., i : i + rows, j : j + columns] = view[..., i : i + rows, j : j + columns]

    # A matrix's tiles are so small that threads would only queue for Python's lock.
    has_taps = view.size > view.shape[-2] * view.shape[-1]
    threads = min(view.size // _ELEMENTS_WORTH_A_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    if has_taps and threads > 1:
        list(pool.map(copy_tiles, (corners[first::threads] for first in range(threads))))
    else:
        copy_tiles(corners)
    return copy


def _place(value: np.ndarray, old: jax.Array | jax.ShapeDtypeStruct, mesh: Mesh | None) -> jax.Array:
    """Puts a value where the one that it replaces lies or, if `mesh` is another mesh, on each of its devices."""
    sharding = getattr(old, "sharding", None)
    old_mesh = getattr(sharding, "mesh", None)
    if mesh is not None and old_mesh != mesh:
        is_split_over_it = old_mesh == mesh.abstract_mesh  # as after `nnx.eval_shape` under that mesh
        sharding = NamedSharding(mesh, sharding.spec if sharding and is_split_over_it else PartitionSpec())
    elif sharding is None or not (isinstance(old_mesh, Mesh) or getattr(old, "committed", False)):
        return jax.device_put(value)
    # Unlike `device_put`, this does not compare the values among processes.
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def _both_names(name: str, tensor: LazyTensor) -> str:
    """Returns the model's name for a tensor, with the source's own where that differs."""
    return name if tensor.name in ("", name) else f"{name} (stored as {tensor.name})"


def _with_nearest(labels: Mapping[str, str], others: Collection[str]) -> list[str]:
    """Adds the most similar of `others` to each name that a message will show."""
    shown = list(labels.values())
    for i, name in enumerate(itertools.islice(labels, _MOST_LISTED)):
        if nearest := difflib.get_close_matches(name, others, n=1):
            shown[i] += f" (nearest: {nearest[0]})"
    return shown
