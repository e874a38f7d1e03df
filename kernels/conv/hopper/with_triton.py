"""What the Hopper back end takes from the Triton one, where that is installed."""

import dataclasses

import jax

from jaxvae.kernels.conv.hopper import methods
from jaxvae.kernels.conv.hopper.direct_kernel import Kernel
from jaxvae.kernels.conv.hopper.operands import origin_of
from jaxvae.kernels.conv.hopper.pipeline import Filters
from jaxvae.kernels.conv.hopper.tiles import MEMORY_BYTES_PER_CYCLE, Job, choose_tiles
from jaxvae.kernels.conv.problem import Method, Operands, Problem
from jaxvae.kernels.conv.triton.direct import Generic
from jaxvae.kernels.conv.triton.tiling import Tiling, Transformed, moved_bytes
from jaxvae.kernels.conv.triton.two_axes import Matrices, Multiplier, TwoAxes

_PRODUCTS_PER_CYCLE = 1700
"""That cuBLAS gets from a multiprocessor, of the 2048 at its peak."""
_WORTH_COMPILING = 0.9
"""Two axes bring kernels and larger filters, so they must take at most this share of the time."""


def plan(problem: Problem) -> Method:
    if Generic.suits(problem):
        return Generic(problem)
    method, tiling = methods.plan(problem), Tiling.of(problem)
    if tiling is None or problem.minor or not isinstance(method, methods.Direct | methods.Winograd):
        return method
    multiply, cycles = Rows.of(problem, tiling) if tiling.is_video else _matrices(problem, tiling)
    cycles += 3 * methods.LAUNCH_CYCLES + moved_bytes(problem, tiling) / MEMORY_BYTES_PER_CYCLE
    return TwoAxes(problem, tiling, multiply) if cycles < _WORTH_COMPILING * method.cycles else method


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
