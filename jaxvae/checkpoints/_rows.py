"""Tensors that a family's files keep fused with others, or with their rows in another order."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxvae.checkpoints._rewriting import Arrays, Rewritten
from jaxvae.checkpoints.formats import LazyTensor, Tensors
from jaxvae.families.common.checkpoint import CheckpointInfo
from jaxvae.families.common.family import Family


def with_saved_rows(tensors: Tensors, family: Family, config: Mapping[str, Any]) -> Rewritten:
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

    return Rewritten(result, undo)
