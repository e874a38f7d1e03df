"""Converts a source's tensors to a model's: renames them, and splits or joins their rows. Each step can be undone."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._tensors import LazyTensor, Tensors
from jaxvae.checkpoints._variables import MappedVariable, flax_modules
from jaxvae.families.common.checkpoint import CheckpointInfo
from jaxvae.families.common.family import Family

Arrays = Mapping[str, np.ndarray]
Rename = Callable[[str], str | None]

# Where torch.compile, the data-parallel wrappers and activation checkpointing keep the module that they wrap.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Conversion(NamedTuple):
    """The tensors after a step, and a function that takes arrays of their names and shapes back to those before it."""

    tensors: Tensors
    undo: Callable[[Arrays], Arrays]


def without_wrappers(name: str, kept: Collection[str] = ()) -> str:
    """Returns a dotted name without the parts that PyTorch's wrappers add at any depth, apart from those `kept`."""
    return ".".join(part for part in name.split(".") if part in kept or part not in WRAPPERS)


def renamed(tensors: Tensors, rename: Rename) -> Conversion:
    """Renames tensors. One whose new name is None is left out, and `undo` gives it back as it was."""
    names = {old: rename(old) for old in tensors}
    result: dict[str, LazyTensor] = {}
    for old, new in names.items():
        if not isinstance(new, str | None):
            rule = "rename must give a name, or None to leave a tensor out"
            raise CheckpointError(f"{rule}, but gave {new!r} for {old!r}.")
        if new in result:
            raise CheckpointError(
                f"The checkpoint holds {new} twice, as {result[new].name!r} and {tensors[old].name!r}. "
                "Leave one of them out."
            )
        if new is not None:
            result[new] = tensors[old]

    def undo(values: Arrays) -> Arrays:
        return {old: np.asarray(tensors[old]) if new is None else values[new] for old, new in names.items()}

    return Conversion(result, undo)


def with_saved_rows(tensors: Tensors, family: Family, config: Mapping[str, Any]) -> Conversion:
    """Replaces each tensor that `family.rows` draws on by those that are made of it."""
    info = CheckpointInfo({name: tensor.shape for name, tensor in tensors.items()})
    table = family.rows(info, {**family.defaults, **family.typed(config)})
    clashing = {rows.source for name, rows in table.items() if name in tensors}  # Reported later, as unused.
    table = {name: rows for name, rows in table.items() if rows.source not in clashing}
    sources = {rows.source for rows in table.values()}

    result = {name: tensor for name, tensor in tensors.items() if name not in sources}
    for name, (source, indices) in table.items():
        whole = tensors[source]
        read = functools.partial(np.take, whole, indices, 0)
        result[name] = LazyTensor((len(indices), *whole.shape[1:]), whole.dtype, read, whole.name)

    def undo(values: Arrays) -> Arrays:
        restored = {name: value for name, value in values.items() if name not in table}
        for name, (source, indices) in table.items():
            restored.setdefault(source, np.empty(tensors[source].shape, values[name].dtype))[indices] = values[name]
        return restored

    return Conversion(result, undo)


# PyTorch models keep attention's projections fused or apart, under several names.
# Each spelling lists tensors whose rows, joined, are the queries', then the keys', then the values'.
_INPUTS = (
    ("in_proj_{}",),
    *((f"{name}.{{}}",) for name in ("to_qkv", "qkv", "qkv_proj", "in_proj")),
    *(tuple(form.replace("?", role) for role in "qkv") for form in ("?_proj_{}", "?_proj.{}", "to_?.{}", "?.{}")),
    ("query.{}", "key.{}", "value.{}"),
)
_OUTPUTS = tuple((f"{name}.{{}}",) for name in ("out_proj", "out", "proj", "proj_out", "o_proj", "to_out", "to_out.0"))


def with_model_projections(tensors: Tensors, model: nnx.Module, wanted: Mapping[str, MappedVariable]) -> Conversion:
    """Splits, joins or renames the projections of each attention layer to those that it has."""
    result, groups = dict(tensors), []
    for ours, theirs in _renamed_projections(tensors, model, wanted):
        rows = [wanted[name].torch_shape[0] for name in ours]
        parts = [tensors[name] for name in theirs]
        can_be_joined = all(part.shape for part in parts) and len({part.shape[1:] for part in parts}) == 1
        if not can_be_joined or sum(part.shape[0] for part in parts) != sum(rows):
            continue  # They are reported as they are.
        for name, end, count in zip(ours, np.cumsum(rows), rows, strict=True):
            read = functools.partial(_joined_rows, parts, end - count, end)
            result[name] = LazyTensor((count, *parts[0].shape[1:]), parts[0].dtype, read, parts[0].name)
        groups.append((ours, {name: result.pop(name).shape[0] for name in theirs}))

    def undo(values: Arrays) -> Arrays:
        values = dict(values)
        for ours, theirs in groups:
            joined = np.concatenate([values.pop(name) for name in ours])
            values |= zip(theirs, np.split(joined, np.cumsum(list(theirs.values()))[:-1]), strict=True)
        return values

    return Conversion(result, undo)


def as_multihead_attention(values: Arrays, model: nnx.Module) -> dict[str, np.ndarray]:
    """Gives the tensors of each `nnx.MultiHeadAttention` the form that `torch.nn.MultiheadAttention` has."""
    values = dict(values)
    for spellings in _spellings(model, nnx.MultiHeadAttention):
        ours = next((names for names in spellings if all(name in values for name in names)), ())
        if parts := [values.pop(name) for name in ours]:
            if len({part.shape for part in parts}) == 1:
                values[spellings[0][0]] = np.concatenate(parts)
            elif apart := next((names for names in spellings if names[0].endswith("q_proj_weight")), None):
                values |= zip(apart, parts, strict=True)
            else:
                values |= zip(ours, parts, strict=True)
    return values


def _renamed_projections(
    tensors: Tensors, model: nnx.Module, wanted: Mapping[str, MappedVariable]
) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the model's names for projections with the source's names for the same rows, where the two differ."""
    for spellings in _spellings(model, nn.Attention, nnx.MultiHeadAttention):
        ours = next((names for names in spellings if all(name in wanted for name in names)), [])
        theirs = next((names for names in spellings if all(name in tensors for name in names)), [])
        if not ours or not theirs or any(name in tensors for name in ours):
            continue
        if len(ours) == len(theirs):  # Apart on both sides, they may take inputs of different widths.
            yield from (([our], [their]) for our, their in zip(ours, theirs, strict=True))
        else:
            yield ours, theirs


def _spellings(model: nnx.Module, *kinds: type) -> Iterator[list[list[str]]]:
    """Yields the names that the weights and the biases of each attention layer's input and output may have."""
    for name, module in flax_modules(model).items():
        if isinstance(module, kinds):
            prefix = f"{name}." if name else ""
            for forms in (_INPUTS, _OUTPUTS):
                for last in ("weight", "bias"):
                    yield [[prefix + part.format(last) for part in form] for form in forms]


def _joined_rows(parts: Sequence[LazyTensor], start: int, end: int) -> np.ndarray:
    return np.concatenate([np.asarray(part) for part in parts])[start:end]
