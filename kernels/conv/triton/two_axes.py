"""Winograd over time and columns for videos, and over rows and columns for pictures, between two Triton passes.

What is left of a video's convolution is one of three rows for each product, and of a picture's a matrix product.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxvae.compilation import triton_launch
from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, Moments, Video
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, count_frames, next_history
from jaxvae.kernels.conv.triton import prologue
from jaxvae.kernels.conv.triton.tile_kernels import TileConfig, TileInputConfig, finish_tiles, transform_tiles

_PROGRAMS_PER_CORE = 64
_COLUMNS = 4
"""The columns of a tile."""
_MAX_ELEMENTS = 2**31
"""The limit on the transformed input and on the products, which the kernels index with 32 bits."""

Transformed = Float[Array, "product row tile channels"]


class WinogradTiles(NamedTuple):
    """A problem's result as (sample, line, row, column), in tiles of `m` lines and four columns."""

    samples: int
    length: int
    rows: int
    width: int
    m: int
    tile: winograd.Tile

    @classmethod
    def of(cls, problem: Problem) -> "WinogradTiles | None":
        """Returns the problem's tiles, or None where two axes do not apply, cost accuracy or pass 32 bits."""
        batch, frames, height, width = problem.positions
        # The larger tile rounds less than bfloat16 does, but would cost a float16 model two of its bits.
        most = 4 if problem.dtype == jnp.bfloat16 else 2
        if problem.upsample or problem.in_channels % 32 or problem.out_channels % 32:
            return None
        if m := winograd.frames_per_tile(problem):
            tiling = cls(batch, frames, height, width, min(m, most), (min(m, most), 0, _COLUMNS))
        elif problem.taps[0] == 1 and winograd.is_accurate(problem):
            tiling = cls(batch * frames, height, 1, width, most, (0, most, _COLUMNS))
        else:
            return None
        return tiling if tiling.positions * max(problem.in_channels, problem.out_channels) <= _MAX_ELEMENTS else None

    def is_large(self, problem: Problem) -> bool:
        """Returns whether the transformed input and the products pass 4 GiB, and so may set the peak of memory."""
        return self.positions * (problem.in_channels + problem.out_channels) > _MAX_ELEMENTS

    @property
    def is_video(self) -> bool:
        return self.tile[0] > 0

    @property
    def products(self) -> int:
        return (self.m + 2) * (_COLUMNS + 2)

    @property
    def along(self) -> int:
        return math.ceil(self.length / self.m)

    @property
    def across(self) -> int:
        return math.ceil(self.width / _COLUMNS)

    @property
    def tiles(self) -> int:
        """The tiles in one row, over all samples."""
        return self.samples * self.along * self.across

    @property
    def positions(self) -> int:
        """The positions of a transformed array."""
        return self.products * self.rows * self.tiles


def moved_bytes(problem: Problem, tiling: WinogradTiles) -> float:
    """Estimates the bytes moved by the two passes, and in making the filters, at four times the kernel's size."""
    positions, inputs, outputs = math.prod(problem.positions), problem.in_channels, problem.out_channels
    history = 4 * positions / tiling.length if tiling.is_video else 0
    joining = 2 * positions + history if problem.is_joined else 0
    measuring = positions if winograd.is_measured(problem) else 0
    # They are written and read. A video's rival reads half as many of its own, which is taken off.
    filters = (3 * 1.5 if tiling.is_video else 2) * tiling.products * inputs * outputs
    before = measuring + positions + history + joining + tiling.positions
    after = tiling.positions + 1.5 * positions
    return 2 * (before * inputs + after * outputs + filters)


class Multiplier(Protocol):
    """Convolves each product's rows with that product's filters."""

    def pack(self, filters: Float[Array, "product row_taps in_channels out_channels"]) -> PyTree: ...

    def __call__(self, inputs: Transformed, filters: PyTree) -> Transformed: ...


