"""Attention's projections, which PyTorch models keep fused or apart, under several names."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.checkpoints._rewriting import Arrays, Rewritten
from jaxvae.checkpoints._slots import Slot, modules
from jaxvae.checkpoints.formats import LazyTensor, Tensors

# Each spelling lists tensors whose rows, joined, are the queries', then the keys', then the values'.
_INPUTS = (
    ("in_proj_{}",),
    *((f"{name}.{{}}",) for name in ("to_qkv", "qkv", "qkv_proj", "in_proj")),
    *(tuple(form.replace("?", role) for role in "qkv") for form in ("?_proj_{}", "?_proj.{}", "to_?.{}", "?.{}")),
    ("query.{}", "key.{}", "value.{}"),
)
_OUTPUTS = tuple((f"{name}.{{}}",) for name in ("out_proj", "out", "proj", "proj_out", "o_proj", "to_out", "to_out.0"))


def regrouped(tensors: Tensors, model: nnx.Module, wanted: Mapping[str, Slot]) -> Rewritten:
    """Splits, joins or renames the projections of each attention layer to those that it has."""
    result, groups = dict(tensors), []
    for ours, theirs in _respelt(tensors, model, wanted):
        rows = [wanted[name].torch_shape[0] for name in ours]
        parts = [tensors[name] for name in theirs]
        can_be_joined = all(part.shape for part in parts) and len({part.shape[1:] for part in parts}) == 1
        if not can_be_joined or sum(part.shape[0] for part in parts) != sum(rows):
            continue  # They are reported as they are.
        for name, end, count in zip(ours, np.cumsum(rows), rows, strict=True):
            read = functools.partial(_rows, parts, end - count, end)
            result[name] = LazyTensor((count, *parts[0].shape[1:]), parts[0].dtype, read, parts[0].name)
        groups.append((ours, {name: result.pop(name).shape[0] for name in theirs}))

    def undo(values: Arrays) -> Arrays:
        values = dict(values)
        for ours, theirs in groups:
            joined = np.concatenate([values.pop(name) for name in ours])
            values |= zip(theirs, np.split(joined, np.cumsum(list(theirs.values()))[:-1]), strict=True)
        return values

    return Rewritten(result, undo)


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


def _respelt(tensors: Tensors, model: nnx.Module, wanted: Mapping[str, Slot]) -> Iterator[tuple[list[str], list[str]]]:
    """The model's names for projections, with the source's names for the same rows, where those are others."""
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
    """For the weights and the biases of each attention layer's input and output, the names that they may have."""
    for name, (_, module) in modules(model).items():
        if isinstance(module, kinds):
            prefix = f"{name}." if name else ""
            for forms in (_INPUTS, _OUTPUTS):
                for last in ("weight", "bias"):
                    yield [[prefix + part.format(last) for part in form] for form in forms]


def _rows(parts: Sequence[LazyTensor], start: int, end: int) -> np.ndarray:
    return np.concatenate([np.asarray(part) for part in parts])[start:end]
