"""Lists a Flax model's variables and modules under PyTorch's names, and says how PyTorch lays each variable out.

The kind of layer decides the layout, never the shape.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxvae import nn
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._tensors import LazyTensor
from jaxvae.families import family_of
from jaxvae.families.common.checkpoint import substitute
from jaxvae.families.common.family import Family
from jaxvae.nn import Adapter
from jaxvae.parallel.mesh import Partial, Unsplit
from jaxvae.runtime.spec import Shape

_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm, nn.GroupNorm, nn.RMSNorm)
_NAMES = (
    (_NORMS, {"scale": "weight"}),
    (nnx.BatchNorm, {"mean": "running_mean", "var": "running_var"}),
    (nnx.Embed, {"embedding": "weight"}),
    (nnx.PReLU, {"negative_slope": "weight"}),
)


@dataclasses.dataclass(frozen=True)
class TorchLayout:
    """How PyTorch stores one variable.

    Attributes:
        name: The last part of its name in PyTorch.
        shape: Its shape in PyTorch.
        from_torch: Rearranges an array of exactly `shape` into the variable's layout.
        to_torch: Does the opposite.
        output_axis: For a kernel, where PyTorch keeps its output channels; the other of the first two has its inputs.
    """

    name: str
    shape: Shape
    from_torch: Callable[[np.ndarray], np.ndarray]
    to_torch: Callable[[np.ndarray], np.ndarray]
    output_axis: int | None = None

    def accepts(self, shape: Shape) -> bool:
        """Returns whether a tensor differs from `shape` only by unit axes that can mean nothing else.

        A linear layer is a 1x1 convolution, a 2-D kernel is a 3-D one of one frame, and a gain may be (channels, 1, 1).
        """
        if self.output_axis is not None:
            taps, own_taps = (_without_leading_ones(each[2:]) for each in (shape, self.shape))
            return shape[:2] == self.shape[:2] and taps == own_taps
        sizes = {size for each in (shape, self.shape) for size in (math.prod(each), max(each, default=1))}
        return shape == self.shape or len(sizes) == 1


def _layout_of(layer: object, attribute: str, shape: Shape) -> TorchLayout:
    """Returns the layout of a layer's variable of `shape`. One of an unknown kind keeps its name and its axes."""
    if attribute == "kernel" and isinstance(layer, nn.TemporalConv):
        flat = _kernel((shape[0], *shape[3:]))
        return dataclasses.replace(flat, from_torch=lambda x: flat.from_torch(x).reshape(shape))
    if attribute == "kernel" and isinstance(layer, nn.Conv | nnx.Conv | nnx.Linear):
        return _kernel(shape)
    if attribute == "kernel" and isinstance(layer, nn.ConvTranspose):
        return _transposed(shape, layer.feature_group_count)
    if attribute == "kernel" and isinstance(layer, nnx.ConvTranspose):
        # With `transpose_kernel`, Flax keeps the kernel of the convolution that is transposed, as PyTorch does.
        return dataclasses.replace(_kernel(shape), output_axis=1) if layer.transpose_kernel else _flipped(shape)
    if isinstance(layer, nnx.LinearGeneral) and not layer.batch_axis:
        outputs = math.prod(layer.out_features)
        return _matrix(shape, outputs) if attribute == "kernel" else _plain(attribute, shape, (outputs,))
    renamed = {old: new for kind, names in _NAMES if isinstance(layer, kind) for old, new in names.items()}
    name = renamed.get(attribute, attribute)
    return _plain(name, shape, shape or (1,) if isinstance(layer, nnx.PReLU) else shape)


def _plain(name: str, shape: Shape, torch_shape: Shape) -> TorchLayout:
    return TorchLayout(name, torch_shape, lambda x: x.reshape(shape), lambda x: x.reshape(torch_shape))


def _kernel(shape: Shape) -> TorchLayout:
    """Maps PyTorch's (out, in, *space) to (*space, in, out)."""
    return TorchLayout(
        "weight",
        (shape[-1], shape[-2], *shape[:-2]),
        lambda x: np.moveaxis(x, (0, 1), (-1, -2)),
        lambda x: np.moveaxis(x, (-1, -2), (0, 1)),
        output_axis=0,
    )


