"""What PyTorch calls each kind of layer's tensors, and how it lays them out. The kind decides, never the shape."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from flax import nnx

from jaxvae import nn

Shape = tuple[int, ...]

_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm, nn.GroupNorm, nn.RMSNorm)
_NAMES = (
    (_NORMS, {"scale": "weight"}),
    (nnx.BatchNorm, {"mean": "running_mean", "var": "running_var"}),
    (nnx.Embed, {"embedding": "weight"}),
    (nnx.PReLU, {"negative_slope": "weight"}),
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one variable lies in PyTorch.

    Attributes:
        name: The last part of its name there.
        shape: Its shape there.
        from_torch, to_torch: Take and give arrays of exactly `shape` on PyTorch's side.
        output_axis: For a kernel, where PyTorch keeps its output channels; the other of the first two has its inputs.
    """

    name: str
    shape: Shape
    from_torch: Callable[[np.ndarray], np.ndarray]
    to_torch: Callable[[np.ndarray], np.ndarray]
    output_axis: int | None = None

    def accepts(self, shape: Shape) -> bool:
        """Whether a tensor differs from `shape` only by unit axes that can mean nothing else.

        A linear layer is a 1x1 convolution, a 2-D kernel is a 3-D one of one frame, and a gain may be (channels, 1, 1).
        """
        if self.output_axis is not None:
            return shape[:2] == self.shape[:2] and _without_leading_ones(shape[2:]) == _without_leading_ones(
                self.shape[2:]
            )
        size = math.prod(self.shape)
        return shape == self.shape or all(
            math.prod(each) == size == max(each, default=1) for each in (shape, self.shape)
        )


def layout_of(layer: object, attribute: str, shape: Shape) -> Layout:
    """For the variable of `shape` that is `layer`'s `attribute`. One of an unknown kind keeps its name and layout."""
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
    name = next(
        (names[attribute] for kind, names in _NAMES if isinstance(layer, kind) and attribute in names), attribute
    )
    return _plain(name, shape, shape or (1,) if isinstance(layer, nnx.PReLU) else shape)


def _plain(name: str, shape: Shape, torch_shape: Shape) -> Layout:
    return Layout(name, torch_shape, lambda x: x.reshape(shape), lambda x: x.reshape(torch_shape))


def _kernel(shape: Shape) -> Layout:
    """(out, in, *space) there, and (*space, in, out) here."""
    return Layout(
        "weight",
        (shape[-1], shape[-2], *shape[:-2]),
        lambda x: np.moveaxis(x, (0, 1), (-1, -2)),
        lambda x: np.moveaxis(x, (-1, -2), (0, 1)),
        output_axis=0,
    )


def _transposed(shape: Shape, groups: int) -> Layout:
    """(in, out / groups, *space) there, and (*space, in / groups, out) here, with the taps in the same order."""
    *space, inputs, outputs = shape
    there, here = (groups, inputs, outputs // groups, *space), (*space, inputs, groups, outputs // groups)
    torch_shape = (groups * inputs, outputs // groups, *space)
    return Layout(
        "weight",
        torch_shape,
        lambda x: np.moveaxis(x.reshape(there), (1, 0, 2), (-3, -2, -1)).reshape(shape),
        lambda x: np.moveaxis(x.reshape(here), (-3, -2, -1), (1, 0, 2)).reshape(torch_shape),
        output_axis=1,
    )


def flat_taps(shape: Shape, *, latest_first: bool) -> Layout:
    """(out, time * in, height, width) there, and (time, height, width, in, out) here."""
    taps, height, width, inputs, outputs = shape
    torch_shape, order = (outputs, taps * inputs, height, width), -1 if latest_first else 1
    return Layout(
        "weight",
        torch_shape,
        lambda x: x.reshape(outputs, taps, inputs, height, width).transpose(1, 3, 4, 2, 0)[::order],
        lambda x: x[::order].transpose(4, 0, 3, 1, 2).reshape(torch_shape),
        output_axis=0,
    )


def _flipped(shape: Shape) -> Layout:
    """(in, out, *space) there, and here the (*space, in, out) of a plain convolution over the spread-out input."""
    space = tuple(range(len(shape) - 2))
    return Layout(
        "weight",
        (*shape[-2:], *shape[:-2]),
        lambda x: np.flip(np.moveaxis(x, (0, 1), (-2, -1)), space),
        lambda x: np.moveaxis(np.flip(x, space), (-2, -1), (0, 1)),
        output_axis=1,
    )


def _matrix(shape: Shape, outputs: int) -> Layout:
    """(out, in) there, and here (*in, *out), as with a separate axis for heads."""
    torch_shape = (outputs, math.prod(shape) // outputs)
    return Layout(
        "weight", torch_shape, lambda x: x.T.reshape(shape), lambda x: x.reshape(-1, outputs).T, output_axis=0
    )


def _without_leading_ones(shape: Shape) -> Shape:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape
