"""What diffusers calls each of a model's tensors, and how it lays them out.

Models name their parts as diffusers does wherever that reads well; the tables hold the exceptions.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

Rules = Sequence[tuple[str, str]]

# Each rule rewrites a different part of a path, so their order does not matter.
_COMMON: Rules = (
    (r"^(?:encoder|decoder)\.((?:post_)?quant_conv)\.", r"\1."),
    (r"\.(resnets|attentions)_(\d+)\.", r".\1.\2."),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.kernel$", ".weight"),
)
_WAN: Rules = (
    (r"\.resample\.", ".resample.1."),
    (r"\.time\.conv\.", ".time_conv."),
    (r"\.scale$", ".gamma"),
)
_RULES: Mapping[str, Rules] = {"AutoencoderKLWan": _WAN, "AutoencoderKLQwenImage": _WAN}

# Tensors that diffusers stores with another number of trailing unit axes: the first match gives its rank.
_RANKS: Sequence[tuple[str, int]] = (
    (r"\.norm\.gamma$", 3),
    (r"\.gamma$", 4),
)


def diffusers_name(class_name: str, path: Sequence[object]) -> str:
    name = ".".join(map(str, path))
    for pattern, replacement in (*_COMMON, *_RULES[class_name]):
        name = re.sub(pattern, replacement, name)
    return name


def torch_shape(class_name: str, name: str, path: Sequence[object], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in diffusers of the tensor `name`, which the model holds at `path` with `shape`."""
    if path[-1] == "kernel":
        shape = (shape[-1], shape[-2], *shape[:-2])
    rank = next((rank for pattern, rank in _RANKS if re.search(pattern, name)), len(shape))
    return (shape + (1,) * rank)[:rank]


def from_torch_layout(tensor: np.ndarray, path: Sequence[object], shape: tuple[int, ...]) -> np.ndarray:
    """Kernels go from (out, in, *space) to (*space, in, out)."""
    if path[-1] != "kernel":
        return tensor.reshape(shape)
    return np.moveaxis(tensor.reshape(shape[-1], shape[-2], *shape[:-2]), (0, 1), (-1, -2))


def to_torch_layout(value: np.ndarray, path: Sequence[object], shape: tuple[int, ...]) -> np.ndarray:
    value = np.moveaxis(value, (-1, -2), (0, 1)) if path[-1] == "kernel" else value
    return np.ascontiguousarray(value).reshape(shape)
