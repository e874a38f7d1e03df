"""A Flax model's variables and modules under PyTorch's names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._layouts import Layout, Shape, flat_taps, layout_of
from jaxvae.families import family_of
from jaxvae.families.common.checkpoint import substitute
from jaxvae.families.common.family import Family
from jaxvae.nn import Adapter
from jaxvae.parallel.mesh import Partial, Unsplit

Path = tuple[str | int, ...]

_NOT_WEIGHTS = (nnx.Rngs, nnx.RngStream, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


class Slot(NamedTuple):
    """Where a model keeps one of PyTorch's tensors."""

    path: Path
    variable: nnx.Variable[Any]
    layout: Layout
    torch_shape: Shape

    def read(self) -> np.ndarray:
        """Its value, as PyTorch lays it out. It may be read-only."""
        return np.ascontiguousarray(self.layout.to_torch(np.asarray(self.variable.get_value()))).reshape(
            self.torch_shape
        )

    def arrange(self, tensor: Any) -> np.ndarray:
        """PyTorch's tensor, as the variable lays it out."""
        return self.layout.from_torch(np.asarray(tensor).reshape(self.layout.shape))


class _Place(NamedTuple):
    """Where something lies in a model. Inside a model of one of the families, that family's tables name it."""

    path: Path = ()
    parts: tuple[str, ...] = ()
    family: Family | None = None
    family_starts: int = 0

    def name(self, last: str) -> str:
        outside, inside = self.parts[: self.family_starts], ".".join((*self.parts[self.family_starts :], last))
        return ".".join((*outside, substitute(self.family.paths, inside) if self.family else inside))


def slots(model: nnx.Module) -> dict[str, Slot]:
    """The model's variables. One that is reached in several ways has a name for each, as in PyTorch."""
    found: dict[str, Slot] = {}
    for place, node in _walk(model, _Place()):
        for key, variable in _children(node):
            if isinstance(variable, nnx.Variable) and hasattr(variable.get_value(), "shape"):
                layout = layout_of(node, str(key), tuple(variable.shape))
                name, ranks = place.name(layout.name), place.family.ranks if place.family else ()
                for pattern, order in place.family.flat_taps if place.family and variable.ndim == 5 else ():
                    if re.search(pattern, name):
                        layout = flat_taps(tuple(variable.shape), latest_first=order == "latest first")
                rank = next((rank for pattern, rank in ranks if re.search(pattern, name)), len(layout.shape))
                if name in found:
                    raise CheckpointError(
                        f"The variables at {found[name].path} and {(*place.path, key)} would both be PyTorch's {name}. "
                        "Give one of them another attribute."
                    )
                found[name] = Slot((*place.path, key), variable, layout, (layout.shape + (1,) * rank)[:rank])
    return found


def modules(model: nnx.Module) -> dict[str, tuple[Path, Any]]:
    """The model's modules with their paths, from the outside in. The model itself has the name "".

    A wrapper that adds no part to names gives way to the module inside it.
    """
    found: dict[str, tuple[Path, Any]] = {}
    for place, node in _walk(model, _Place()):
        # A family's tables name tensors, so a module's name is that of a weight inside it, less the last part.
        name = place.name("weight").rpartition(".")[0]
        if isinstance(node, nnx.Module) and (name not in found or _is_wrapper(found[name][1])):
            found[name] = place.path, node
    return found


def export(model: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
    """The model's tensors as PyTorch names them and lays them out, one at a time."""
    for name, slot in slots(model).items():
        is_narrowed = slot.variable.dtype == np.int32  # PyTorch counts in 64 bits, which JAX by default does not have.
        yield name, slot.read().astype(np.int64) if is_narrowed else slot.read()
    yield from ((name, np.zeros((), np.int64)) for name in counters(model))


def counters(model: nnx.Module) -> list[str]:
    """The names under which PyTorch counts the batches that a norm has seen. Flax does not, and no result needs it."""
    norms = [place for place, node in _walk(model, _Place()) if isinstance(node, nnx.BatchNorm)]
    return [place.name("num_batches_tracked") for place in norms]


def _walk(node: Any, place: _Place, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[_Place, Any]]:
    if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm):
        raise CheckpointError(
            f"The model has an nnx.{type(node).__name__} at {place.path}, whose state is not PyTorch's. Use the plain "
            "layer: PyTorch's norm is folded into its weight."
        )
    if family := family_of(node):
        place = place._replace(family=family, family_starts=len(place.parts))
    yield place, node
    ancestors = (*ancestors, id(node))
    for key, child in _children(node):
        if not isinstance(child, nnx.Variable) and id(child) not in ancestors:
            parts = place.parts if _adds_no_part(node, key) else (*place.parts, str(key))
            yield from _walk(child, place._replace(path=(*place.path, key), parts=parts), ancestors)


def _children(node: Any) -> list[tuple[str | int, Any]]:
    items: Any = ()
    if isinstance(node, nnx.List | list | tuple):
        items = enumerate(node)
    elif isinstance(node, Mapping):
        items = node.items()
    elif isinstance(node, nnx.Pytree):
        items = vars(node).items()
    holders = (nnx.Pytree, nnx.Variable, list, tuple, dict)
    return [(key, child) for key, child in items if isinstance(child, holders) and not isinstance(child, _NOT_WEIGHTS)]


def _adds_no_part(node: Any, key: str | int) -> bool:
    """The unnamed layers of a sequence count from 0, directly under it."""
    is_sequence = isinstance(node, nnx.Sequential) or (isinstance(node, nn.Chain) and node._has_unnamed)
    return (is_sequence and key == "layers") or (_is_wrapper(node) and key in ("fn", "func"))


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, Adapter | Partial | Unsplit)
