"""Loads PyTorch's weights into any Flax model, and gives them back."""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Union, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxvae.checkpoints._conversions import (
    Arrays,
    Conversion,
    Rename,
    as_multihead_attention,
    renamed,
    with_model_projections,
    with_saved_rows,
    without_wrappers,
)
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._fill import check_fits, check_mesh, fill
from jaxvae.checkpoints._parametrizations import folded
from jaxvae.checkpoints._read import with_saved_names
from jaxvae.checkpoints._select import select_vae
from jaxvae.checkpoints._sources import OpenedCheckpoint, locate, refuse_options
from jaxvae.checkpoints._tensors import Contents, LazyTensor, Tensors, TorchModule
from jaxvae.checkpoints._torch_modules import as_tensor, is_torch_module, tensors_of
from jaxvae.checkpoints._variables import export_tensors, named_variables
from jaxvae.families import family_of
from jaxvae.models import VAE

Convert = Callable[[str, np.ndarray], Any]
Source = Union[TorchModule, Mapping[str, Any], str, os.PathLike[str]]  # noqa: UP007  (TorchModule is a string.)

# Where a training checkpoint keeps a model's weights, beside those of other things.
_CONTAINER = re.compile(r"(?!\w*(optim|sched|scaler))\w*state_dict\.")


def load_state_dict(
    model: nnx.Module,
    source: Source,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    prefix: str | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
) -> None:
    """Gives a Flax model PyTorch's weights, in place. Files need no PyTorch, and no code from them is run.

    The model's name for a tensor is its attribute path joined by dots, with PyTorch's last part, such as
    "layer1.0.bn1.running_mean". Each layer's kind says how its weights are laid out. A live module gives the weights
    that it computes in evaluation, and a file's weight norm and spectral norm are folded. Variables keep their
    dtypes, and may be shapes only, as after `nnx.eval_shape`.

    Args:
        model: A model that is made of `jaxvae.nn` layers, Flax's own, or both.
        source: A torch module, a mapping of tensors or arrays, a file, a folder or a Hub id.
        rename: Turns the source's name, less any prefix and wrappers, into the model's, or into None to leave it out.
        convert: `convert(name, array)` gives the array to use for each of the model's names. For a known kind of layer
            that is in PyTorch's layout; for any other variable, in the variable's own.
        prefix: Takes only the tensors whose names begin so.
        mesh: Puts a copy of the weights on each of its devices, or splits one that was already split over it. By
            default each goes where the model's old value lies.
        revision: A branch, tag or commit on the Hub.
        subfolder: Where the model lies in the folder or repository.
        variant: Picks the weights files with this tag, such as "fp16".
        filename: Picks one file in the folder or repository.

    Raises:
        FileNotFoundError: Nothing is there.
        CheckpointError: A `ValueError`. It lists every missing, unused and misshapen tensor. The model is unchanged.
    """
    _check_model("load_state_dict", model)
    check_mesh(mesh)
    opened = _open_source(source, revision=revision, subfolder=subfolder, variant=variant, filename=filename)
    fill(model, _conversion(model, opened, rename, convert, prefix).tensors, mesh)


def state_dict(
    model: nnx.Module, *, like: Source | None = None, rename: Rename | None = None, prefix: str | None = None
) -> dict[str, np.ndarray]:
    """Returns a Flax model's weights with PyTorch's names and layouts, as NumPy arrays that `torch.from_numpy` takes.

    bfloat16 is widened to float32, since PyTorch does not take it from NumPy.

    Args:
        model: Any model that `load_state_dict` takes.
        like: A source that `load_state_dict` takes. The result then has exactly its names and shapes, with weight norm
            and fused projections as it has them. Tensors that are left out keep its values.
        rename: The function with which `load_state_dict` loads `like`.
        prefix: The prefix with which `load_state_dict` loads `like`.
    """
    _check_model("state_dict", model)
    if like is None and (rename is not None or prefix is not None):
        raise ValueError("rename= and prefix= lead from a source's names to the model's. Give that source as like=.")
    own = dict(export_tensors(model))
    if like is None:
        values: Arrays = as_multihead_attention(own, model)
    else:
        values = _conversion(model, _open_source(like), rename, None, prefix).undo(own)
    return {name: np.array(x, np.float32 if x.dtype == jnp.bfloat16 else None, order="C") for name, x in values.items()}


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nnx.Module):
        raise ValueError(f"{function} takes a Flax nnx.Module first, but got a {type(model).__name__}.")


def _open_source(source: Source, **location: str | None) -> OpenedCheckpoint:
    """Lists the tensors of a torch module, a mapping, a file, a folder or a Hub id."""
    if isinstance(source, str | os.PathLike):
        return locate(source, any_model=True, **location)
    where = f"the {type(source).__name__}"
    refuse_options(where, **location)
    if not (is_torch_module(source) or isinstance(source, Mapping)):
        raise CheckpointError(
            f"The source must be a torch module, a mapping of tensors, a path or a Hub id, "
            f"but is a {type(source).__name__}."
        )
    return OpenedCheckpoint(Contents(tensors_of(source)), {}, where)


