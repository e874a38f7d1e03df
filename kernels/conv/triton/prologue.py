"""The prologue of a convolution: the causal cat+pad, fused with the norm, Winograd's transform and the next history.

A program follows a block of the padded picture's pixels through time. It numbers frames from the first of `x`::

    -3 | -2 -1 | 0 1 2 3 | 4
    zeros history    x    zeros
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv.fusion_hints import Affine, Products, Video
from jaxvae.kernels.conv.problem import Operands, Padding, Problem, count_frames, next_history
from jaxvae.kernels.conv.triton.blocks import PassConfig, combine, frame_at, per_channel, read, silu, silu_of_twice
from jaxvae.kernels.norm import Norm

_Block = collections.namedtuple("_Block", "offsets inside size frames channel")
"""Where a program's pixels lie in a frame of `x`, which of them do, and how large `x` is."""
_Halo = collections.namedtuple("_Halo", "ref offsets inside size")


@dataclasses.dataclass(frozen=True)
class PrologueConfig(PassConfig):
    history_frames: int = 0
    updates_history: bool = False
    stacked: int = 1
    """The consecutive frames that go side by side into the channels of each output frame, without Winograd."""
    interleaves: bool = False
    """Whether a Winograd tile's inputs are written as consecutive frames of one video."""
    halos: tuple[int, int] = (0, 0)
    border: str | None = None
    """The mode of a border that is made from the picture, if any. The last frame is then repeated as needed."""
    combines: bool = False
    """Whether the input is the previous convolution's products."""
    rms: Norm | None = None
    scales: bool = False
    shifts: bool = False
    """Whether each sample has a scale and a shift. With `scales` alone, one scale serves all."""
    modulated: bool = False
    silu: bool = False

    @property
    def replicates(self) -> bool:
        return self.border == "replicate"

    @property
    def reflects(self) -> bool:
        return self.border == "reflect"

    @property
    def repeats_last_frame(self) -> bool:
        return self.border is not None


