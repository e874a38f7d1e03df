"""The passes of Winograd over two axes, as functions of arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.compilation import triton_launch
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import FusionHints, Moments, Video
from jaxvae.kernels.conv.problem import Problem
from jaxvae.kernels.conv.triton.forms import TileForm, TransformForm
from jaxvae.kernels.conv.triton.tile_kernels import finish_tiles, transform_tiles
from jaxvae.kernels.conv.triton.tiling import Tiling, Transformed

_PROGRAMS_PER_CORE = 64


def transform(problem: Problem, tiling: Tiling, form: TransformForm, arrays: dict[str, Any]) -> Transformed:
    """`arrays` are the kernel's, by name. A scale or a shift is for each sample, or the same for all."""
    x, history = arrays["x"], arrays.get("history")
    (batch, frames, height, width, channels), guide = x.shape, arrays.get("guide_scale")
    remembered = 0 if history is None else history.shape[1]
    length, rows, front = (frames, height, remembered) if tiling.is_video else (height, 1, problem.padding[1][0])
    slices, tiles_along = math.ceil(channels / form.block_channels), tiling.along
    # A walk starts by reading two lines that another has read, so it is as long as keeps the card full.
    walks = slices * tiling.across * rows * tiling.samples
    stretch = min(max(1, walks * tiles_along // (_PROGRAMS_PER_CORE * problem.target.cores)), tiles_along, 8)
    grid = slices * tiling.across, rows * math.ceil(tiles_along / stretch), tiling.samples

    def per_sample(vector: jax.Array | None, default: float) -> jax.Array:
        vector = jnp.asarray(default if vector is None else vector, jnp.float32)
        return jnp.repeat(jnp.broadcast_to(vector, (batch, channels)), tiling.samples // batch, 0)

    inputs = arrays | {
        "history": jnp.zeros(1, x.dtype) if history is None else history,
        "scale": per_sample(arrays.get("scale"), 1),
        "shift": per_sample(arrays.get("shift"), 0),
        **{"length": length, "rows": rows, "width": width, "vectors": channels // form.vector},
        **{
            "guide_rows": 0 if guide is None else guide.shape[2],
            "guide_width": 0 if guide is None else guide.shape[3],
        },
        **{"remembered": remembered, "front": front, "left": problem.padding[2][0]},
        **{"tiles": tiling.along, "across": tiling.across, "stretch": stretch},
    }
    out = jax.ShapeDtypeStruct((tiling.products, rows, tiling.tiles, channels), jnp.float16)
    return triton_launch.launch(transform_tiles, problem.target, grid, inputs, {"out": out}, form=form)["out"]


def finish(
    problem: Problem, tiling: Tiling, products: Transformed, weights: winograd.Packed, residual: Video | None
) -> tuple[Video, FusionHints]:
    """The convolution's result, with what the norm that follows needs to know of it."""
    form, channels = TileForm(tiling.m), problem.out_channels
    slices, tiles = math.ceil(channels / form.block_channels), tiling.rows * tiling.tiles // tiling.samples
    # A program's moments take as much room as six pixels, so it covers many, as long as the card stays full.
    share = slices * tiles * tiling.samples // (_PROGRAMS_PER_CORE * problem.target.cores)
    count = min(max(2, share), 16 if problem.measures else 2)
    groups, batch = math.ceil(tiles / count), problem.positions[0]
    inputs: dict[str, Any] = {
        **{"products": products, "product_scale": weights.output_scale, "product_bias": weights.bias},
        "residual": jnp.zeros(1, problem.dtype) if residual is None else residual.astype(problem.dtype),
        **{"length": tiling.length, "rows": tiling.rows, "width": tiling.width, "vectors": channels // form.vector},
        **{"tiles": tiling.along, "across": tiling.across, "count": count, "adds": int(residual is not None)},
        **{"measures": int(problem.measures), "sums_squares": int(problem.next_norm is not None)},
    }
    partial = jax.ShapeDtypeStruct((batch, tiling.samples // batch, groups, 1, channels), jnp.float32)
    squares = jax.ShapeDtypeStruct((*problem.positions, slices), jnp.float32)
    outputs = {
        "out": jax.ShapeDtypeStruct((*problem.positions, channels), problem.dtype),
        **dict.fromkeys(Moments._fields, partial if problem.measures else None),
        "position_squares": None if problem.next_norm is None else squares,
    }
    grid = slices * groups, tiling.samples
    results = triton_launch.launch(finish_tiles, problem.target, grid, inputs, outputs, form=form)
    moments = Moments(*(results[name] for name in Moments._fields)).merged_at_once() if problem.measures else None
    return results["out"], FusionHints(moments=moments, squares=results.get("position_squares"))
