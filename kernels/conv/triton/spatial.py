"""Winograd over rows and columns, for a picture's wide layers: a pass, one batch of matrix products, and a pass."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels import triton_launch
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.notes import Affine, Notes
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights
from jaxvae.kernels.conv.triton import passes
from jaxvae.kernels.conv.triton.forms import SpatialForm
from jaxvae.kernels.conv.triton.spatial_kernels import finish_tiles, transform_tiles
from jaxvae.kernels.conv.xla.methods import MAX_ELEMENTS

_MIN_CHANNELS = 256
"""Below this, the transformed arrays take longer to move than the products that they spare."""
_MAX_POSITIONS = 2**19
"""Above this, they would set the peak of memory."""


def tile_for(problem: Problem) -> winograd.Tile | None:
    """None where this method does not apply or does not pay."""
    widths, positions = (problem.in_channels, problem.out_channels), math.prod(problem.positions)
    is_wide = all(width >= _MIN_CHANNELS and width % SpatialForm.block_channels == 0 for width in widths)
    is_modest = positions <= _MAX_POSITIONS and 4 * positions * max(widths) <= MAX_ELEMENTS
    if problem.taps[0] > 1 or problem.upsample or not (is_wide and is_modest and winograd.is_accurate(problem)):
        return None
    # The larger tile rounds less than bfloat16 does, but would cost a float16 model two of its bits.
    return (0, 4, 4) if problem.dtype == jnp.bfloat16 else (0, 4, 2)


@dataclasses.dataclass(frozen=True)
class Winograd:
    problem: Problem
    tile: winograd.Tile

    def pack(self, weights: Weights) -> winograd.Packed:
        return winograd.pack(self.problem, self.tile, weights)

    def run(self, operands: Operands, packed: winograd.Packed) -> Result:
        problem, (_, rows, columns) = self.problem, self.tile
        (batch, frames, height, width), filters = problem.positions, jax.lax.collapse(packed.filters, 0, 3)
        packed = winograd.for_operands(self.tile, packed, operands)
        down, across = math.ceil(height / rows), math.ceil(width / columns)
        blocks = math.ceil(down * across / SpatialForm.block_tiles)

        def laid_out(channels: int, inputs: dict[str, Any]) -> tuple[tuple[int, int, int], dict[str, Any]]:
            slices = channels // SpatialForm.block_channels
            return (blocks * slices, batch, frames), inputs | {
                "tiles_down": down,
                "tiles_across": across,
                "slices": slices,
            }

        form, inputs = self._input(operands, packed)
        out = jax.ShapeDtypeStruct((len(filters), batch * frames * down * across, problem.in_channels), jnp.float16)
        grid, inputs = laid_out(problem.in_channels, inputs)
        mixed = triton_launch.launch(transform_tiles, problem.target, grid, inputs, {"out": out}, form=form)["out"]

        vectors = {"product_scale": packed.output_scale, "product_bias": packed.bias}
        grid, inputs = laid_out(problem.out_channels, vectors | {"products": mixed @ filters})
        form = SpatialForm(rows, columns, finishes=True)
        raw, moments = passes.launch_output(finish_tiles, problem, form, grid, inputs, operands.residual, blocks)
        return Result(raw, None, None, Notes(moments=moments if problem.measures else None))

    def _input(self, operands: Operands, packed: winograd.Packed) -> tuple[SpatialForm, dict[str, Any]]:
        """The transform applies a group norm itself. Any other norm, and halos, take the ordinary pass first."""
        problem, x, source = self.problem, operands.x, operands.notes.source
        form, inputs = SpatialForm(*self.tile[1:]), {}
        if any(problem.halos) or (problem.norm is not None and not problem.normed):
            (x,), _ = passes.prepare(problem, operands, packed.gain)
        elif isinstance(source, Affine) and source.guide is None:
            form = dataclasses.replace(form, shifts=True, silu=source.silu)
            x, inputs = source.raw, {"scale": source.scale, "shift": source.shift}
        sizes = {"height": x.shape[2], "width": x.shape[3], "top": problem.padding[1][0], "left": problem.padding[2][0]}
        return form, inputs | sizes | {"x": x, "range_scale": packed.input_scale}
