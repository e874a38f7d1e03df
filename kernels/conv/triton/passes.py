"""The Triton passes, as functions of arrays."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv.fusion_hints import Affine, Moments, Products, Video
from jaxvae.kernels.conv.problem import Operands, Padding, Problem, next_history
from jaxvae.kernels.conv.triton.forms import InputForm, MomentsForm, OutputForm
from jaxvae.kernels.conv.triton.input_kernel import causal_cat_pad
from jaxvae.kernels.conv.triton.output_kernel import finish_convolution, take_moments

_PROGRAMS_PER_CORE = 32
_MEASURERS_PER_CORE = 8
"""All of them run at once."""


def cat_pad(target: Target, x: Video, history: Video | None, padding: Padding) -> Video:
    """The input pass with nothing fused: `[zeros, history, x]` inside a border of zeros."""
    form = InputForm(x.shape[4], 0, remembered=_frames(history))
    sizes = [size + sum(pair) for size, pair in zip(x.shape[1:4], padding, strict=True)]
    origin = [before for before, _ in padding]
    return _launch_input(target, form, x, {"x0": x, "history": history}, origin, sizes, x.dtype)[0][0]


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
    """`[above, [history, norm(x)], below]`, and the next history.

    With `m`, the result is Winograd's m + 2 inputs in float16, each with a frame for each tile, unless it `interleaves`
    them. Otherwise it is one video, each of whose frames has `stacked` consecutive ones in its channels.
    """
    x, history, remembered = operands.x, operands.history, _frames(operands.history)
    frames, interior, normed = remembered + x.shape[1], operands.hints.interior, problem.normed
    out_frames = math.ceil((frames - 2) / m) if m else frames - stacked + 1
    sizes = out_frames, x.shape[2] + sum(problem.halos), x.shape[3]
    form = InputForm(x.shape[4], m, remembered, stacked=stacked, interleaves=interleaves)
    inputs: dict[str, Any] = {"range_scale": range_scale}
    if interior is None:
        form = dataclasses.replace(form, updates_history=remembered > 0, halos=problem.halos)
        inputs |= {"above": operands.above, "below": operands.below}
    else:
        form = dataclasses.replace(form, border=interior.border)
        x, history, normed = interior.x, interior.history, interior.normed
    if problem.norm is not None and not normed:
        form = dataclasses.replace(form, rms=problem.norm, scales=True, silu=problem.norm.silu)
        inputs["scale"] = jnp.asarray(gain, jnp.float32)
    form, from_source = _read_source(form, operands)
    inputs |= {"x0": x, "history": history} | from_source
    origin = remembered, problem.halos[0], (sizes[2] - x.shape[3]) // 2
    videos, history = _launch_input(problem.target, form, x, inputs, origin, sizes, jnp.float16 if m else x.dtype)
    return videos, history if interior is None else next_history(operands.history, operands.x)


def finish(problem: Problem, products: Products, residual: Video | None) -> tuple[Video, Moments | None]:
    """The convolution's result, and its moments if the problem asks for them."""
    batch, frames, height, width = problem.out_positions
    parts, tiles = products.parts, products.parts[0].shape[1]
    form = OutputForm(problem.out_channels, max(0, len(parts) - 2), problem.upsample, problem.measures)
    # A program's moments take as much room as six pixels, so it covers many, as long as the card stays full.
    share = batch * frames * height * width // (_PROGRAMS_PER_CORE * problem.target.cores)
    pixels = min(max(share, 16), 256) if form.measures else 1
    blocks = math.ceil(pixels / (form.block_pixels * max(1, form.m)))
    grid = math.ceil(height * width / (form.block_pixels * blocks)), batch, tiles
    inputs = {f"part{i}": part for i, part in enumerate(parts)} | {"frames": frames, "blocks": blocks}
    # No residual is one of no frames, so that a block's two layers share a kernel.
    skip = {"residual": jnp.zeros(1, problem.dtype) if residual is None else residual.astype(problem.dtype)}
    sizes = {"residual_frames": _frames(residual), "height": height, "width": width}
    inputs |= _vectors(products) | skip | sizes
    partial = jax.ShapeDtypeStruct((batch, tiles, grid[0], 1, form.channels), jnp.float32) if form.measures else None
    out = jax.ShapeDtypeStruct((batch, frames, height, width, form.channels), problem.dtype)
    outputs = {"out": out, **dict.fromkeys(Moments._fields, partial)}
    results = triton_launch.launch(finish_convolution, problem.target, grid, inputs, outputs, form=form)
    y = results.pop("out")
    return y, Moments(**results).merged_at_once() if form.measures else None


