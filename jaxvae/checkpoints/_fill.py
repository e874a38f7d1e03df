"""Puts named tensors into a model, strictly, and takes them out again."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._paths import diffusers_name, from_torch_layout, to_torch_layout, torch_shape
from jaxvae.checkpoints._tensor import LazyTensor
from jaxvae.models import VAE, build
from jaxvae.models.options import float_dtype, precision_name

_ALIGNMENT = 64  # bytes, as XLA's CPU back end needs
_TILE = (8, 128)  # input and output channels


class Slot(NamedTuple):
    """Where a model keeps one of diffusers' tensors."""

    path: tuple[Any, ...]
    variable: nnx.Variable[Any]
    torch_shape: tuple[int, ...]


class _OneKey(nnx.RngStream):
    """Gives the same key every time. Tracing the derivation of unused keys would be most of a model's build."""

    def __call__(self) -> jax.Array:
        return self.key.get_value()


def slots(vae: VAE) -> dict[str, Slot]:
    """The model's variables under diffusers' names."""
    class_name, found = vae.config["_class_name"], {}
    for path, variable in nnx.iter_graph(vae):
        if isinstance(variable, nnx.Variable):
            name = diffusers_name(class_name, path)
            found[name] = Slot(tuple(path), variable, torch_shape(class_name, name, path, variable.shape))
    return found


def check_options(*, dtype: Any, param_dtype: Any, precision: Any, mesh: Mesh | None) -> None:
    """Refuses bad keywords of `fill`, for callers that have costly work to do first."""
    float_dtype("dtype", dtype)
    float_dtype("param_dtype", dtype if param_dtype is None else param_dtype)
    precision_name(precision)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh={mesh!r} is not a mesh of devices. Make one like jax.make_mesh((2,), ('height',)).")


def abstract_model(config: Mapping[str, Any], **options: Any) -> VAE:
    """A model whose weights are shapes only."""

    def model() -> VAE:
        rngs = nnx.Rngs()
        rngs.default = _OneKey(0, tag="default")  # type: ignore[attr-defined]
        return build(config, rngs=rngs, **options)

    try:
        return jax.eval_shape(model)
    except (TypeError, IndexError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"No {config.get('_class_name')} can be built from this config ({error}). "
            "Check the types of its values and the lengths of its lists."
        ) from error


def check_fits(vae: VAE, tensors: Mapping[str, Any], where: str = "the checkpoint") -> None:
    """Lists the missing, extra and misshapen tensors, reading none."""
    wanted = slots(vae)
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "extra": [_spelling(name, tensor) for name, tensor in tensors.items() if name not in wanted],
        "misshapen": [
            f"{_spelling(name, tensors[name])} is {tuple(tensors[name].shape)}, not {slot.torch_shape}"
            for name, slot in wanted.items()
            if name in tensors and _trimmed(tensors[name].shape) != _trimmed(slot.torch_shape)
        ],
    }
    if lines := [f"{len(names)} {kind}: {listing(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(
            f"The tensors of {where} do not fit this {vae.family} model. {'; '.join(lines)}. "
            "Check that the weights and the config belong together."
        )


def fill(
    config: Mapping[str, Any],
    tensors: Mapping[str, Any],
    *,
    mesh: Mesh | None = None,
    where: str = "the checkpoint",
    **options: Any,
) -> VAE:
    """Builds the model of `config` around `tensors`, which have diffusers' names and are read one at a time."""
    vae = abstract_model(config, **options)
    check_fits(vae, tensors, where)
    for name, (path, variable, _) in slots(vae).items():
        value = _packed(from_torch_layout(np.asarray(tensors[name]), path, variable.shape), variable.dtype)
        # Waiting keeps host copies from piling up behind a slow transfer.
        variable.set_value(_place(value, mesh).block_until_ready())
    return vae


def export(vae: VAE) -> Iterator[tuple[str, np.ndarray]]:
    """The model's tensors as diffusers names them and lays them out, one at a time."""
    for name, (path, variable, shape) in slots(vae).items():
        yield name, to_torch_layout(np.asarray(variable.get_value()), path, shape)


def _packed(view: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in `dtype`, aligned so that CPU devices share it instead of each making their own."""
    size = view.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + size].view(dtype).reshape(view.shape)
    if view.ndim < 2:
        copy[...] = view
        return copy
    # A kernel's axes are reversed on the way. Tiles that stay in the cache make that several times faster.
    rows, columns = _TILE
    for j, i in itertools.product(range(0, view.shape[-1], columns), range(0, view.shape[-2], rows)):
        copy[..., i : i + rows, j : j + columns] = view[..., i : i + rows, j : j + columns]
    return copy


def _place(value: np.ndarray, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(value)
    # Unlike `device_put`, this does not compare the values among processes.
    return jax.make_array_from_callback(value.shape, NamedSharding(mesh, PartitionSpec()), value.__getitem__)


def _spelling(name: str, tensor: Any) -> str:
    """diffusers' name for a tensor, with the file's own where that differs."""
    stored = tensor.name if isinstance(tensor, LazyTensor) else name
    return name if stored in ("", name) else f"{name} (stored as {stored})"


def _trimmed(shape: Any) -> tuple[int, ...]:
    """Files disagree on trailing unit axes, which change nothing."""
    shape = tuple(shape)
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape
