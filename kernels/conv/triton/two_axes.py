"""Winograd over time and columns for videos, and over rows and columns for pictures: a pass, products, and a pass.

What is left of a video's convolution is one of three rows for each product, and of a picture's a matrix product.
"""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import Affine, Video
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, next_history
from jaxvae.kernels.conv.triton import passes, tile_passes
from jaxvae.kernels.conv.triton.forms import TransformForm
from jaxvae.kernels.conv.triton.tiling import Tiling, Transformed


class Multiplier(Protocol):
    """Convolves each product's rows with that product's filters."""

    def pack(self, filters: Float[Array, "product row_taps in_channels out_channels"]) -> PyTree: ...

    def __call__(self, inputs: Transformed, filters: PyTree) -> Transformed: ...


@dataclasses.dataclass(frozen=True)
class Matrices:
    """For a picture, which has one row."""

    def pack(self, filters: jax.Array) -> jax.Array:
        return filters[:, 0]

    def __call__(self, inputs: Transformed, filters: jax.Array) -> Transformed:
        return (inputs[:, 0] @ filters)[:, None]


@dataclasses.dataclass(frozen=True)
class TwoAxes:
    problem: Problem
    tiling: Tiling
    multiply: Multiplier

    def pack(self, weights: Weights) -> tuple[PyTree, winograd.Packed]:
        packed = winograd.pack(self.problem, self.tiling.tile, weights)
        filters = packed.filters.swapaxes(1, 2) if self.tiling.is_video else packed.filters
        filters = filters.reshape(self.tiling.products, -1, *filters.shape[3:])
        return self.multiply.pack(filters), packed._replace(filters=packed.filters[:0])

    def run(self, operands: Operands, packed: tuple[PyTree, winograd.Packed]) -> Result:
        filters, weights = packed
        weights = winograd.for_operands(self.tiling.tile, weights, operands)
        if self.problem.is_joined:  # By the ordinary pass.
            (joined,), history = passes.prepare(self.problem, operands, weights.gain)
            inputs = self._transform(TransformForm(self.tiling.m), {"x": joined}, weights)
        else:
            inputs, history = self._norm_and_transform(operands, weights)
        products = self.multiply(inputs, filters)
        raw, hints = tile_passes.finish(self.problem, self.tiling, products, weights, operands.residual)
        return Result(raw, None, history, hints)

    def _norm_and_transform(self, operands: Operands, weights: winograd.Packed) -> tuple[Transformed, Video | None]:
        problem, x, history, source = self.problem, operands.x, operands.history, operands.hints.source
        form = TransformForm(self.tiling.m)
        arrays: dict[str, Any] = {"x": x, "history": history}
        if problem.norm is not None and not problem.normed:
            squares = operands.hints.squares
            squares = jnp.square(x.astype(jnp.float32)).sum(-1) if squares is None else squares.sum(-1)
            form = TransformForm(self.tiling.m, norms=True, silu=problem.norm.silu)
            arrays |= {"factors": problem.norm.inverse_rms_of(squares, x.shape[-1]), "scale": weights.gain}
        elif isinstance(source, Affine) and (source.guide is None or self.tiling.is_video):
            form = TransformForm(self.tiling.m, guided=source.guide is not None, silu=source.silu)
            arrays |= {"x": source.raw, "scale": source.scale[:, 0, 0, 0], "shift": source.shift[:, 0, 0, 0]}
            if source.guide is not None:
                arrays |= {"guide_scale": source.guide.scale, "guide_shift": source.guide.shift}
        inputs = self._transform(form, arrays, weights)
        if history is None:
            return inputs, None
        # Programs read their neighbours' columns, so the history is left to XLA. Made after the pass, it can take the
        # old one's place; and made before the products, it lets `x` go.
        kept = slice(-history.shape[1], None)
        last = x[:, kept]
        if form.norms:
            assert problem.norm is not None and weights.gain is not None
            inputs, x = lax.optimization_barrier((inputs, x))
            last = problem.norm(x[:, kept], weights.gain, arrays["factors"][:, kept])
        return lax.optimization_barrier((inputs, next_history(history, last)))

    def _transform(self, form: TransformForm, arrays: dict[str, Any], weights: winograd.Packed) -> Transformed:
        return tile_passes.transform(self.problem, self.tiling, form, arrays | {"range_scale": weights.input_scale})