@triton.jit
def causal_cat_pad(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor, x5: tl.tensor,
    history: tl.tensor, above: tl.tensor, below: tl.tensor,
    product_scale: tl.tensor, product_bias: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, film_scale: tl.tensor, film_shift: tl.tensor, range_scale: tl.tensor,
    frames: tl.int32, height: tl.int32, width: tl.int32, film_height: tl.int32, film_width: tl.int32,
    front: tl.int32, top: tl.int32, left: tl.int32, out_frames: tl.int32, out_height: tl.int32, out_width: tl.int32,
    next_history: tl.tensor,
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, out3: tl.tensor, out4: tl.tensor, out5: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the input `x0`, or else its products `x0` to `x5`, and writes it after `front` frames."""
    channels: tl.constexpr = config.channels
    sample = tl.program_id(1)
    pixel = tl.program_id(0) * config.block_pixels + tl.arange(0, config.block_pixels)[:, None]
    channel = tl.arange(0, config.block_channels)[None, :]
    wanted = (pixel < out_height * out_width) & (channel < channels)
    row, column = pixel // out_width - top, pixel % out_width - left
    row, column = _inward(row, height, config), _inward(column, width, config)
    across = wanted & (column >= 0) & (column < width)
    offsets, size = (row * width + column) * channels + channel, height * width * channels
    block = _Block(offsets, across & (row >= 0) & (row < height), size, frames, channel)

    row_size = width * channels
    halos = (
        _Halo(above, offsets + top * row_size, across & (row < 0), top * row_size),
        _Halo(below, offsets - size, across & (row >= height), config.halos[1] * row_size),
    )
    modulation = (film_scale, film_shift, film_height * film_width * channels, offsets)
    if config.modulated:
        film_pixel = row // (height // film_height) * film_width + column // (width // film_width)
        modulation = (modulation[0], modulation[1], modulation[2], film_pixel * channels + channel)
    video = (block, (x0, x1, x2, x3, x4, x5), (product_scale, product_bias), (scale, shift), modulation)
    past = (history, next_history, halos)

    out_channels: tl.constexpr = config.stacked * channels
    out_offsets, out_size = pixel * out_channels + channel, out_height * out_width * out_channels
    if config.m:
        outs = (out0, out1, out2, out3, out4, out5)
        shrink = tl.load(range_scale)
        window = ()
        for i in tl.static_range(2):
            if i < config.history_frames:
                window += (_old_frame(block, past, i - config.history_frames, config),)
            else:
                window += _new_frames(video, past, i - config.history_frames, 1, config)
        tl.debug_barrier()  # The history is overwritten from here on.
        for i in tl.static_range(2):
            _write_history(block, next_history, window[i], i - config.history_frames, config)
        for tile in range(out_frames):
            first = 2 - config.history_frames + tile * config.m
            fresh = _new_frames(video, past, first, config.m, config)
            for i in tl.static_range(config.m):
                _write_history(block, next_history, fresh[i], first + i, config)
            for i in tl.static_range(config.parts):
                mixed = combine(config.input_transform, i, window + fresh) * shrink
                if config.interleaves:
                    start = frame_at(out0, (sample * out_frames + tile) * config.parts + i, out_size)
                else:
                    start = frame_at(outs[i], sample * out_frames + tile, out_size)
                tl.store(start + out_offsets, mixed, wanted)
            window = (fresh[config.m - 2], fresh[config.m - 1])
    else:
        for place in range(out_frames + config.stacked - 1):
            frame = place - front
            if frame < 0:
                y = _old_frame(block, past, frame, config)
                tl.debug_barrier()
            else:
                y = _new_frames(video, past, frame, 1, config)[0]
            _write_history(block, next_history, y, frame, config)
            for tap in tl.static_range(config.stacked):
                reader = place - tap
                start = frame_at(out0, sample * out_frames + reader, out_size) + tap * channels
                tl.store(start + out_offsets, y, wanted & (reader >= 0) & (reader < out_frames))


@triton.jit
def _inward(index: tl.tensor, size: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns the row or column of which one in the border is a copy."""
    if config.replicates:
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    if config.reflects:
        index = tl.minimum(tl.abs(index), 2 * size - 2 - index)
    return index


@triton.jit
def _old_frame(block: tl.tuple, past: tl.tuple, frame: tl.tensor, config: tl.constexpr) -> tl.tensor:
    history, _, halos = past
    y = tl.zeros(block.offsets.shape, tl.float32)
    if config.history_frames:
        y = read(history, frame + config.history_frames, config.history_frames, block.size, block.offsets, block.inside)
    return _with_halos(y, block, halos, frame, config)


@triton.jit
def _new_frames(
    video: tl.tuple, past: tl.tuple, first: tl.tensor, count: tl.constexpr, config: tl.constexpr
) -> tl.tuple:
    """Returns `count` frames of `x`, normed. All are read before any is used, so that the loads overlap."""
    block, inputs, product_vectors, _, _ = video
    raw, numbers = (), ()
    for i in tl.static_range(count):
        numbers += (tl.minimum(first + i, block.frames - 1) if config.repeats_last_frame else first + i,)
    if config.combines:
        # A tile of the products gives exactly the frames that are asked for.
        products = ()
        for i in tl.static_range(count + 2 if count > 1 else 1):
            tiles = tl.cdiv(block.frames, count)
            products += (read(inputs[i], first // count, tiles, block.size, block.offsets, block.inside),)
        product_scale = per_channel(product_vectors[0], block.channel, block.inside)
        product_bias = per_channel(product_vectors[1], block.channel, block.inside)
        for i in tl.static_range(count):
            raw += (combine(config.output_transform, i, products) * product_scale + product_bias,)
    else:
        for i in tl.static_range(count):
            raw += (read(inputs[0], numbers[i], block.frames, block.size, block.offsets, block.inside),)
    normed = ()
    for i in tl.static_range(count):
        y = tl.where(
            block.inside & (numbers[i] < block.frames), _activate(raw[i], video, numbers[i], past[0], config), 0
        )
        rounded = y.to(past[0].dtype.element_ty).to(tl.float32)  # As the next chunk will find it in the history.
        normed += (_with_halos(rounded, block, past[2], first + i, config),)
    return normed


@triton.jit
def _activate(y: tl.tensor, video: tl.tuple, frame: tl.tensor, history: tl.tensor, config: tl.constexpr) -> tl.tensor:
    block, _, _, vectors, modulation = video
    if config.rms is not None:
        squares = tl.maximum(tl.sum(y * y, 1, keep_dims=True), config.rms.floor)
        y *= tl.rsqrt(squares * (1 / config.channels) + config.rms.epsilon)
    if config.shifts:
        channel = tl.program_id(1) * config.channels + block.channel
        y = y * per_channel(vectors[0], channel, block.inside) + per_channel(vectors[1], channel, block.inside)
    elif config.scales:
        y *= per_channel(vectors[0], block.channel, block.inside)
    if config.modulated:
        scale = read(modulation[0], frame, block.frames, modulation[2], modulation[3], block.inside)
        y = y * scale + read(modulation[1], frame, block.frames, modulation[2], modulation[3], block.inside)
    if config.silu:
        y = silu(y) if history.dtype.element_ty.primitive_bitwidth > 16 else silu_of_twice(0.5 * y)
    return y


@triton.jit
def _with_halos(y: tl.tensor, block: tl.tuple, halos: tl.tuple, frame: tl.tensor, config: tl.constexpr) -> tl.tensor:
    for side in tl.static_range(2):
        if config.halos[side]:
            halo = halos[side]
            frames = config.history_frames + block.frames
            y += read(halo.ref, frame + config.history_frames, frames, halo.size, halo.offsets, halo.inside)
    return y


@triton.jit
def _write_history(
    block: tl.tuple, next_history: tl.tensor, y: tl.tensor, frame: tl.tensor, config: tl.constexpr
) -> None:
    if config.updates_history:
        slot = frame - (block.frames - config.history_frames)
        start = frame_at(next_history, tl.program_id(1) * config.history_frames + slot, block.size)
        tl.store(start + block.offsets, y, block.inside & (slot >= 0) & (slot < config.history_frames))


def cat_pad(x: Video, history: Video | None, padding: Padding) -> Video:
    """Runs the prologue with nothing fused, which gives `[zeros, history, x]` inside a border of zeros."""
    config = PrologueConfig(0, x.shape[4], history_frames=count_frames(history))
    sizes = [size + sum(pair) for size, pair in zip(x.shape[1:4], padding, strict=True)]
    origin = [before for before, _ in padding]
    return _launch_input(default_target(), config, x, {"x0": x, "history": history}, origin, sizes, x.dtype)[0][0]


def prepare(
    problem: Problem,
    operands: Operands,
    gain: Float[Array, " channels"] | None,
    *,
    m: int = 0,
    stacked: int = 1,
    interleaves: bool = False,
    range_scale: Float[Array, ""] | None = None,
) -> tuple[list[Video], Video | None]:
    """Returns `[above, [history, norm(x)], below]`, and the next history.

    With `m`, the result is Winograd's m + 2 inputs in float16, each with a frame for each tile, unless it `interleaves`
    them. Otherwise it is one video, each of whose frames has `stacked` consecutive ones in its channels.
    """
    x, history, history_frames = operands.x, operands.history, count_frames(operands.history)
    frames, interior, normed = history_frames + x.shape[1], operands.hints.interior, problem.normed
    out_frames = math.ceil((frames - 2) / m) if m else frames - stacked + 1
    sizes = out_frames, x.shape[2] + sum(problem.halos), x.shape[3]
    config = PrologueConfig(m, x.shape[4], history_frames, stacked=stacked, interleaves=interleaves)
    inputs: dict[str, Any] = {"range_scale": range_scale}
    if interior is None:
        config = dataclasses.replace(config, updates_history=history_frames > 0, halos=problem.halos)
        inputs |= {"above": operands.above, "below": operands.below}
    else:
        config = dataclasses.replace(config, border=interior.border)
        x, history, normed = interior.x, interior.history, interior.normed
    if problem.norm is not None and not normed:
        config = dataclasses.replace(config, rms=problem.norm, scales=True, silu=problem.norm.silu)
        inputs["scale"] = jnp.asarray(gain, jnp.float32)
    config, from_source = _read_source(config, operands)
    inputs |= {"x0": x, "history": history} | from_source
    origin = history_frames, problem.halos[0], (sizes[2] - x.shape[3]) // 2
    videos, history = _launch_input(problem.target, config, x, inputs, origin, sizes, jnp.float16 if m else x.dtype)
    return videos, history if interior is None else next_history(operands.history, operands.x)


def _read_source(config: PrologueConfig, operands: Operands) -> tuple[PrologueConfig, dict[str, Any]]:
    """Lets the prologue read what `x` is made from, where that spares a pass."""
    source = operands.hints.source
    if isinstance(source, Affine) and not config.scales:
        inputs: dict[str, Any] = {"x0": source.raw, "scale": source.scale, "shift": source.shift}
        if source.modulation is not None:
            height, width = source.modulation.scale.shape[2:4]
            inputs |= {"film_scale": source.modulation.scale, "film_shift": source.modulation.shift}
            inputs |= {"film_height": height, "film_width": width}
        modulated = source.modulation is not None
        return dataclasses.replace(config, shifts=True, modulated=modulated, silu=source.silu), inputs
    # Halo rows are cut from `x`, which has then been written in any case.
    if isinstance(source, Products) and not any(config.halos) and config.border is None:
        tiles_coincide = len(source.parts) == config.parts and (not config.m or config.history_frames == 2)
        if tiles_coincide:
            parts = {f"x{i}": part for i, part in enumerate(source.parts)}
            return dataclasses.replace(config, combines=True), parts | {
                "product_scale": source.scale,
                "product_bias": source.bias,
            }
    return config, {}


def _launch_input(
    target: Target,
    config: PrologueConfig,
    x: Video,
    inputs: dict[str, Any],
    origin: Sequence[int],
    sizes: Sequence[int],
    dtype: DTypeLike,
) -> tuple[list[Video], Video | None]:
    """Launches the prologue. `x` starts at `origin` in a result of `sizes` frames, rows and columns."""
    names = "frames", "height", "width", "front", "top", "left", "out_frames", "out_height", "out_width"
    numbers = dict(zip(names, (*x.shape[1:4], *origin, *sizes), strict=True))
    # The kernel takes the dtype that it rounds to from the history.
    history = jnp.zeros(1, x.dtype) if inputs["history"] is None else inputs["history"]
    count, share = (1, config.parts) if config.interleaves else (config.parts, 1)
    out = jax.ShapeDtypeStruct((len(x), share * sizes[0], *sizes[1:], config.stacked * config.channels), dtype)
    outputs = {"next_history": "history" if config.updates_history else None} | {f"out{i}": out for i in range(count)}
    grid = math.ceil(sizes[1] * sizes[2] / config.block_pixels), len(x)
    arguments = {"film_height": 0, "film_width": 0} | inputs | numbers | {"history": history}
    results = triton_launch.launch(causal_cat_pad, target, grid, arguments, outputs, config=config)
    return [results[f"out{i}"] for i in range(count)], results.get("next_history")
