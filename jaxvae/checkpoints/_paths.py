"""What diffusers calls each of a model's tensors, and how it lays them out.

Models name their parts as diffusers does wherever that reads well; the tables hold the exceptions.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

Rules = Sequence[tuple[str, str]]

# A family's rules apply after the common ones. Within a table, their order does not matter.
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
_GROUP_NORMED: Rules = (
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.norm\.", ".group_norm."),
    (r"\.proj\.", ".to_out.0."),
    (r"\.scale$", ".weight"),
)


def _wrapped(*names: str) -> tuple[str, str]:
    """The rule for convolutions that diffusers keeps inside a module that pads for them."""
    return rf"\.({'|'.join(('conv_in', 'conv_out', 'conv1', 'conv2', *names))})\.(weight|bias)$", r".\1.conv.\2"


_HUNYUAN_15: Rules = (
    _wrapped("conv"),
    (r"\.(stem|head)\.", "."),
    (r"\.proj\.", ".proj_out."),
    (r"\.scale$", ".gamma"),
)
_LTX: Rules = (
    _wrapped(r"upsamplers\.0(?:\.widened)?\.conv", r"downsamplers\.0(?:\.conv)?"),
    (r"\.widened(?=\.)", ""),
    (r"\.conv_shortcut\.norm3\.fn\.", ".norm3."),
    (r"\.scale$", ".weight"),
    (r"^(timestep_scale_multiplier)$", r"decoder.\1"),
    (r"\.norm_out(\.block)?(?=\.)", ""),
    (r"\.(linear_\d)\.", r".time_embedder.timestep_embedder.\1."),
)
_RULES: Mapping[str, Rules] = {
    "AutoencoderKLWan": _WAN,
    "AutoencoderKLQwenImage": _WAN,
    "AutoencoderKL": _GROUP_NORMED,
    "AutoencoderKLHunyuanVideo": (*_GROUP_NORMED, _wrapped("conv", "conv_shortcut")),
    "AutoencoderKLHunyuanVideo15": _HUNYUAN_15,
    "AutoencoderKLLTXVideo": _LTX,
    "AutoencoderKLLTX2Video": (*_LTX, (r"\.conv_shortcut\.conv\.", ".conv_shortcut.")),
    "AutoencoderKLCogVideoX": (_wrapped("conv_y", "conv_b"), (r"\.scale$", ".weight")),
}

# Tensors that diffusers stores with another number of trailing unit axes: the first match gives its rank.
_WAN_RANKS = ((r"\.norm\.gamma$", 3), (r"\.gamma$", 4))
_PROJECTIONS = r"\.(to_[qkv]|to_out\.0|proj_out)\.weight$"
_RANKS: Mapping[str, Sequence[tuple[str, int]]] = {
    "AutoencoderKLWan": _WAN_RANKS,
    "AutoencoderKLQwenImage": _WAN_RANKS,
    "AutoencoderKL": ((_PROJECTIONS, 2),),
    "AutoencoderKLHunyuanVideo": ((_PROJECTIONS, 2),),
    "AutoencoderKLHunyuanVideo15": ((_PROJECTIONS, 5), (r"\.gamma$", 4)),
    "AutoencoderKLCogVideoX": ((r"\.conv_[yb]\.conv\.weight$", 5),),
}


def diffusers_name(class_name: str, path: Sequence[object]) -> str:
    name = ".".join(map(str, path))
    for pattern, replacement in (*_COMMON, *_RULES[class_name]):
        name = re.sub(pattern, replacement, name)
    return name


def torch_shape(class_name: str, name: str, path: Sequence[object], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in diffusers of the tensor `name`, which the model holds at `path` with `shape`."""
    if path[-1] == "kernel":
        shape = (shape[-1], shape[-2], *shape[:-2])
    rank = next((rank for pattern, rank in _RANKS.get(class_name, ()) if re.search(pattern, name)), len(shape))
    return (shape + (1,) * rank)[:rank]


def from_torch_layout(tensor: np.ndarray, path: Sequence[object], shape: tuple[int, ...]) -> np.ndarray:
    """Kernels go from (out, in, *space) to (*space, in, out)."""
    if path[-1] != "kernel":
        return tensor.reshape(shape)
    return np.moveaxis(tensor.reshape(shape[-1], shape[-2], *shape[:-2]), (0, 1), (-1, -2))


def to_torch_layout(value: np.ndarray, path: Sequence[object], shape: tuple[int, ...]) -> np.ndarray:
    value = np.moveaxis(value, (-1, -2), (0, 1)) if path[-1] == "kernel" else value
    return np.ascontiguousarray(value).reshape(shape)