def measure(target: Target, x: Video) -> Moments:
    """For a multiple of eight channels."""
    form, (batch, *cells, channels) = MomentsForm(), x.shape
    slices, pixels, stride = math.ceil(channels / form.block_channels), math.prod(cells), form.loads * form.block_pixels
    steps = math.ceil(batch * slices * pixels / (stride * _MEASURERS_PER_CORE * target.cores))
    groups = math.ceil(pixels / (stride * steps))
    inputs: dict[str, Any] = {"x": x, "pixels": pixels, "octets": channels // 8, "steps": steps}
    outputs = dict.fromkeys(Moments._fields, jax.ShapeDtypeStruct((batch, groups, 1, 1, channels), jnp.float32))
    results = triton_launch.launch(take_moments, target, (slices, batch, groups), inputs, outputs, form=form)
    return Moments(**results).merged_at_once()


def _read_source(form: InputForm, operands: Operands) -> tuple[InputForm, dict[str, Any]]:
    """Lets the pass read what `x` is made from, where that spares a pass."""
    source = operands.hints.source
    if isinstance(source, Affine) and not form.scales:
        inputs: dict[str, Any] = {"x0": source.raw, "scale": source.scale, "shift": source.shift}
        if source.guide is not None:
            height, width = source.guide.scale.shape[2:4]
            inputs |= {"guide_scale": source.guide.scale, "guide_shift": source.guide.shift}
            inputs |= {"guide_height": height, "guide_width": width}
        guided = source.guide is not None
        return dataclasses.replace(form, shifts=True, guided=guided, silu=source.silu), inputs
    # Halo rows are cut from `x`, which has then been written in any case.
    if isinstance(source, Products) and not any(form.halos) and form.border is None:
        tiles_coincide = len(source.parts) == form.parts and (not form.m or form.remembered == 2)
        if tiles_coincide:
            parts = {f"x{i}": part for i, part in enumerate(source.parts)}
            return dataclasses.replace(form, combines=True), parts | _vectors(source)
    return form, {}


def _launch_input(
    target: Target, form: InputForm, x: Video, inputs: dict[str, Any], origin: Any, sizes: Any, dtype: Any
) -> tuple[list[Video], Video | None]:
    """`origin` is where `x` starts in the result, and `sizes` are the result's frames, rows and columns."""
    names = "frames", "height", "width", "front", "top", "left", "out_frames", "out_height", "out_width"
    numbers = dict(zip(names, (*x.shape[1:4], *origin, *sizes), strict=True))
    # The kernel takes the dtype that it rounds to from the history.
    history = jnp.zeros(1, x.dtype) if inputs["history"] is None else inputs["history"]
    count, share = (1, form.parts) if form.interleaves else (form.parts, 1)
    out = jax.ShapeDtypeStruct((len(x), share * sizes[0], *sizes[1:], form.stacked * form.channels), dtype)
    outputs = {"next_history": "history" if form.updates_history else None} | {f"out{i}": out for i in range(count)}
    grid = math.ceil(sizes[1] * sizes[2] / form.block_pixels), len(x)
    arguments = {"guide_height": 0, "guide_width": 0} | inputs | numbers | {"history": history}
    results = triton_launch.launch(causal_cat_pad, target, grid, arguments, outputs, form=form)
    return [results[f"out{i}"] for i in range(count)], results.get("next_history")


def _vectors(products: Products) -> dict[str, Any]:
    return {"product_scale": products.scale, "product_bias": products.bias}


def _frames(video: Video | None) -> int:
    return 0 if video is None else video.shape[1]
