"""The parts of Winograd's minimal filtering that all back ends share.

F(m, 3) gets m output frames of a 3-tap convolution from m + 2 two-dimensional convolutions in place of 3m::

    outputs = A · [conv2d(v, u) for v, u in zip(B · frames, G · taps)]

Applied along rows and along columns, it leaves a picture's 3x3 convolution nothing but matrix products.

Half-precision models do this with float16 operands, since bfloat16 has too few bits for the cancellations.
`pack` scales both operands by powers of two so that no intermediate value can overflow.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvae.kernels.conv.fusion_hints import lengths
from jaxvae.kernels.conv.problem import Operands, Problem, Weights, finish
from jaxvae.kernels.float16 import power_of_two

# Interpolation points, beside infinity. These for F(4, 3) amplify rounding less than the customary ±1, ±2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 2 / 3, -2 / 3, 1.5, -1.5)}

# Bounds on the L2 norm of one transformed position, and on the sum over taps of a transformed filter's L2 norms.
# By Cauchy-Schwarz their product, 2**15, bounds every product, and float16 reaches almost 2**16.
_INPUT_BOUND, _FILTER_BOUND = 2.0**8, 2.0**7

_MEASURED_CHANNELS = 256
"""From this width on, Winograd is worth a pass to measure an input that no norm has bounded."""

Tile = tuple[int, int, int]
"""The m along time, height and width; 0 where the convolution stays direct."""


class Transforms(NamedTuple):
    """The matrices B, (m + 2, m + 2); G, (m + 2, 3); and A, (m, m + 2)."""

    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray


class Packed(NamedTuple):
    """A layer's weights apart from its filters, which each back end lays out in its own way."""

    input_scale: Float[Array, ""]
    output_scale: Float[Array, " out_channels"]
    """The factor that undoes the scaling of both operands."""
    bias: Float[Array, " out_channels"]
    gain: Float[Array, " in_channels"] | None


@functools.cache
def transforms(m: int) -> Transforms:
    """Builds the matrices by the transposed Toom-Cook method: evaluate at the points, multiply, and interpolate."""

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[m], terms, increasing=True), np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluate(m + 2)).T
    inputs[np.abs(inputs) < 1e-12] = 0
    size = np.abs(inputs).max(1, keepdims=True)
    return Transforms(inputs / size, evaluate(3) * size, evaluate(m).T)


def frames_per_tile(problem: Problem) -> int | None:
    """Returns the m that needs the fewest products, or None where Winograd does not apply or would cost accuracy."""
    frames = problem.positions[1]
    if problem.taps[0] != 3 or not problem.is_dense or problem.upsample or problem.padding[0] != (0, 0) or frames < 2:
        return None
    return min((2, 4), key=lambda m: math.ceil(frames / m) * (m + 2)) if is_accurate(problem) else None


def is_accurate(problem: Problem) -> bool:
    """Returns whether Winograd is accurate enough: in float32 on a CPU, or in half precision on a GPU.

    Half precision needs the default `precision` and the input's range, which an RMS norm's gain gives. Without one, the
    range comes from a fusion hint or is measured, and a layer of over 2**30 elements stays direct: it may span a whole
    clip, whose peak of memory the transforms would raise.
    """
    if not problem.is_half:
        # Accelerators round float32 operands to fewer bits by default, and the transforms would amplify that.
        return problem.target.platform == "cpu"
    is_wide = problem.is_dense_3x3 and min(problem.in_channels, problem.out_channels) >= _MEASURED_CHANNELS
    is_modest = math.prod(problem.positions) * max(problem.in_channels, problem.out_channels) <= 2**30
    has_range = problem.norm is not None or ((problem.bounded or is_wide) and is_modest)
    # Only a GPU multiplies float16 at full speed.
    return has_range and problem.target.platform == "gpu" and problem.precision is None


def is_measured(problem: Problem) -> bool:
    """Returns whether finding the input's range takes a pass over it."""
    return problem.is_half and problem.norm is None and not problem.bounded


def combine(matrix: np.ndarray, frames: Sequence[jax.Array]) -> list[jax.Array]:
    """Computes `matrix · frames`, skipping zeros and ones."""
    return [
        functools.reduce(operator.add, (x if c == 1 else x * float(c) for c, x in zip(row, frames, strict=True) if c))
        for row in matrix
    ]


