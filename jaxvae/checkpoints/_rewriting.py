"""Steps from a source's names to a model's. Each can be taken back, which is how a model's weights return."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints.formats import LazyTensor, Tensors

Arrays = Mapping[str, np.ndarray]
Rename = Callable[[str], str | None]

# Where torch.compile, the data-parallel wrappers and activation checkpointing keep the module that they wrap.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Rewritten(NamedTuple):
    """Tensors after a step, and a function from arrays with their names and shapes to those before it."""

    tensors: Tensors
    undo: Callable[[Arrays], Arrays]


def without_wrappers(name: str, kept: Collection[str] = ()) -> str:
    """A dotted name less the parts that PyTorch's wrappers add, at any depth, apart from those `kept`."""
    return ".".join(part for part in name.split(".") if part in kept or part not in WRAPPERS)


def renamed(tensors: Tensors, rename: Rename) -> Rewritten:
    """A tensor whose new name is None is left out, and comes back as it was."""
    names = {old: rename(old) for old in tensors}
    result: dict[str, LazyTensor] = {}
    for old, new in names.items():
        if not isinstance(new, str | None):
            raise CheckpointError(
                f"rename must give a name, or None to leave a tensor out, but gave {new!r} for {old!r}."
            )
        if new in result:
            raise CheckpointError(
                f"The checkpoint holds {new} twice, as {result[new].name!r} and {tensors[old].name!r}. "
                "Leave one of them out."
            )
        if new is not None:
            result[new] = tensors[old]

    def undo(values: Arrays) -> Arrays:
        return {old: np.asarray(tensors[old]) if new is None else values[new] for old, new in names.items()}

    return Rewritten(result, undo)
