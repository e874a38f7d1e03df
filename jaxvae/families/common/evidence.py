"""What a family has to go on when a file comes without a config. No tensor's values are read."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxvae.families.common.names import indices

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Unknown:
    """Stands for a config value that the network needs and shapes do not give. The caller must supply it."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Questions about one autoencoder in a file. A `ValueError` raised over it is reported with the file's name.

    Attributes:
        shapes: Of its tensors, by name, without any prefix.
        neighbours: The shapes of all the file's tensors by their whole names, which may include a diffusion model's.
        metadata: The text that a safetensors file keeps beside them.
        filename: The file's own name, without its folder. It may be all that tells look-alikes apart.
    """

    shapes: Mapping[str, tuple[int, ...]]
    neighbours: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    filename: str = ""

    def mentions(self, pattern: str) -> bool:
        """Whether a regular expression is found in any name."""
        return any(map(re.compile(pattern).search, self.shapes))

    def is_named(self, pattern: str) -> bool:
        """Returns whether a regular expression is found in the file's name, in upper or lower case."""
        return re.search(pattern, self.filename, re.IGNORECASE) is not None

    def lies_beside(self, *parts: str) -> bool:
        """Whether any of `parts` is in the name of any tensor in the file."""
        return any(part in name for name in self.neighbours for part in parts)

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.shapes)

    def indices(self, pattern: str) -> list[int]:
        """The values that `{i}` takes in the names that begin with `pattern`, in order."""
        return indices(self.shapes, pattern)

    def count(self, modules: str) -> int:
        """The length of a list of modules, which must not be empty."""
        if found := self.indices(modules + ".{i}"):
            return len(found)
        raise ValueError(f"It does not fit any supported VAE. Missing: {modules}.0.")

    def outputs(self, conv: str) -> int:
        return self._kernel(conv)[0]

    def inputs(self, conv: str) -> int:
        return self._kernel(conv)[1]

    def _kernel(self, conv: str) -> tuple[int, ...]:
        name = f"{conv}.weight"
        if name not in self.shapes:
            raise ValueError(f"It does not fit any supported VAE. Missing: {name}.")
        shape = self.shapes[name]
        if len(shape) < 2 or 0 in shape:
            raise ValueError(f"It does not fit any supported VAE. Misshapen: {name} is {shape}.")
        return shape


def exact_ratio(whole: int, part: int, whole_name: str, part_name: str) -> int:
    """`whole / part`, where a remainder means that the network is not one that a config can describe."""
    if whole % part:
        raise ValueError(
            f"This variant is not supported: {whole_name}, {whole}, is not a multiple of {part_name}, {part}."
        )
    return whole // part
