"""Puts named tensors into a model, strictly, and takes them out again."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._paths import diffusers_name, from_torch_layout, to_torch_layout, torch_shape
from jaxvae.models import VAE, build


class Slot(NamedTuple):
    path: tuple[Any, ...]
    variable: nnx.Variable[Any]
    torch_shape: tuple[int, ...]


def slots(vae: VAE) -> dict[str, Slot]:
    """The model's variables under diffusers' names."""
    class_name, found = vae.config["_class_name"], {}
    for path, variable in nnx.iter_graph(vae):
        if isinstance(variable, nnx.Variable):
            name = diffusers_name(class_name, path)
            found[name] = Slot(tuple(path), variable, torch_shape(class_name, name, path, variable.shape))
    return found


def abstract_model(config: Mapping[str, Any], **options: Any) -> VAE:
    """A model whose weights are shapes only."""
    return jax.eval_shape(lambda: build(config, rngs=nnx.Rngs(0), **options))


def check_fits(vae: VAE, tensors: Mapping[str, Any]) -> None:
    """Lists the missing, extra and misshapen tensors, reading none."""
    wanted = slots(vae)
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "extra": [name for name in tensors if name not in wanted],
        "misshapen": [
            f"{name} is {tuple(tensors[name].shape)}, not {slot.torch_shape}"
            for name, slot in wanted.items()
            if name in tensors and _trimmed(tensors[name].shape) != _trimmed(slot.torch_shape)
        ],
    }
    if lines := [f"{len(names)} {kind}: {listing(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(
            f"The tensors do not fit this {vae.family} model. {'; '.join(lines)}. "
            "Check that the weights and the config belong together."
        )


def fill(config: Mapping[str, Any], tensors: Mapping[str, Any], *, mesh: Mesh | None = None, **options: Any) -> VAE:
    """Builds the model of `config` around `tensors`, which have diffusers' names and are read one at a time."""
    vae = abstract_model(config, **options)
    check_fits(vae, tensors)
    for name, (path, variable, _) in slots(vae).items():
        value = from_torch_layout(np.asarray(tensors[name]), path, variable.shape).astype(variable.dtype, order="C")
        if mesh is None:
            variable.set_value(jax.device_put(value))
        else:
            everywhere = NamedSharding(mesh, PartitionSpec())
            variable.set_value(jax.make_array_from_callback(value.shape, everywhere, value.__getitem__))
    return vae


def export(vae: VAE) -> Iterator[tuple[str, np.ndarray]]:
    """The model's tensors as diffusers names them and lays them out, one at a time."""
    for name, (path, variable, shape) in slots(vae).items():
        yield name, to_torch_layout(np.asarray(variable.get_value()), path, shape)


def _trimmed(shape: Any) -> tuple[int, ...]:
    """Files disagree on trailing unit axes, which change nothing."""
    shape = tuple(shape)
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape
