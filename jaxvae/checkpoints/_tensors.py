"""Describes tensors that are known by shape, and are read only when their values are needed."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from jaxvae.checkpoints._errors import CheckpointError

if TYPE_CHECKING:
    import torch

TorchModule: TypeAlias = "torch.nn.Module"
TorchTensor: TypeAlias = "torch.Tensor"

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "bool")


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file. Each `np.asarray(tensor)` reads it afresh, so nothing stays in memory.

    Attributes:
        shape: Its shape, in PyTorch's layout.
        dtype: The name of its dtype. An all-in-one file may hold some that NumPy lacks.
        read: Returns its values, in any shape of the right size.
        name: What the file calls it, for messages.
        part_of: The weight that a live module computes from this tensor and others, if it does.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    name: str = ""
    part_of: "LazyTensor | None" = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read().reshape(self.shape), dtype)


Tensors = Mapping[str, LazyTensor]


@dataclasses.dataclass(frozen=True)
class Contents:
    """Everything that a weights file holds: tensors by name, and the text that safetensors keeps beside them."""

    tensors: Tensors
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)


class PinnedFile:
    """A file that is opened once for each tensor, and must stay the same file meanwhile."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size, self._modified = path, status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Keeps a load from mixing two checkpoints when a training run saves over the one being read."""
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise CheckpointError(f"{self.path} changed while it was being loaded. Load it again.")