@dataclasses.dataclass(frozen=True)
class MatrixProducts:
    """Computes a picture's products, which have one row each, as a batched matrix product."""

    def pack(self, filters: jax.Array) -> jax.Array:
        return filters[:, 0]

    def __call__(self, inputs: Transformed, filters: jax.Array) -> Transformed:
        return (inputs[:, 0] @ filters)[:, None]


@dataclasses.dataclass(frozen=True)
class TwoAxes:
    problem: Problem
    tiling: WinogradTiles
    multiply: Multiplier

    def pack(self, weights: Weights) -> tuple[PyTree, winograd.Packed]:
        filters, packed = winograd.pack(self.problem, self.tiling.tile, weights)
        filters = filters.swapaxes(1, 2) if self.tiling.is_video else filters
        filters = filters.reshape(self.tiling.products, -1, *filters.shape[3:])
        return self.multiply.pack(filters), packed

    def run(self, operands: Operands, packed: tuple[PyTree, winograd.Packed]) -> Result:
        filters, weights = packed
        weights = winograd.for_operands(self.tiling.tile, weights, operands)
        if self.problem.is_joined:  # By the ordinary pass.
            (joined,), history = prologue.prepare(self.problem, operands, weights.gain)
            inputs = _transform(self.problem, self.tiling, TileInputConfig(self.tiling.m), {"x": joined}, weights)
        else:
            inputs, history = self._norm_and_transform(operands, weights)
        products = self.multiply(inputs, filters)
        raw, hints = _finish(self.problem, self.tiling, products, weights, operands.residual)
        return Result(raw, None, history, hints)

    def _norm_and_transform(self, operands: Operands, weights: winograd.Packed) -> tuple[Transformed, Video | None]:
        problem, x, history, source = self.problem, operands.x, operands.history, operands.hints.source
        config = TileInputConfig(self.tiling.m)
        arrays: dict[str, Any] = {"x": x, "history": history}
        if problem.norm is not None and not problem.normed:
            squares = operands.hints.squares
            squares = jnp.square(x.astype(jnp.float32)).sum(-1) if squares is None else squares.sum(-1)
            config = TileInputConfig(self.tiling.m, norms=True, silu=problem.norm.silu)
            arrays |= {"factors": problem.norm.inverse_rms_of(squares, x.shape[-1]), "scale": weights.gain}
        elif isinstance(source, Affine) and (source.modulation is None or self.tiling.is_video):
            config = TileInputConfig(self.tiling.m, modulated=source.modulation is not None, silu=source.silu)
            arrays |= {"x": source.raw, "scale": source.scale[:, 0, 0, 0], "shift": source.shift[:, 0, 0, 0]}
            if source.modulation is not None:
                arrays |= {"film_scale": source.modulation.scale, "film_shift": source.modulation.shift}
        inputs = _transform(problem, self.tiling, config, arrays, weights)
        if history is None:
            return inputs, None
        # Programs read their neighbours' columns, so the history is left to XLA. Made after the pass, it can take the
        # old one's place; and made before the products, it lets `x` go.
        kept = slice(-history.shape[1], None)
        last = x[:, kept]
        if config.norms:
            assert problem.norm is not None and weights.gain is not None
            inputs, x = lax.optimization_barrier((inputs, x))
            last = problem.norm(x[:, kept], weights.gain, arrays["factors"][:, kept])
        return lax.optimization_barrier((inputs, next_history(history, last)))


