"""The Hopper back end's methods that also use Triton's kernels, where Triton is installed."""

import dataclasses
import math

import jax
from jaxtyping import PyTree

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.conv.hopper import methods
from jaxvae.kernels.conv.hopper.along_time import HopperWinograd
from jaxvae.kernels.conv.hopper.direct_kernel import DirectKernel
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import LAUNCH_CYCLES, MEMORY_BYTES_PER_CYCLE, ConvShape, choose_tiles
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.conv.triton import epilogue, prologue
from jaxvae.kernels.conv.triton.direct import ImplicitGemm
from jaxvae.kernels.conv.triton.two_axes import (
    MatrixProducts,
    Multiplier,
    Transformed,
    TwoAxes,
    WinogradTiles,
    moved_bytes,
)

_PRODUCTS_PER_CYCLE = 1700
"""The multiplications that cuBLAS gets from a multiprocessor, of the 2048 at its peak."""
_WORTH_COMPILING = 0.93
"""Winograd over two axes adds kernels and larger filters, so it must take at most this share of its rival's time."""
_WORTH_THE_MEMORY = 0.75
"""The share for a video whose transformed arrays are large. A picture's rival has none, and is then always kept."""
_WORTH_KEEPING = 0.67
"""The share for a picture that is smaller than those filters, which then make up much of a call's memory."""


def plan(problem: Problem) -> Method:
    if ImplicitGemm.suits(problem):
        return ImplicitGemm(problem)
    joins = problem.has_interior and problem.in_channels % 8 == 0
    method = methods.plan(dataclasses.replace(problem, halos=(0, 0)) if joins else problem)
    if two_axes := _two_axes(problem, method):
        return two_axes
    method = WithPrologue(problem, method) if joins else method
    return WithMoments(problem, method) if problem.needs_moments and problem.out_channels % 8 == 0 else method


def _two_axes(problem: Problem, rival: Method) -> TwoAxes | None:
    tiling = WinogradTiles.of(problem)
    if tiling is None or problem.minor or not isinstance(rival, methods.HopperDirect | HopperWinograd):
        return None
    multiply, cycles = HopperRows.of(problem, tiling) if tiling.is_video else _matrices(problem, tiling)
    cycles += 3 * LAUNCH_CYCLES + moved_bytes(problem, tiling) / MEMORY_BYTES_PER_CYCLE
    measuring = 2 * math.prod(problem.positions) * problem.out_channels if problem.needs_moments else 0
    to_beat = _share(problem, tiling) * (rival.cycles + measuring / MEMORY_BYTES_PER_CYCLE)
    return TwoAxes(problem, tiling, multiply) if cycles < to_beat else None


def _share(problem: Problem, tiling: WinogradTiles) -> float:
    if tiling.is_large(problem):
        return _WORTH_THE_MEMORY if tiling.is_video else 0
    filters_outweigh = not tiling.is_video and tiling.products * problem.out_channels > math.prod(problem.positions)
    return _WORTH_KEEPING if filters_outweigh else _WORTH_COMPILING


@dataclasses.dataclass(frozen=True)
class WithPrologue:
    """Makes the whole picture from its interior in one pass, for a method that was planned without halos."""

    problem: Problem
    method: Method

    def pack(self, weights: Weights) -> tuple[PyTree, jax.Array | None]:
        return self.method.pack(weights), weights.gain

    def run(self, operands: Operands, packed: tuple[PyTree, jax.Array | None]) -> Result:
        method, (inner, gain) = self.method, packed
        if not isinstance(method, HopperWinograd):
            (picture,), history = prologue.prepare(self.problem, operands, gain)
            return method.run(Operands(picture, residual=operands.residual), inner)._replace(history=history)
        weights = winograd.for_operands((method.m, 0, 0), inner[1], operands)
        (mixed,), history = prologue.prepare(
            self.problem, operands, gain, m=method.m, interleaves=True, range_scale=weights.input_scale
        )
        return Result(method.multiply(Operands(mixed), inner[0], weights, operands.residual), None, history)


@dataclasses.dataclass(frozen=True)
class WithMoments:
    """Computes the next group norm's moments at the speed of memory, which XLA's reduction does not reach."""

    problem: Problem
    method: Method

    def pack(self, weights: Weights) -> PyTree:
        return self.method.pack(weights)

    def run(self, operands: Operands, packed: PyTree) -> Result:
        result = self.method.run(operands, packed)
        assert result.raw is not None
        return result._replace(hints=FusionHints(moments=epilogue.measure(self.problem.target, result.raw)))


@dataclasses.dataclass(frozen=True)
class HopperRows:
    """Computes a video's products for Winograd over two axes, as frames of one sample for the direct kernel."""

    kernel: DirectKernel

    @classmethod
    def of(cls, problem: Problem, tiling: WinogradTiles) -> tuple[Multiplier, float]:
        positions, widths = (1, tiling.products, tiling.rows, tiling.tiles), (problem.in_channels, problem.out_channels)
        conv = ConvShape(positions, (1, 3, 1), *widths, problem.target.cores, banks=tiling.products)
        tiles, cycles = choose_tiles(conv, False)
        return cls(DirectKernel(conv, tiles, (problem.origin[0], 0))), max(cycles, _memory_cycles(problem, tiling))

    def pack(self, filters: jax.Array) -> Filters:
        return self.kernel.pack(filters[:, None, :, None])

    def __call__(self, inputs: Transformed, filters: Filters) -> Transformed:
        products, _ = self.kernel(Operands(inputs[None]), filters)
        assert products is not None
        return products[0]


def _matrices(problem: Problem, tiling: WinogradTiles) -> tuple[Multiplier, float]:
    products = tiling.positions * problem.in_channels * problem.out_channels
    return MatrixProducts(), max(
        products / (_PRODUCTS_PER_CYCLE * problem.target.cores), _memory_cycles(problem, tiling)
    )


def _memory_cycles(problem: Problem, tiling: WinogradTiles) -> float:
    return 2 * tiling.positions * (problem.in_channels + problem.out_channels) / MEMORY_BYTES_PER_CYCLE
