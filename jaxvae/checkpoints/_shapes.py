"""What inferring a config starts from: the widths and depths of a VAE, read off its tensors' shapes."""

import dataclasses
from typing import Any

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._names import indices
from jaxvae.checkpoints._tensor import Tensors

Config = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Unknown:
    """Stands for a config value that the network needs and shapes do not give. The caller must supply it."""

    reason: str


class Shapes:
    """Questions about a VAE whose tensors have diffusers' names."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.tensors)

    def count(self, modules: str) -> int:
        """The length of a list of modules, which must not be empty."""
        if found := indices(self.tensors, modules + ".{i}"):
            return len(found)
        raise CheckpointError(f"The checkpoint does not fit any supported VAE. Missing: {modules}.0.")

    def outputs(self, conv: str) -> int:
        return self._kernel(conv)[0]

    def inputs(self, conv: str) -> int:
        return self._kernel(conv)[1]

    def _kernel(self, conv: str) -> tuple[int, ...]:
        name = f"{conv}.weight"
        if name not in self.tensors:
            raise CheckpointError(f"The checkpoint does not fit any supported VAE. Missing: {name}.")
        shape = self.tensors[name].shape
        if len(shape) not in (4, 5) or 0 in shape:
            raise CheckpointError(f"The checkpoint does not fit any supported VAE. Misshapen: {name} is {shape}.")
        return shape


def exact_ratio(whole: int, part: int, whole_name: str, part_name: str) -> int:
    """`whole / part`, where a remainder means that the network is not one that a config can describe."""
    if whole % part:
        raise CheckpointError(
            f"This variant is not supported: {whole_name}, {whole}, is not a multiple of {part_name}, {part}."
        )
    return whole // part
