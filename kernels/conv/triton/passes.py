"""The two Triton passes, as functions of arrays."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.kernels import triton_launch
from jaxvae.kernels.conv.notes import Affine, Moments, Products, Video
from jaxvae.kernels.conv.problem import Operands, Padding, Problem
from jaxvae.kernels.conv.triton.forms import InputForm, OutputForm
from jaxvae.kernels.conv.triton.input_kernel import causal_cat_pad
from jaxvae.kernels.conv.triton.output_kernel import finish_convolution
from jaxvae.kernels.dispatch import Target

_PROGRAMS_PER_CORE = 32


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
    range_scale: Float[Array, ""] | None = None,
) -> tuple[list[Video], Video | None]:
    """`[above, [history, norm(x)], below]`, and the next history.

    With `m`, the result is Winograd's m + 2 inputs in float16, each with a frame for each tile. Otherwise it is one
    video, each of whose frames has `stacked` consecutive ones in its channels.
    """
    x, history, remembered = operands.x, operands.history, _frames(operands.history)
    form = InputForm(x.shape[4], m, remembered, remembered > 0, stacked, problem.halos)
    inputs: dict[str, Any] = {"x0": x, "history": history, "above": operands.above, "below": operands.below}
    if problem.norm is not None and not problem.normed:
        form = dataclasses.replace(form, rms=problem.norm, scales=True, silu=problem.norm.silu)
        inputs["scale"] = jnp.asarray(gain, jnp.float32)
    form, from_source = _read_source(form, operands)
    frames = remembered + x.shape[1]
    out_frames = math.ceil((frames - 2) / m) if m else frames - stacked + 1
    sizes = out_frames, x.shape[2] + sum(problem.halos), x.shape[3]
    inputs |= from_source | {"range_scale": range_scale}
    origin = remembered, problem.halos[0], 0
    return _launch_input(problem.target, form, x, inputs, origin, sizes, jnp.float16 if m else x.dtype)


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
    return y, Moments(**results).merged() if form.measures else None


def _read_source(form: InputForm, operands: Operands) -> tuple[InputForm, dict[str, Any]]:
    """Lets the pass read what `x` is made from, where that spares a pass."""
    source = operands.notes.source
    if isinstance(source, Affine) and not form.scales:
        inputs: dict[str, Any] = {"x0": source.raw, "scale": source.scale, "shift": source.shift}
        if source.guide is not None:
            height, width = source.guide.scale.shape[2:4]
            inputs |= {"guide_scale": source.guide.scale, "guide_shift": source.guide.shift}
            inputs |= {"guide_height": height, "guide_width": width}
        guided = source.guide is not None
        return dataclasses.replace(form, shifts=True, guided=guided, silu=source.silu), inputs
    # Halo rows are cut from `x`, which has then been written in any case.
    if isinstance(source, Products) and not any(form.halos):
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
    out = jax.ShapeDtypeStruct((len(x), *sizes, form.stacked * form.channels), dtype)
    outputs = {"next_history": "history" if form.updates_history else None} | {
        f"out{i}": out for i in range(form.parts)
    }
    grid = math.ceil(sizes[1] * sizes[2] / form.block_pixels), len(x)
    arguments = {"guide_height": 0, "guide_width": 0} | inputs | numbers | {"history": history}
    results = triton_launch.launch(causal_cat_pad, target, grid, arguments, outputs, form=form)
    return [results[f"out{i}"] for i in range(form.parts)], results.get("next_history")


def _vectors(products: Products) -> dict[str, Any]:
    return {"product_scale": products.scale, "product_bias": products.bias}


def _frames(video: Video | None) -> int:
    return 0 if video is None else video.shape[1]