def _transposed(shape: Shape, groups: int) -> TorchLayout:
    """Maps PyTorch's (in, out / groups, *space) to (*space, in / groups, out), with the taps in the same order."""
    *space, inputs, outputs = shape
    there, here = (groups, inputs, outputs // groups, *space), (*space, inputs, groups, outputs // groups)
    torch_shape = (groups * inputs, outputs // groups, *space)
    return TorchLayout(
        "weight",
        torch_shape,
        lambda x: np.moveaxis(x.reshape(there), (1, 0, 2), (-3, -2, -1)).reshape(shape),
        lambda x: np.moveaxis(x.reshape(here), (-3, -2, -1), (1, 0, 2)).reshape(torch_shape),
        output_axis=1,
    )


def _flat_taps(shape: Shape, *, latest_first: bool) -> TorchLayout:
    """Maps PyTorch's (out, time * in, height, width) to (time, height, width, in, out)."""
    taps, height, width, inputs, outputs = shape
    torch_shape, order = (outputs, taps * inputs, height, width), -1 if latest_first else 1
    return TorchLayout(
        "weight",
        torch_shape,
        lambda x: x.reshape(outputs, taps, inputs, height, width).transpose(1, 3, 4, 2, 0)[::order],
        lambda x: x[::order].transpose(4, 0, 3, 1, 2).reshape(torch_shape),
        output_axis=0,
    )


def _flipped(shape: Shape) -> TorchLayout:
    """Maps PyTorch's (in, out, *space) to the (*space, in, out) of a plain convolution over the spread-out input."""
    space = tuple(range(len(shape) - 2))
    return TorchLayout(
        "weight",
        (*shape[-2:], *shape[:-2]),
        lambda x: np.flip(np.moveaxis(x, (0, 1), (-2, -1)), space),
        lambda x: np.moveaxis(np.flip(x, space), (-2, -1), (0, 1)),
        output_axis=1,
    )


def _matrix(shape: Shape, outputs: int) -> TorchLayout:
    """Maps PyTorch's (out, in) to (*in, *out), as with a separate axis for heads."""
    torch_shape = (outputs, math.prod(shape) // outputs)
    return TorchLayout(
        "weight", torch_shape, lambda x: x.T.reshape(shape), lambda x: x.reshape(-1, outputs).T, output_axis=0
    )


def _without_leading_ones(shape: Shape) -> Shape:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


_AttributePath = tuple[str | int, ...]

_NOT_WEIGHTS = (nnx.Rngs, nnx.RngStream, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


class MappedVariable(NamedTuple):
    """A model's variable, with the layout and the shape of the PyTorch tensor that corresponds to it."""

    path: _AttributePath
    variable: nnx.Variable[Any]
    layout: TorchLayout
    torch_shape: Shape

    def read(self) -> np.ndarray:
        """Returns the value as PyTorch lays it out. It may be read-only."""
        value = self.layout.to_torch(np.asarray(self.variable.get_value()))
        return np.ascontiguousarray(value).reshape(self.torch_shape)

    def arrange(self, tensor: LazyTensor) -> np.ndarray:
        """Returns PyTorch's tensor as the variable lays it out."""
        return self.layout.from_torch(np.asarray(tensor).reshape(self.layout.shape))


class _Position(NamedTuple):
    """Where something lies in a model. Inside a model of one of the families, that family's tables name it."""

    path: _AttributePath = ()
    parts: tuple[str, ...] = ()
    family: Family | None = None
    family_starts: int = 0

    def name(self, last: str) -> str:
        outside, inside = self.parts[: self.family_starts], ".".join((*self.parts[self.family_starts :], last))
        return ".".join((*outside, substitute(self.family.paths, inside) if self.family else inside))


def named_variables(model: nnx.Module) -> dict[str, MappedVariable]:
    """Returns the model's variables. One that is reached in several ways has a name for each, as in PyTorch."""
    found: dict[str, MappedVariable] = {}
    for position, node in _walk(model, _Position()):
        for key, variable in _children(node):
            if isinstance(variable, nnx.Variable) and hasattr(variable.get_value(), "shape"):
                layout = _layout_of(node, str(key), tuple(variable.shape))
                name, ranks = position.name(layout.name), position.family.ranks if position.family else ()
                for pattern, order in position.family.flat_taps if position.family and variable.ndim == 5 else ():
                    if re.search(pattern, name):
                        layout = _flat_taps(tuple(variable.shape), latest_first=order == "latest first")
                rank = next((rank for pattern, rank in ranks if re.search(pattern, name)), len(layout.shape))
                path = (*position.path, key)
                if name in found and found[name].variable is not variable:
                    raise CheckpointError(
                        f"The variables at {found[name].path} and {path} would both be PyTorch's {name}. "
                        "Give one of them another attribute."
                    )
                found[name] = MappedVariable(path, variable, layout, (layout.shape + (1,) * rank)[:rank])
    return found


def flax_modules(model: nnx.Module) -> dict[str, nnx.Module]:
    """Returns the model's modules from the outside in. The model itself has the name "".

    A wrapper that adds no part to names gives way to the module inside it.
    """
    found: dict[str, nnx.Module] = {}
    for position, node in _walk(model, _Position()):
        # A family's tables name tensors, so a module's name is that of a weight inside it, less the last part.
        name = position.name("weight").rpartition(".")[0]
        if isinstance(node, nnx.Module) and (name not in found or _is_wrapper(found[name])):
            found[name] = node
    return found


def export_tensors(model: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the model's tensors as PyTorch names them and lays them out, one at a time."""
    for name, mapped in named_variables(model).items():
        is_narrowed = (
            mapped.variable.dtype == np.int32
        )  # PyTorch counts in 64 bits, which JAX by default does not have.
        yield name, mapped.read().astype(np.int64) if is_narrowed else mapped.read()
    yield from ((name, np.zeros((), np.int64)) for name in batch_counters(model))


def batch_counters(model: nnx.Module) -> list[str]:
    """Returns the names under which PyTorch counts a norm's batches. Flax does not, and no result needs it."""
    norms = [position for position, node in _walk(model, _Position()) if isinstance(node, nnx.BatchNorm)]
    return [position.name("num_batches_tracked") for position in norms]


def _walk(node: object, position: _Position, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[_Position, object]]:
    if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm):
        raise CheckpointError(
            f"The model has an nnx.{type(node).__name__} at {position.path}, whose state is not PyTorch's. "
            "Use the plain layer: PyTorch's norm is folded into its weight."
        )
    if family := family_of(node):
        position = position._replace(family=family, family_starts=len(position.parts))
    yield position, node
    ancestors = (*ancestors, id(node))
    for key, child in _children(node):
        if not isinstance(child, nnx.Variable) and id(child) not in ancestors:
            parts = position.parts if _adds_no_part(node, key) else (*position.parts, str(key))
            yield from _walk(child, position._replace(path=(*position.path, key), parts=parts), ancestors)


def _children(node: object) -> list[tuple[str | int, object]]:
    items: Iterable[tuple[str | int, object]] = ()
    if isinstance(node, nnx.List | list | tuple):
        items = enumerate(node)
    elif isinstance(node, Mapping):
        items = node.items()
    elif isinstance(node, nnx.Pytree):
        items = vars(node).items()
    holders = (nnx.Pytree, nnx.Variable, list, tuple, dict)
    return [(key, child) for key, child in items if isinstance(child, holders) and not isinstance(child, _NOT_WEIGHTS)]


def _adds_no_part(node: object, key: str | int) -> bool:
    """Returns whether an attribute is left out of names, as the list that holds a sequence's unnamed layers is.

    A class can list such attributes of its own in `torch_omits`.
    """
    if key in getattr(type(node), "torch_omits", ()):
        return True
    is_sequence = isinstance(node, nnx.Sequential) or (isinstance(node, nn.Chain) and node._has_unnamed)
    return (is_sequence and key == "layers") or (_is_wrapper(node) and key in ("fn", "func"))


def _is_wrapper(node: object) -> bool:
    return isinstance(node, Adapter | Partial | Unsplit)
