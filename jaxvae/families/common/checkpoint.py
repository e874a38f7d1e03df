"""Shows a checkpoint's tensors to a family by name and shape, and holds the tables by which a family renames them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Unknown:
    """Stands for a config value that the network needs and shapes do not give. The caller must supply it."""

    reason: str


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """What is known of one autoencoder in a file, without reading any tensor's values.

    A `ValueError` that is raised while a family inspects it is reported with the file's name.

    Attributes:
        shapes: The shapes of its tensors by name, without any prefix.
        file_shapes: The shapes of all the file's tensors by their whole names, which may include a diffusion model's.
        metadata: The text that a safetensors file keeps beside them.
        filename: The file's own name, without its folder. It may be all that tells look-alikes apart.
    """

    shapes: Mapping[str, tuple[int, ...]]
    file_shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    filename: str = ""

    def has_name(self, pattern: str) -> bool:
        """Returns whether a regular expression is found in any name."""
        return any(map(re.compile(pattern).search, self.shapes))

    def filename_matches(self, pattern: str) -> bool:
        """Returns whether a regular expression is found in the file's name, in upper or lower case."""
        return re.search(pattern, self.filename, re.IGNORECASE) is not None

    def file_has(self, *parts: str) -> bool:
        """Returns whether any of `parts` is in the name of any tensor in the file."""
        return any(part in name for name in self.file_shapes for part in parts)

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.shapes)

    def indices(self, pattern: str) -> list[int]:
        """Returns the values that `{i}` takes in the names that begin with `pattern`, in order."""
        return sorted({int(match["i"]) for match in map(_compile(pattern).match, self.shapes) if match})

    def count(self, modules: str) -> int:
        """Returns the length of a list of modules, which must not be empty."""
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
    """Returns `whole / part`. A remainder means that no config can describe the network."""
    if whole % part:
        raise ValueError(
            f"This variant is not supported: {whole_name}, {whole}, is not a multiple of {part_name}, {part}."
        )
    return whole // part


Rules = Mapping[str, str | Callable[..., str]]
"""A pattern, and what it becomes: a template, or a function of the pattern's fields where indices need arithmetic."""

Substitutions = Sequence[tuple[str, str]]
"""Regular expressions and their replacements, applied in order."""


class RowSelection(NamedTuple):
    """A saved tensor, as rows of another. The tensors that are made of one `source` use each of its rows once."""

    source: str
    indices: np.ndarray


@dataclasses.dataclass(frozen=True)
class RenameTable:
    """Renames tensors, usually from the authors', ComfyUI's or legacy names to the ones that `save` writes.

    A name has up to two parts that change: the block that it begins with, and the layer inside that block. Each is
    looked up once, in its own rules, so no rule ever sees another's output:

        decoder.up.3.block.0 . nin_shortcut . weight  ->  decoder.up_blocks.0.resnets.0 . conv_shortcut . weight

    Patterns match whole dotted parts. `{i}` and `{j}` stand for numbers, and `{half}` for "encoder" or "decoder". A
    name that matches no block stays as it is: saved names pass through, and unknown ones keep their spelling.
    """

    blocks: Rules = dataclasses.field(default_factory=dict)
    layers: Rules = dataclasses.field(default_factory=dict)

    def __call__(self, name: str) -> str:
        block, rest = _apply(self.blocks, name)
        return ".".join(filter(None, (block, *_apply(self.layers, rest)))) if block else name

    def __or__(self, other: "RenameTable") -> "RenameTable":
        return RenameTable({**self.blocks, **other.blocks}, {**self.layers, **other.layers})

    def inverted(self) -> "RenameTable":
        """Returns the table for the opposite direction. All its rules must be templates."""
        return RenameTable(*({str(new): old for old, new in rules.items()} for rules in (self.blocks, self.layers)))


def substitute(substitutions: Substitutions, name: str) -> str:
    for pattern, replacement in substitutions:
        name = re.sub(pattern, replacement, name)
    return name


def _apply(rules: Rules, name: str) -> tuple[str, str]:
    """Splits a name into its rewritten beginning, empty if no rule matches, and the rest."""
    for pattern, target in rules.items():
        if match := _compile(pattern).match(name):
            fields = {key: value if key == "half" else int(value) for key, value in match.groupdict().items()}
            return target.format(**fields) if isinstance(target, str) else target(**fields), name[match.end() :]
    return "", name


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    fields = {"half": "(?P<half>encoder|decoder)", "i": "(?P<i>[0-9]{1,4})", "j": "(?P<j>[0-9]{1,4})"}
    return re.compile(pattern.replace(".", r"\.").format(**fields) + r"(?:\.|$)")
