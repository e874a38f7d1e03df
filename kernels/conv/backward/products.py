"""The two products, as functions of arrays. Where there are `banks`, sample s belongs to bank s % banks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch
from jaxvae.kernels.conv.backward import forms, product_kernels
from jaxvae.kernels.conv.backward.forms import OCTET
from jaxvae.kernels.conv.fusion_hints import Video

Kernel = Float[Array, "banks*time_taps row_taps column_taps rows columns"]

_AXES = "time", "row", "column"
_STEPS_TO_START = 12
"""What a program of `correlate` spends on filling its pipeline and on its result, in steps of its loop."""


def transposed_conv(
    target: Target,
    video: Video,
    kernel: Kernel,
    shape: Sequence[int],
    origin: Sequence[int],
    *,
    stride: int = 1,
    hops: Sequence[int] = (1, 1, 1),
    banks: int = 1,
) -> Video:
    """`result[p] = sum(kernel[tap] @ video[(stride * p + origin - tap) / hop])`, over the taps where that is whole.

    `shape` is the result's frames, rows and columns. `stride` is that of rows and columns, and hops are 1 or 2.
    """
    channels, form = kernel.shape[3], forms.for_input_gradient(target, kernel.shape[4])
    video, kernel = _in_octets(video, 4), _in_octets(kernel.astype(video.dtype), 3, 4)
    taps, shifts = (len(kernel) // banks, *kernel.shape[1:3]), [hop - 1 for hop in hops]
    sizes = _sizes("", video) | {"out_height": shape[1], "out_width": shape[2], "out_octets": kernel.shape[3] // OCTET}
    sizes |= _along_axes(taps=taps, origin=origin, shift=shifts) | {"stride": stride, "banks": banks}
    grid = form.tiles(shape[1] * shape[2], kernel.shape[3]), len(video), shape[0]
    outputs = {"out": jax.ShapeDtypeStruct((len(video), *shape, kernel.shape[3]), video.dtype)}
    inputs: dict[str, Any] = {"video": video, "kernel": kernel, **sizes}
    return launch(product_kernels.transposed_conv, target, grid, inputs, outputs, form=form)["out"][..., :channels]


def correlate(
    target: Target,
    video: Video,
    other: Video,
    taps: Sequence[int],
    origin: Sequence[int],
    strides: Sequence[int] = (1, 1, 1),
    *,
    banks: int = 1,
) -> Kernel:
    """`result[tap] = sum(outer(video[strides * p + origin + tap], other[p]))` over all positions, in float32."""
    channels, other_channels = video.shape[4], other.shape[4]
    video, other = _in_octets(video, 4), _in_octets(other, 4)
    sizes = _sizes("", video) | _sizes("other_", other) | _along_axes(taps=taps, origin=origin, stride=strides)
    sizes |= {"batch": len(video) // banks, "span": other.shape[3], "other_taps": 1, "other_origin": 0}
    if strides[2] == 1:  # The column taps then slide over `other`, backwards, which makes the product squarer.
        sizes |= {"span": video.shape[3], "other_taps": taps[2], "other_origin": 1 - taps[2] - origin[2]}
        sizes |= {"column_taps": 1, "column_origin": 0}

    rows = taps[0] * taps[1] * sizes["column_taps"] * video.shape[4]
    columns = sizes["other_taps"] * other.shape[4]
    form = forms.for_kernel_gradient(target, columns)
    patches_per_frame = math.ceil(other.shape[2] / (form.depth // 8)) * math.ceil(sizes["span"] / 8)
    patches, tiles = sizes["batch"] * other.shape[1] * patches_per_frame, form.tiles(rows, columns)
    steps = _steps_per_share(patches, tiles * banks, form.resident * target.cores)
    shares = math.ceil(patches / steps)
    inputs: dict[str, Any] = {"video": video, "other": other, **sizes, "steps": steps}
    outputs = {"out": jax.ShapeDtypeStruct((shares, banks * rows * columns), jnp.float32)}
    sums = launch(product_kernels.correlate, target, (tiles, banks, shares), inputs, outputs, form=form)["out"].sum(0)
    sums = sums.reshape(banks * taps[0], taps[1], taps[2], video.shape[4], other.shape[4])
    return sums[..., :channels, :other_channels]


def _steps_per_share(patches: int, tiles: int, slots: int) -> int:
    """Cuts the sum over positions so that the programs fill the card's `slots` in a few whole waves."""

    def cost(shares: int) -> int:
        return math.ceil(tiles * shares / slots) * (math.ceil(patches / shares) + _STEPS_TO_START)

    return math.ceil(patches / min(range(1, math.ceil(4 * slots / tiles) + 1), key=cost))


def _in_octets(x: jax.Array, *axes: int) -> jax.Array:
    widths = [(0, -size % OCTET if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def _sizes(prefix: str, video: Video) -> dict[str, int]:
    sizes = *video.shape[1:4], video.shape[4] // OCTET
    return {prefix + name: size for name, size in zip(("frames", "height", "width", "octets"), sizes, strict=True)}


def _along_axes(**triples: Sequence[int]) -> dict[str, int]:
    return {f"{axis}_{name}": n for name, triple in triples.items() for axis, n in zip(_AXES, triple, strict=True)}
