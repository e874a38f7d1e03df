"""The two products of a convolution's backward pass, as matrix products whose operands are gathered as they load.

Neither has a size, a tap or a stride compiled in, so one compilation serves every layer of a model. Where there are
`banks` of filters, sample s belongs to bank s % banks.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.triton.blocks import VECTOR, frame_at

Kernel = Float[Array, "banks*time_taps row_taps column_taps rows columns"]

_AXES = "time", "row", "column"
_STEPS_TO_START = 12
"""What a program of `correlate` spends on filling its pipeline and on its result, in steps of its loop."""


@dataclasses.dataclass(frozen=True)
class MatmulConfig:
    """The config of a program that multiplies (rows, depth) by (depth, columns) in each step of its loop."""

    rows: int = 128
    wide: int = 128
    narrow: int = 0
    """The columns of a second block, if any. Triton's blocks are powers of two, so 288 is 256 and 32."""
    depth: int = 32
    warps: int = 4
    stages: int = 4
    """The steps whose loads are in flight."""
    resident: int = 2
    """The programs that a multiprocessor holds at once."""

    @property
    def columns(self) -> int:
        return self.wide + self.narrow

    def tiles(self, rows: int, columns: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(columns / self.columns)


_DEEP = MatmulConfig(depth=64, stages=3)
"""A config that takes half as many steps. Two programs of it need Hopper's shared memory."""


def _input_gradient_config(target: Target, depth: int) -> MatmulConfig:
    return _DEEP if target.architecture == "Hopper" and depth % _DEEP.depth == 0 else MatmulConfig()


def _kernel_gradient_config(target: Target, columns: int) -> MatmulConfig:
    if target.architecture != "Hopper":
        return MatmulConfig(warps=8 if target.architecture == "Blackwell" else 4)  # There, four run out of registers.
    if columns == 288:  # Three taps of 96 channels, which would leave a quarter of the usual tiles empty.
        return MatmulConfig(128, 256, 32, depth=64, warps=8, resident=1)
    return _DEEP


@triton.jit
def transposed_conv(
    video: tl.tensor, kernel: tl.tensor,
    frames: tl.int32, height: tl.int32, width: tl.int32, vectors: tl.int32,
    out_height: tl.int32, out_width: tl.int32, out_vectors: tl.int32,
    time_taps: tl.int32, row_taps: tl.int32, column_taps: tl.int32,
    time_origin: tl.int32, row_origin: tl.int32, column_origin: tl.int32, stride: tl.int32, banks: tl.int32,
    time_shift: tl.int32, row_shift: tl.int32, column_shift: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Does `convolve_transposed`, with dilations of `2**shift`, on a grid of (pixels and channels, sample, frame)."""
    channels, out_channels = 8 * vectors, 8 * out_vectors
    slices = tl.cdiv(out_channels, config.columns)
    pixel = tl.program_id(0) // slices * config.rows + tl.arange(0, config.rows)[:, None]
    first = tl.program_id(0) % slices * config.columns
    exists = pixel < out_height * out_width
    now = tl.program_id(2) + time_origin
    row, column = pixel // out_width * stride + row_origin, pixel % out_width * stride + column_origin

    # Time taps that miss the video are skipped: they would be half of the work for a history's gradient.
    time_tap = tl.maximum(now - ((frames - 1) << time_shift), now & time_shift)
    visited = tl.maximum(((tl.minimum(now, time_taps - 1) - time_tap) >> time_shift) + 1, 0)
    row_tap, column_tap, channel = 0, 0, 0
    kernel += tl.program_id(1) % banks * time_taps * row_taps * column_taps * out_channels * channels
    out_channel = _columns(first, config)
    sums = _zeros(config)
    for _ in tl.range(visited * row_taps * column_taps * tl.cdiv(channels, config.depth), num_stages=config.stages):
        source_row, has_row = _source(row - row_tap, row_shift, height)
        source_column, has_column = _source(column - column_tap, column_shift, width)
        frame = tl.program_id(1) * frames + ((now - time_tap) >> time_shift)
        depth = channel * config.depth + tl.arange(0, config.depth)
        offsets = (source_row * width + source_column) * channels + depth[None, :]
        inside = exists & has_row & has_column & (depth[None, :] < channels)
        block = tl.load(frame_at(video, frame, height * width * channels) + offsets, inside, other=0)

        tap = (time_tap * row_taps + row_tap) * column_taps + column_tap
        weights = kernel + (tap * out_channels * channels + depth[:, None])
        added = ()
        for i in tl.static_range(len(sums)):
            wanted = (depth[:, None] < channels) & (out_channel[i] < out_channels)
            added += (tl.dot(block, tl.load(weights + out_channel[i] * channels, wanted, other=0), sums[i]),)
        sums = added

        channel, carry = _count(channel, 1, tl.cdiv(channels, config.depth))
        column_tap, carry = _count(column_tap, carry, column_taps)
        row_tap, carry = _count(row_tap, carry, row_taps)
        time_tap += carry << time_shift

    image = tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)
    start = frame_at(out, image, out_height * out_width * out_channels)
    for i in tl.static_range(len(sums)):
        tl.store(start + pixel * out_channels + out_channel[i], sums[i], exists & (out_channel[i] < out_channels))


@triton.jit
def correlate(
    video: tl.tensor, other: tl.tensor,
    batch: tl.int32, frames: tl.int32, height: tl.int32, width: tl.int32, vectors: tl.int32,
    other_frames: tl.int32, other_height: tl.int32, other_width: tl.int32, other_vectors: tl.int32,
    time_taps: tl.int32, row_taps: tl.int32, column_taps: tl.int32,
    time_origin: tl.int32, row_origin: tl.int32, column_origin: tl.int32,
    time_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    span: tl.int32, other_taps: tl.int32, other_origin: tl.int32, steps: tl.int32,
    out: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Sums `outer(video[stride * p + origin + tap], other[p + other_origin + other_tap])` for each pair of taps.

    `p` goes over the frames and rows of `other` and `span` columns, along which alone `other` has taps. Those are
    written in reverse order. The grid is (tile of the result, bank, share), and a share is so many `steps`, each over a
    patch of 8 columns.
    """
    channels, other_channels = 8 * vectors, 8 * other_vectors
    lines, banks, bank = time_taps * row_taps * column_taps * channels, tl.num_programs(1), tl.program_id(1)
    slices = tl.cdiv(other_taps * other_channels, config.columns)
    line = tl.program_id(0) // slices * config.rows + tl.arange(0, config.rows)[:, None]
    places = _columns(tl.program_id(0) % slices * config.columns, config)
    tap = line // channels
    # Lines past the last get a frame that no video has.
    time_tap = tl.where(line < lines, tap // (row_taps * column_taps) + time_origin, frames)
    row_tap, column_tap = tap // column_taps % row_taps + row_origin, tap % column_taps + column_origin
    tap_offsets = ((time_tap * height + row_tap) * width + column_tap) * channels + line % channels

    patch_rows: tl.constexpr = config.depth // 8
    rows, columns = tl.arange(0, config.depth) // 8, tl.arange(0, config.depth) % 8
    down, across = tl.cdiv(other_height, patch_rows), tl.cdiv(span, 8)
    step = tl.program_id(2) * steps
    patch_column, patch_row = step % across, step // across % down
    frame, sample = step // (across * down) % other_frames, step // (across * down * other_frames)
    sums = _zeros(config)
    for _ in tl.range(tl.minimum(steps, batch * other_frames * down * across - step), num_stages=config.stages):
        row, column = patch_row * patch_rows + rows, patch_column * 8 + columns
        source_row, source_column = row[None, :] * row_stride, column[None, :] * column_stride
        inside = _within(frame * time_stride + time_tap, frames)
        inside = inside & _within(source_row + row_tap, height) & _within(source_column + column_tap, width)
        start = frame_at(video, (sample * banks + bank) * frames + frame * time_stride, height * width * channels)
        block = tl.load(start + ((source_row * width + source_column) * channels + tap_offsets), inside, other=0)

        image = (sample * banks + bank) * other_frames + frame
        start = frame_at(other, image, other_height * other_width * other_channels)
        other_column = column[:, None] + other_origin
        pixels = (row[:, None] * other_width + other_column) * other_channels
        added = ()
        for i in tl.static_range(len(sums)):
            exists = (row[:, None] < other_height) & _within(other_column + places[i] // other_channels, other_width)
            added += (tl.dot(block, tl.load(start + (pixels + places[i]), exists, other=0), sums[i]),)
        sums = added

        patch_column, carry = _count(patch_column, 1, across)
        patch_row, carry = _count(patch_row, carry, down)
        frame, carry = _count(frame, carry, other_frames)
        sample += carry

    start = frame_at(out, tl.program_id(2) * banks + bank, lines * other_taps * other_channels)
    for i in tl.static_range(len(sums)):
        other_tap = places[i] // other_channels
        out_line = ((tap + 1) * other_taps - 1 - other_tap) * channels + line % channels
        offsets = out_line * other_channels + places[i] % other_channels
        tl.store(start + offsets, sums[i], (line < lines) & (other_tap < other_taps))


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Tests `0 <= index < size` in one comparison."""
    return index.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def _source(index: tl.tensor, shift: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns `index / 2**shift`, and whether that is whole and below `size`."""
    return index >> shift, _within(index >> shift, size) & (index & shift == 0)


@triton.jit
def _count(digit: tl.tensor, carry: tl.tensor, base: tl.tensor) -> tl.tuple:
    """Advances one digit of a loop's counter, and returns its carry too. Dividing would outlast the step's products."""
    wraps = tl.cast(digit + carry == base, tl.int32)
    return digit + carry - wraps * base, wraps


@triton.jit
def _zeros(config: tl.constexpr) -> tl.tuple:
    sums = (tl.zeros((config.rows, config.wide), tl.float32),)
    if config.narrow:
        sums += (tl.zeros((config.rows, config.narrow), tl.float32),)
    return sums


@triton.jit
def _columns(first: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """Returns the result's columns for each block of sums."""
    columns = (first + tl.arange(0, config.wide)[None, :],)
    if config.narrow:
        columns += (first + config.wide + tl.arange(0, config.narrow)[None, :],)
    return columns


def convolve_transposed(
    target: Target,
    video: Video,
    kernel: Kernel,
    shape: Sequence[int],
    origin: Sequence[int],
    *,
    stride: int = 1,
    dilations: Sequence[int] = (1, 1, 1),
    banks: int = 1,
) -> Video:
    """Sums `kernel[tap] @ video[(stride * p + origin - tap) / dilation]` over the taps where that index is whole.

    `shape` is the result's frames, rows and columns. `stride` is that of rows and columns, and dilations are 1 or 2.
    """
    channels, config = kernel.shape[3], _input_gradient_config(target, kernel.shape[4])
    video, kernel = _aligned(video, 4), _aligned(kernel.astype(video.dtype), 3, 4)
    taps, shifts = (len(kernel) // banks, *kernel.shape[1:3]), [dilation - 1 for dilation in dilations]
    sizes = _sizes("", video) | {
        "out_height": shape[1],
        "out_width": shape[2],
        "out_vectors": kernel.shape[3] // VECTOR,
    }
    sizes |= _along_axes(taps=taps, origin=origin, shift=shifts) | {"stride": stride, "banks": banks}
    grid = config.tiles(shape[1] * shape[2], kernel.shape[3]), len(video), shape[0]
    outputs = {"out": jax.ShapeDtypeStruct((len(video), *shape, kernel.shape[3]), video.dtype)}
    inputs: dict[str, Any] = {"video": video, "kernel": kernel, **sizes}
    return launch(transposed_conv, target, grid, inputs, outputs, config=config)["out"][..., :channels]


def cross_correlate(
    target: Target,
    video: Video,
    other: Video,
    taps: Sequence[int],
    origin: Sequence[int],
    strides: Sequence[int] = (1, 1, 1),
    *,
    banks: int = 1,
) -> Kernel:
    """Sums `outer(video[strides * p + origin + tap], other[p])` over all positions, for each tap, in float32."""
    channels, other_channels = video.shape[4], other.shape[4]
    video, other = _aligned(video, 4), _aligned(other, 4)
    sizes = _sizes("", video) | _sizes("other_", other) | _along_axes(taps=taps, origin=origin, stride=strides)
    sizes |= {"batch": len(video) // banks, "span": other.shape[3], "other_taps": 1, "other_origin": 0}
    if strides[2] == 1:  # The column taps then slide over `other`, backwards, which makes the product squarer.
        sizes |= {"span": video.shape[3], "other_taps": taps[2], "other_origin": 1 - taps[2] - origin[2]}
        sizes |= {"column_taps": 1, "column_origin": 0}

    rows = taps[0] * taps[1] * sizes["column_taps"] * video.shape[4]
    columns = sizes["other_taps"] * other.shape[4]
    config = _kernel_gradient_config(target, columns)
    patches_per_frame = math.ceil(other.shape[2] / (config.depth // 8)) * math.ceil(sizes["span"] / 8)
    patches, tiles = sizes["batch"] * other.shape[1] * patches_per_frame, config.tiles(rows, columns)
    steps = _steps_per_share(patches, tiles * banks, config.resident * target.cores)
    shares = math.ceil(patches / steps)
    inputs: dict[str, Any] = {"video": video, "other": other, **sizes, "steps": steps}
    outputs = {"out": jax.ShapeDtypeStruct((shares, banks * rows * columns), jnp.float32)}
    sums = launch(correlate, target, (tiles, banks, shares), inputs, outputs, config=config)["out"].sum(0)
    sums = sums.reshape(banks * taps[0], taps[1], taps[2], video.shape[4], other.shape[4])
    return sums[..., :channels, :other_channels]


def _steps_per_share(patches: int, tiles: int, slots: int) -> int:
    """Cuts the sum over positions so that the programs fill the GPU's `slots` in a few whole waves."""

    def cost(shares: int) -> int:
        return math.ceil(tiles * shares / slots) * (math.ceil(patches / shares) + _STEPS_TO_START)

    return math.ceil(patches / min(range(1, math.ceil(4 * slots / tiles) + 1), key=cost))


def _aligned(x: jax.Array, *axes: int) -> jax.Array:
    widths = [(0, -size % VECTOR if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def _sizes(prefix: str, video: Video) -> dict[str, int]:
    sizes = *video.shape[1:4], video.shape[4] // VECTOR
    return {prefix + name: size for name, size in zip(("frames", "height", "width", "vectors"), sizes, strict=True)}


def _along_axes(**triples: Sequence[int]) -> dict[str, int]:
    return {f"{axis}_{name}": n for name, triple in triples.items() for axis, n in zip(_AXES, triple, strict=True)}
