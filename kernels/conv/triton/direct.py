"""The methods that multiply in Triton. One compilation serves all sizes and widths, and nothing has to be tuned."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.compilation import triton_launch
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import upsampling
from jaxvae.kernels.conv.problem import (
    Operands,
    Problem,
    Result,
    Weights,
    activate,
    next_history,
    stacked,
    stacked_kernel,
    widen,
)
from jaxvae.kernels.conv.triton.direct_kernel import convolve_pictures
from jaxvae.kernels.conv.triton.forms import RECTIFYING, DirectForm
from jaxvae.kernels.conv.triton.tiling import Transformed

Pictures = Float[Array, "picture height width channels"]
Filters = Float[Array, "bank row_taps column_taps in_channels out_channels"]

_ALIGNMENT = 8


def can_multiply(problem: Problem) -> bool:
    """Triton does not use the tensor cores of older cards."""
    return problem.is_half and problem.target.capability >= (8, 0)


def _fits(problem: Problem) -> bool:
    pixels, widest = math.prod(problem.out_positions[2:]), max(problem.in_channels, problem.out_channels)
    return can_multiply(problem) and problem.taps[0] * widest * pixels < 2**30


@dataclasses.dataclass(frozen=True)
class Generic:
    """For layers that take less time in a whole clip than a kernel of their own would take to compile.

    It also takes a narrow layer before a ReLU, where the pass that it spares outweighs cuDNN's quicker products.
    """

    problem: Problem
    rectifies: bool = False

    @staticmethod
    def suits(problem: Problem) -> bool:
        return problem.is_slight and _fits(problem)

    @staticmethod
    def spares_a_pass(problem: Problem) -> bool:
        is_narrow = max(problem.in_channels, problem.out_channels) <= RECTIFYING.block_channels
        return problem.rectifies and is_narrow and _fits(problem)

    def pack(self, weights: Weights) -> Weights:
        problem, kernel = self.problem, stacked_kernel(weights.kernel)
        if problem.upsample:
            kernel = upsampling.fold_kernel(kernel)
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[1:4], 4, -1), 3, 0)
        kernel = _aligned(_aligned(kernel.astype(problem.dtype)).swapaxes(3, 4)).swapaxes(3, 4)
        bias = jnp.zeros(problem.out_channels) if weights.bias is None else weights.bias
        return Weights(kernel, _aligned(bias.astype(jnp.float32)), weights.gain)

    def run(self, operands: Operands, packed: Weights) -> Result:
        problem, residual = self.problem, operands.residual
        x = activate(problem, operands.x, packed.gain)
        y = _convolve(
            problem.target,
            jax.lax.collapse(_aligned(stacked(problem, operands, x)), 0, 2),
            packed.kernel,
            (problem.padding[1][0], problem.padding[2][0]),
            problem.positions[2:],
            bias=packed.bias,
            residual=None if residual is None else jax.lax.collapse(_aligned(residual.astype(x.dtype)), 0, 2),
            upsample=problem.upsample,
            rectifies=self.rectifies,
        )
        raw = y[..., : problem.out_channels].reshape(*problem.out_positions, -1)
        return Result(raw, None, next_history(operands.history, x))


@dataclasses.dataclass(frozen=True)
class Rows:
    """The products of a video that Winograd has transformed along time and columns."""

    problem: Problem

    def pack(self, filters: jax.Array) -> Filters:
        return filters[:, :, None]

    def __call__(self, inputs: Transformed, filters: Filters) -> Transformed:
        size = self.problem.positions[2], inputs.shape[2]
        return _convolve(self.problem.target, inputs, filters, (self.problem.padding[1][0], 0), size, banked=True)


def _convolve(
    target: Target,
    x: Pictures,
    filters: Filters,
    border: tuple[int, int],
    size: tuple[int, ...],
    *,
    bias: jax.Array | None = None,
    residual: Pictures | None = None,
    upsample: bool = False,
    banked: bool = False,
    rectifies: bool = False,
) -> Pictures:
    """`size` is the result's, before upsampling. The banks are the four phases of that, or one for each picture."""
    # Tensor memory's sums pass through registers all at once, which four warps cannot hold.
    form = RECTIFYING if rectifies else DirectForm(warps=8 if target.capability[0] == 10 else 4)
    channels, factor = filters.shape[4], 2 if upsample else 1
    inputs: dict[str, Any] = {
        "x": x,
        "filters": filters,
        "bias": jnp.zeros(channels, jnp.float32) if bias is None else bias,
        "residual": jnp.zeros(1, x.dtype) if residual is None else residual,
        **dict(zip(("height", "width", "top", "left"), (*x.shape[1:3], *border), strict=True)),
        **dict(zip(("out_height", "out_width", "row_taps", "column_taps"), (*size, *filters.shape[1:3]), strict=True)),
        "octets": x.shape[3] // _ALIGNMENT,
        "out_octets": channels // _ALIGNMENT,
        "residual_octets": 0 if residual is None else channels // _ALIGNMENT,
        "banked": int(banked),
    }
    blocks = math.ceil(math.prod(size) / form.block_pixels) * math.ceil(channels / form.block_channels)
    outputs = {"out": jax.ShapeDtypeStruct((len(x), factor * size[0], factor * size[1], channels), x.dtype)}
    grid = blocks, len(x), factor**2
    return triton_launch.launch(convolve_pictures, target, grid, inputs, outputs, form=form)["out"]


def _aligned(x: jax.Array) -> jax.Array:
    return widen(x, x.shape[-1] + -x.shape[-1] % _ALIGNMENT)
