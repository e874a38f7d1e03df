"""What the Hopper back end takes from the Triton one, where that is installed."""

import dataclasses
import math

import jax
from jaxtyping import PyTree

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.conv.hopper import methods
from jaxvae.kernels.conv.hopper.direct_kernel import Kernel
from jaxvae.kernels.conv.hopper.operands import origin_of
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import MEMORY_BYTES_PER_CYCLE, Job, choose_tiles
from jaxvae.kernels.conv.problem import Method, Operands, Problem, Result, Weights
from jaxvae.kernels.conv.triton import passes
from jaxvae.kernels.conv.triton.direct import Generic
from jaxvae.kernels.conv.triton.tiling import Tiling, Transformed, moved_bytes
from jaxvae.kernels.conv.triton.two_axes import Matrices, Multiplier, TwoAxes

_PRODUCTS_PER_CYCLE = 1700
"""That cuBLAS gets from a multiprocessor, of the 2048 at its peak."""
_WORTH_COMPILING = 0.93
"""Two axes bring kernels and larger filters, so they must take at most this share of the time."""
_WORTH_KEEPING = 0.67
"""The same, for a picture that is smaller than those filters, which then make much of a call's memory."""


def plan(problem: Problem) -> Method:
    if Generic.suits(problem):
        return Generic(problem)
    joins = problem.has_interior and problem.in_channels % 8 == 0
    method = methods.plan(dataclasses.replace(problem, halos=(0, 0)) if joins else problem)
    if two_axes := _two_axes(problem, method):
        return two_axes
    method = Joined(problem, method) if joins else method
    return Measured(problem, method) if problem.measures and problem.out_channels % 8 == 0 else method


def _two_axes(problem: Problem, rival: Method) -> TwoAxes | None:
    tiling = Tiling.of(problem)
    if tiling is None or problem.minor or not isinstance(rival, methods.Direct | methods.Winograd):
        return None
    multiply, cycles = Rows.of(problem, tiling) if tiling.is_video else _matrices(problem, tiling)
    cycles += 3 * methods.LAUNCH_CYCLES + moved_bytes(problem, tiling) / MEMORY_BYTES_PER_CYCLE
    measuring = 2 * math.prod(problem.positions) * problem.out_channels if problem.measures else 0
    filters_outweigh = not tiling.is_video and tiling.products * problem.out_channels > math.prod(problem.positions)
    share = _WORTH_KEEPING if filters_outweigh else _WORTH_COMPILING
    to_beat = share * (rival.cycles + measuring / MEMORY_BYTES_PER_CYCLE)
    return TwoAxes(problem, tiling, multiply) if cycles < to_beat else None


@dataclasses.dataclass(frozen=True)
class Joined:
    """One pass makes the whole picture from its interior, for a method that was planned without halos."""

    problem: Problem
    method: Method

    def pack(self, weights: Weights) -> tuple[PyTree, jax.Array | None]:
        return self.method.pack(weights), weights.gain

    def run(self, operands: Operands, packed: tuple[PyTree, jax.Array | None]) -> Result:
        method, (own, gain) = self.method, packed
        if not isinstance(method, methods.Winograd):
            (picture,), history = passes.prepare(self.problem, operands, gain)
            return method.run(Operands(picture, residual=operands.residual), own)._replace(history=history)
        weights = winograd.for_operands((method.m, 0, 0), own[1], operands)
        (mixed,), history = passes.prepare(
            self.problem, operands, gain, m=method.m, interleaves=True, range_scale=weights.input_scale
        )
        return Result(method.multiply(Operands(mixed), own[0], weights, operands.residual), None, history)


@dataclasses.dataclass(frozen=True)
class Measured:
    """Takes the next group norm's moments at the speed of memory, which XLA's reduction does not reach."""

    problem: Problem
    method: Method

    def pack(self, weights: Weights) -> PyTree:
        return self.method.pack(weights)

    def run(self, operands: Operands, packed: PyTree) -> Result:
        result = self.method.run(operands, packed)
        assert result.raw is not None
        return result._replace(hints=FusionHints(moments=passes.measure(self.problem.target, result.raw)))


@dataclasses.dataclass(frozen=True)
class Rows:
    """A video's products, as frames of one sample for the direct kernel."""

    kernel: Kernel

    @classmethod
    def of(cls, problem: Problem, tiling: Tiling) -> tuple[Multiplier, float]:
        positions, widths = (1, tiling.products, tiling.rows, tiling.tiles), (problem.in_channels, problem.out_channels)
        job = Job(positions, (1, 3, 1), *widths, problem.target.cores, banks=tiling.products)
        tiles, cycles = choose_tiles(job, False)
        return cls(Kernel(job, tiles, (origin_of(problem)[0], 0))), max(cycles, _memory_cycles(problem, tiling))

    def pack(self, filters: jax.Array) -> Filters:
        return self.kernel.pack(filters[:, None, :, None])

    def __call__(self, inputs: Transformed, filters: Filters) -> Transformed:
        products, _ = self.kernel(Operands(inputs[None]), filters)
        assert products is not None
        return products[0]


def _matrices(problem: Problem, tiling: Tiling) -> tuple[Multiplier, float]:
    products = tiling.positions * problem.in_channels * problem.out_channels
    return Matrices(), max(products / (_PRODUCTS_PER_CYCLE * problem.target.cores), _memory_cycles(problem, tiling))


def _memory_cycles(problem: Problem, tiling: Tiling) -> float:
    return 2 * tiling.positions * (problem.in_channels + problem.out_channels) / MEMORY_BYTES_PER_CYCLE
