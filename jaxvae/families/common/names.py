"""The kinds of table in which a family says what its tensors are called."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Rules = Mapping[str, str | Callable[..., str]]
"""A pattern, and what it becomes: a template, or a function of the pattern's fields where indices need arithmetic."""

Substitutions = Sequence[tuple[str, str]]
"""Regular expressions and their replacements, applied in order."""


class Rows(NamedTuple):
    """A saved tensor, as rows of another. The tensors that are made of one `source` use each of its rows once."""

    source: str
    indices: np.ndarray


@dataclasses.dataclass(frozen=True)
class Table:
    """From the authors', ComfyUI's or legacy tensor names to the saved ones.

    A name has up to two parts that change: the block that it begins with, and the layer inside that block. Each is
    looked up once, in its own rules, so no rule ever sees another's output:

        decoder.up.3.block.0 . nin_shortcut . weight  ->  decoder.up_blocks.0.resnets.0 . conv_shortcut . weight

    Patterns match whole dotted parts. `{i}` and `{j}` stand for numbers, and `{half}` for "encoder" or "decoder". A
    name that matches no block stays as it is: saved names pass through, and strays keep the file's spelling.
    """

    blocks: Rules = dataclasses.field(default_factory=dict)
    layers: Rules = dataclasses.field(default_factory=dict)

    def __call__(self, name: str) -> str:
        block, rest = _apply(self.blocks, name)
        return ".".join(filter(None, (block, *_apply(self.layers, rest)))) if block else name


def indices(names: Collection[str], pattern: str) -> list[int]:
    """The values that `{i}` takes in the names that begin with `pattern`, in order."""
    matches = map(_compile(pattern).match, names)
    return sorted({int(match["i"]) for match in matches if match})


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