def pack(problem: Problem, tile: Tile, weights: Weights) -> tuple[Float[Array, "t h w inputs outputs"], Packed]:
    """Returns the filters, with m + 2 in place of the 3 taps along each transformed axis, and the other weights."""
    wide = jnp.promote_types(problem.dtype, jnp.float32)
    filters = weights.kernel.astype(wide)
    input_scale, filter_scale = jnp.ones((), wide), jnp.ones(problem.out_channels, wide)
    if problem.is_half:
        if weights.gain is not None:
            input_scale = _input_scale(tile, math.sqrt(problem.in_channels) * jnp.abs(weights.gain.astype(wide)).max())
        growth = math.prod(
            float(np.linalg.norm(transforms(m).filters, axis=1).max()) if m else math.sqrt(taps)
            for m, taps in zip(tile, filters.shape, strict=False)
        )
        filter_scale = power_of_two(_FILTER_BOUND, growth * jnp.sqrt(jnp.square(filters).sum((0, 1, 2, 3))))
        filters = filters * filter_scale.reshape(1, 1, 1, 1, -1)
    for axis, m in enumerate(tile):
        if m:
            mixing = jnp.expand_dims(transforms(m).filters.astype(wide).T, [d + 1 for d in range(5) if d != axis])
            filters = functools.reduce(operator.add, map(operator.mul, mixing, jnp.split(filters, 3, axis)))
    bias = jnp.zeros(problem.out_channels, wide) if weights.bias is None else weights.bias.astype(wide)
    gain = None if weights.gain is None else weights.gain.astype(wide)
    filters = filters.astype(jnp.float16 if problem.is_half else problem.dtype)
    return filters, Packed(input_scale, 1 / (input_scale * filter_scale), bias, gain)


def for_operands(tile: Tile, packed: Packed, operands: Operands) -> Packed:
    """Sets the input's scale where no gain bounds it, by measuring whatever the fusion hints do not bound."""
    if packed.gain is not None or operands.x.dtype.itemsize != 2:
        return packed
    hints = operands.hints
    x, *others = operands[:4] if hints.interior is None else (hints.interior.x, hints.interior.history)
    bounds = [lengths(x) if hints.bound is None else hints.bound, *(lengths(y) for y in others if y is not None)]
    # One sample's infinities must not take the others' digits.
    largest = [jnp.where(jnp.isfinite(bound), bound, 0).max() for bound in bounds]
    scale = _input_scale(tile, jnp.stack(largest).max())
    return packed._replace(input_scale=scale, output_scale=packed.output_scale / scale)


def _input_scale(tile: Tile, length: jax.Array) -> jax.Array:
    """Returns the scale for inputs whose positions have at most this L2 norm."""
    growth = math.prod(float(np.abs(transforms(m).inputs).sum(1).max()) for m in tile if m)
    return power_of_two(_INPUT_BOUND, growth * length)


def cotangent_scale(m: int, length: jax.Array) -> jax.Array:
    """Returns the scale for the backward pass, whose input is mixed by Aᵀ and may be as small as a loss makes it."""
    growth = float(np.abs(transforms(m).outputs).sum(0).max())
    return power_of_two(_INPUT_BOUND, growth * length, least=2.0**-90)


def transform_inputs(frames: jax.Array, m: int, scale: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """Turns frames (batch, 2 + time, ...) into m + 2 arrays (batch, tiles, ...)."""
    tiles = math.ceil((frames.shape[1] - 2) / m)
    frames = jnp.pad(frames, [(0, 0), (0, tiles * m + 2 - frames.shape[1])] + [(0, 0)] * 3)
    taps = [jax.lax.slice_in_dim(frames, i, i + (tiles - 1) * m + 1, m, axis=1) for i in range(m + 2)]
    mixed = combine(transforms(m).inputs, [tap.astype(scale.dtype) for tap in taps])
    return [(v * scale).astype(dtype) for v in mixed]


def transform_outputs(
    products: Sequence[jax.Array], frames: int, weights: Packed, residual: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """Turns m + 2 arrays (batch, tiles, ...) into (batch, frames, ...), and adds bias and residual."""
    m, scale = len(products) - 2, weights.output_scale.reshape(1, 1, 1, 1, -1)
    outputs = combine(transforms(m).outputs, [p.astype(scale.dtype) for p in products])
    if residual is not None:
        residual = jnp.pad(residual, [(0, 0), (0, -frames % m)] + [(0, 0)] * 3)
    # Each frame is finished before they are interleaved, or XLA would write them all in float32 first.
    skips = [None if residual is None else jax.lax.slice_in_dim(residual, i, None, m, axis=1) for i in range(m)]
    y = jnp.stack([finish(y * scale, weights.bias, skip, dtype) for y, skip in zip(outputs, skips, strict=True)], 2)
    return y.reshape(y.shape[0], -1, *y.shape[3:])[:, :frames]
