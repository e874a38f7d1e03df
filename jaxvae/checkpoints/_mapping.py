"""Which tensor of a PyTorch model is which variable of a Flax one."""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from flax import nnx

from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._fill import check_fits
from jaxvae.checkpoints._folding import folded
from jaxvae.checkpoints._projections import regrouped
from jaxvae.checkpoints._read import with_saved_names
from jaxvae.checkpoints._rewriting import Arrays, Rename, Rewritten, renamed, without_wrappers
from jaxvae.checkpoints._rows import with_saved_rows
from jaxvae.checkpoints._select import select_vae
from jaxvae.checkpoints._slots import slots
from jaxvae.checkpoints._sources import locate, refuse_options
from jaxvae.checkpoints._torch_modules import as_tensor, is_torch_module, tensors_of
from jaxvae.checkpoints.formats import Contents, LazyTensor, Tensors
from jaxvae.families import family_of
from jaxvae.models import VAE

Convert = Callable[[str, np.ndarray], Any]

# Where a training checkpoint keeps a model's weights, beside those of other things.
_CONTAINER = re.compile(r"(?!\w*(optim|sched|scaler))\w*state_dict\.")


class Source(NamedTuple):
    """Tensors by the names that their source gives them, and what to call it in errors."""

    tensors: Tensors
    where: str


def open_source(source: Any, **location: str | None) -> Source:
    """Lists the tensors of a torch module, a mapping, a file, a folder or a Hub id."""
    if isinstance(source, str | os.PathLike):
        located = locate(source, any_model=True, **location)
        return Source(located.contents.tensors, located.where)
    where = f"the {type(source).__name__}"
    refuse_options(where, **location)
    if not (is_torch_module(source) or isinstance(source, Mapping)):
        raise CheckpointError(
            f"The source must be a torch module, a mapping of tensors, a path or a Hub id, "
            f"but is a {type(source).__name__}."
        )
    return Source(tensors_of(source), where)


def matched(
    model: nnx.Module,
    source: Any,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    prefix: str | None = None,
) -> Tensors:
    """A source's tensors by the model's names, checked to fit it. Each one's `.name` is the source's for it."""
    opened = source if isinstance(source, Source) else open_source(source)
    return rewritten(model, opened, rename, convert, prefix).tensors


def rewritten(
    model: nnx.Module, source: Source, rename: Rename | None, convert: Convert | None, prefix: str | None
) -> Rewritten:
    """Takes every step from the source's tensors to the model's, and checks that they fit."""
    wanted = slots(model)
    own_parts = {part for name in wanted for part in name.split(".")}
    if rename is not None and not callable(rename):
        raise CheckpointError(
            f"rename must be a function, such as lambda name: table.get(name, name), but got {rename!r:.60}."
        )
    new_name: Rename = functools.cache(rename or (lambda name: name))

    def output_axis(name: str) -> int:
        slot = wanted.get(new_name(name) or "")
        return (slot and slot.layout.output_axis) or 0

    steps = [renamed(source.tensors, _inner_names(model, source, prefix, own_parts, guess=rename is None))]
    steps.append(folded(steps[-1].tensors, output_axis, kept=lambda name: name.rpartition(".")[2] in own_parts))
    steps.append(renamed(steps[-1].tensors, new_name))
    if family := family_of(model):
        steps.append(with_saved_rows(steps[-1].tensors, family, cast(VAE, model).config))
    steps.append(regrouped(steps[-1].tensors, model, wanted))
    tensors = steps[-1].tensors
    if convert is not None:
        tensors = {name: _converted(convert, name, tensor) for name, tensor in tensors.items()}
    check_fits(model, tensors, source.where, _way_out(tensors, wanted))

    def undo(values: Arrays) -> Arrays:
        values = {name: values[name].reshape(tensor.shape) for name, tensor in tensors.items()}
        for step in reversed(steps):
            values = step.undo(values)
        return values

    return Rewritten(tensors, undo)


def _inner_names(
    model: nnx.Module, source: Source, prefix: str | None, own_parts: Collection[str], *, guess: bool
) -> Rename:
    """From the source's names to those without a prefix or wrappers; None for what lies outside the prefix."""
    if guess and (family := family_of(model)):
        vae = with_saved_names(
            select_vae(source.tensors, source.where, prefix), Contents(source.tensors), family, source.where
        )
        return {tensor.name: name for name, tensor in vae.items()}.get
    names = {name: without_wrappers(name, own_parts) for name in source.tensors}
    if prefix is None:
        start = _container(names.values(), own_parts, source.where)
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
        raise CheckpointError(
            f"{where} holds several models, under {listing(map(repr, found))}. Choose one with prefix=."
        )
    return f"{found[0]}." if found else ""


def _first_parts(names: Collection[str], start: str = "") -> list[str]:
    """The first parts after `start`."""
    rests = [name.removeprefix(start) for name in names if name.startswith(start)]
    return sorted({rest.partition(".")[0] for rest in rests})


def _converted(convert: Convert, name: str, tensor: LazyTensor) -> LazyTensor:
    result = convert(name, np.asarray(tensor))
    if not hasattr(result, "shape"):
        raise CheckpointError(
            f"convert must give an array for every tensor, changed or not, but gave {result!r:.60} for {name!r}."
        )
    return as_tensor(result, tensor.name)


def _way_out(tensors: Tensors, wanted: Collection[str]) -> str:
    first = next(iter(wanted), "")
    for start in (name.removesuffix(first) for name in tensors if name.endswith(f".{first}")):
        if all(start + name in tensors for name in wanted):
            return f"The model is unchanged. All its tensors lie under {start[:-1]!r}: pass that as prefix=."
    return (
        "The model is unchanged. Pass rename=, a function from the source's name to the model's, or to None to leave "
        "a tensor out; and convert= for one that needs another layout."
    )
