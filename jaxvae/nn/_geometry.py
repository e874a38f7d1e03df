"""Checks the kernel sizes, strides and padding that layers take, and which windows in time can be streamed."""

from collections.abc import Sequence
from typing import Any

from jaxvae.nn._layer import Layer, NotStreamable, Step, is_whole
from jaxvae.parallel.windows import Window

Ints = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
PaddingLike = str | Padding


def per_dimension(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """Returns one value for each of `rank` dimensions, from an argument that may give one for all."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name}={value!r} must be one value, or one for each of {rank} dimensions.")
    return tuple(value)


def padding_pair(padding: Any) -> tuple[int, int]:
    if padding in ("SAME", "VALID"):
        return 0, 0
    if isinstance(padding, str):
        raise ValueError(f"padding={padding!r} must be 'SAME', 'VALID' or numbers; padding_mode says what fills it.")
    before, after = per_dimension("padding", padding, 2)
    return before, after


def padding_pairs(padding: Padding, rank: int) -> tuple[tuple[int, int], ...]:
    """Returns (before, after) for each dimension, for a layer that takes its padding as numbers only."""
    pairs = per_dimension("padding", padding, rank)
    if any(isinstance(pair, str) for pair in pairs):
        raise ValueError(f"padding={padding!r} must be numbers: one, or for each dimension one or a pair.")
    return tuple(map(padding_pair, pairs))


def check_groups(count: int, in_features: int, out_features: int) -> None:
    if count < 1 or in_features % count or out_features % count:
        raise ValueError(
            f"feature_group_count={count} must divide in_features={in_features} and out_features={out_features}."
        )


def check_kernel_size(kernel_size: Sequence[int]) -> int:
    """Returns the kernel's number of dimensions, which must be 2 or 3."""
    if not isinstance(kernel_size, Sequence) or len(kernel_size) not in (2, 3):
        raise ValueError(f"kernel_size={kernel_size!r} must be (height, width) or (time, height, width).")
    return len(kernel_size)


def window_refusal(time: Window) -> str | None:
    if time.stride > time.reach:
        return f"its stride of {time.stride} in time exceeds its kernel, and skips frames. Use a kernel as long"
    if time.mode in ("reflect", "circular") and any(time.padding):
        return f"its {time.mode!r} padding in time needs frames that have not come yet. Use 'zeros' or 'replicate'"
    if time.mode == "replicate" and time.padding[1] >= time.reach:
        return "its replicated padding at the end of time is longer than its kernel. Put a Pad before it instead"
    return None


def check_streams(layer: Layer, step: Step) -> None:
    if not is_whole(step) and (reason := layer._stream_refusal()):
        raise NotStreamable(f"This {type(layer).__name__} cannot take a clip in chunks: {reason}.")