def matched_tensors(model: nnx.Module, source: Source, rename: Rename | None, convert: Convert | None) -> Tensors:
    """Returns a source's tensors by the model's names, checked to fit it. Each one's `.name` is the source's."""
    return _conversion(model, _open_source(source), rename, convert, None).tensors


def _conversion(
    model: nnx.Module, source: OpenedCheckpoint, rename: Rename | None, convert: Convert | None, prefix: str | None
) -> Conversion:
    """Takes every step from the source's tensors to the model's, and checks that they fit."""
    wanted = named_variables(model)
    own_parts = {part for name in wanted for part in name.split(".")}
    if rename is not None and not callable(rename):
        raise CheckpointError(
            f"rename must be a function, such as lambda name: table.get(name, name), but got {rename!r:.60}."
        )
    new_name: Rename = functools.cache(rename or (lambda name: name))

    def output_axis(name: str) -> int:
        mapped = wanted.get(new_name(name) or "")
        return (mapped and mapped.layout.output_axis) or 0

    steps = [renamed(source.contents.tensors, _inner_names(model, source, prefix, own_parts, guess=rename is None))]
    steps.append(folded(steps[-1].tensors, output_axis, kept=lambda name: name.rpartition(".")[2] in own_parts))
    steps.append(renamed(steps[-1].tensors, new_name))
    if family := family_of(model):
        steps.append(with_saved_rows(steps[-1].tensors, family, cast(VAE, model).config))
    steps.append(with_model_projections(steps[-1].tensors, model, wanted))
    tensors = steps[-1].tensors
    if convert is not None:
        tensors = {name: _converted(convert, name, tensor) for name, tensor in tensors.items()}
    check_fits(model, tensors, source.where, _advice(tensors, wanted))

    def undo(values: Arrays) -> Arrays:
        values = {name: _widened(values[name].reshape(tensor.shape), tensor) for name, tensor in tensors.items()}
        for step in reversed(steps):
            values = step.undo(values)
        return values

    return Conversion(tensors, undo)


def _widened(value: np.ndarray, source: LazyTensor) -> np.ndarray:
    """Gives unchanged integers their upper bits back, which loading them into JAX's 32 bits cut off."""
    if source.dtype != "int64" or value.dtype != np.int64:
        return value
    original = np.asarray(source)
    return np.where(value == original.astype(np.int32), original, value)


def _inner_names(
    model: nnx.Module, source: OpenedCheckpoint, prefix: str | None, own_parts: Collection[str], *, guess: bool
) -> Rename:
    """Returns a function that takes the prefix and wrappers off a name, or gives None for one outside the prefix."""
    tensors, where = source.contents.tensors, source.where
    if guess and (family := family_of(model)):
        vae = with_saved_names(select_vae(tensors, where, prefix), source.contents, family, where)
        return {tensor.name: name for name, tensor in vae.items()}.get
    names = {name: without_wrappers(name, own_parts) for name in tensors}
    if prefix is None:
        start = _container(names.values(), own_parts, where)
        while guess and len(tops := _first_parts(names.values(), start)) == 1 and tops[0] not in own_parts:
            if start + tops[0] in names.values():
                break  # a lone tensor's own name
            start += f"{tops[0]}."
    else:
        start = without_wrappers(prefix.removesuffix("."), own_parts)
        start += "." if start else ""
        if not any(name.startswith(start) for name in names.values()):
            raise CheckpointError(
                f"{source.where} has no tensor under prefix={prefix!r}. "
                f"Its names begin with {listing(_first_parts(names.values()))}."
            )
    return {old: name.removeprefix(start) for old, name in names.items() if name.startswith(start)}.get


def _container(names: Collection[str], own_parts: Collection[str], where: str) -> str:
    found = [top for top in _first_parts(names) if _CONTAINER.fullmatch(f"{top}.") and top not in own_parts]
    if len(found) > 1:
        options = listing(map(repr, found))
        raise CheckpointError(f"{where} holds several models, under {options}. Choose one with prefix=.")
    return f"{found[0]}." if found else ""


def _first_parts(names: Collection[str], start: str = "") -> list[str]:
    """Returns the distinct parts that follow `start` in the names that begin with it."""
    rests = [name.removeprefix(start) for name in names if name.startswith(start)]
    return sorted({rest.partition(".")[0] for rest in rests})


def _converted(convert: Convert, name: str, tensor: LazyTensor) -> LazyTensor:
    result = convert(name, np.asarray(tensor))
    if not hasattr(result, "shape"):
        raise CheckpointError(
            f"convert must give an array for every tensor, changed or not, but gave {result!r:.60} for {name!r}."
        )
    return as_tensor(result, tensor.name)


def _advice(tensors: Tensors, wanted: Collection[str]) -> str:
    first = next(iter(wanted), "")
    for start in (name.removesuffix(first) for name in tensors if name.endswith(f".{first}")):
        if all(start + name in tensors for name in wanted):
            return f"The model is unchanged. All its tensors lie under {start[:-1]!r}: pass that as prefix=."
    return (
        "The model is unchanged. Pass rename=, a function from the source's name to the model's, or to None to leave "
        "a tensor out; and convert= for one that needs another layout."
    )