def _transform(
    problem: Problem, tiling: WinogradTiles, config: TileInputConfig, arrays: dict[str, Any], weights: winograd.Packed
) -> Transformed:
    """Launches the prologue on `arrays`, by the kernel's names. A scale or shift is for each sample, or for all."""
    x, history = arrays["x"], arrays.get("history")
    (batch, frames, height, width, channels), modulation = x.shape, arrays.get("film_scale")
    history_frames = count_frames(history)
    length, rows, front = (frames, height, history_frames) if tiling.is_video else (height, 1, problem.padding[1][0])
    slices, tiles_along = math.ceil(channels / config.block_channels), tiling.along
    # A walk starts by reading two lines that another has read, so it is as long as keeps the GPU full.
    walks = slices * tiling.across * rows * tiling.samples
    stretch = min(max(1, walks * tiles_along // (_PROGRAMS_PER_CORE * problem.target.cores)), tiles_along, 8)
    grid = slices * tiling.across, rows * math.ceil(tiles_along / stretch), tiling.samples

    def per_sample(vector: jax.Array | None, default: float) -> jax.Array:
        vector = jnp.asarray(default if vector is None else vector, jnp.float32)
        return jnp.repeat(jnp.broadcast_to(vector, (batch, channels)), tiling.samples // batch, 0)

    inputs = arrays | {
        "history": jnp.zeros(1, x.dtype) if history is None else history,
        "range_scale": weights.input_scale,
        "scale": per_sample(arrays.get("scale"), 1),
        "shift": per_sample(arrays.get("shift"), 0),
        **{"length": length, "rows": rows, "width": width, "vectors": channels // config.vector},
        "film_rows": 0 if modulation is None else modulation.shape[2],
        "film_width": 0 if modulation is None else modulation.shape[3],
        **{"history_frames": history_frames, "front": front, "left": problem.padding[2][0]},
        **{"tiles": tiling.along, "across": tiling.across, "stretch": stretch},
    }
    out = jax.ShapeDtypeStruct((tiling.products, rows, tiling.tiles, channels), jnp.float16)
    return triton_launch.launch(transform_tiles, problem.target, grid, inputs, {"out": out}, config=config)["out"]


def _finish(
    problem: Problem, tiling: WinogradTiles, products: Transformed, weights: winograd.Packed, residual: Video | None
) -> tuple[Video, FusionHints]:
    """Launches the epilogue, and returns the result with the fusion hints that the next norm needs."""
    config, channels = TileConfig(tiling.m), problem.out_channels
    slices, tiles = math.ceil(channels / config.block_channels), tiling.rows * tiling.tiles // tiling.samples
    # A program's moments take as much room as six pixels, so it covers many, as long as the GPU stays full.
    share = slices * tiles * tiling.samples // (_PROGRAMS_PER_CORE * problem.target.cores)
    count = min(max(2, share), 16 if problem.needs_moments else 2)
    groups, batch = math.ceil(tiles / count), problem.positions[0]
    inputs: dict[str, Any] = {
        **{"products": products, "product_scale": weights.output_scale, "product_bias": weights.bias},
        "residual": jnp.zeros(1, problem.dtype) if residual is None else residual.astype(problem.dtype),
        **{"length": tiling.length, "rows": tiling.rows, "width": tiling.width, "vectors": channels // config.vector},
        **{"tiles": tiling.along, "across": tiling.across, "count": count, "adds": int(residual is not None)},
        **{"needs_moments": int(problem.needs_moments), "sums_squares": int(problem.next_norm is not None)},
    }
    partial = jax.ShapeDtypeStruct((batch, tiling.samples // batch, groups, 1, channels), jnp.float32)
    squares = jax.ShapeDtypeStruct((*problem.positions, slices), jnp.float32)
    outputs = {
        "out": jax.ShapeDtypeStruct((*problem.positions, channels), problem.dtype),
        **dict.fromkeys(Moments._fields, partial if problem.needs_moments else None),
        "position_squares": None if problem.next_norm is None else squares,
    }
    grid = slices * groups, tiling.samples
    results = triton_launch.launch(finish_tiles, problem.target, grid, inputs, outputs, config=config)
    moments = Moments(*(results[name] for name in Moments._fields)).merged_at_once() if problem.needs_moments else None
    return results["out"], FusionHints(moments=moments, squares=results.get("position_squares"))
