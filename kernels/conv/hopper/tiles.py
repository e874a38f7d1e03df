"""Tile sizes for the Hopper convolution, chosen by a model of where its time goes."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxvae.kernels.conv.problem import Problem

# An H100 multiprocessor, per clock cycle.
_L2_BYTES_PER_CYCLE = 32
_EPILOGUE_CYCLES_PER_REGISTER = 12
_SHARED_MEMORY = 227 * 1024 - 4 * 1024  # less barriers, alignment and the compiler's scratch
_ACCUMULATOR_REGISTERS = 192  # of the 232 that each thread of the two multiplying warpgroups gets
LAUNCH_CYCLES = 8000
MEMORY_BYTES_PER_CYCLE = 1700
"""The bandwidth of the whole GPU, at the clock that it holds under load."""


@dataclasses.dataclass(frozen=True)
class ConvShape:
    """A dense convolution with stride 1, as the kernel sees it."""

    positions: tuple[int, int, int, int]
    taps: tuple[int, int, int]
    in_channels: int
    out_channels: int
    """The output channels, padded to a multiple of 16."""
    cores: int
    phases: int = 1
    """The phases along each side: 2 for folded upsampling, whose four kernels write interleaved outputs."""
    banks: int = 1
    """The number of filter banks. Frame t uses bank t % banks, which puts Winograd's products in one launch."""
    combines: bool = False
    """Whether one tile takes all the banks, and combines their products into frames."""
    halos: bool = False
    float32: bool = False
    """Whether the result is float32, and the operands have been scaled into float16."""

    @classmethod
    def of(cls, problem: Problem) -> "ConvShape":
        """Restates a problem, with its channels padded to the multiples that the kernel needs."""
        inputs, outputs = problem.in_channels, problem.out_channels
        inputs += -inputs % 8
        outputs += -outputs % (16 if outputs <= 256 else 32)  # A tile can span up to 256.
        shape = problem.positions, problem.taps, inputs, outputs, problem.target.cores
        return cls(*shape, halos=problem.halos == (1, 1), float32=not problem.is_half)

    @property
    def depth(self) -> int:
        """The input channels in one load, whose bytes are the width of the swizzle."""
        return 16 if self.in_channels <= 16 else 32

    @property
    def patches(self) -> int:
        """The patches in one convolution of a tile: one for each time tap and slice of channels."""
        return self.taps[0] * math.ceil(self.in_channels / self.depth)

    @property
    def convolutions(self) -> int:
        """The convolutions in one tile."""
        return self.banks if self.combines else 1


class TileShape(NamedTuple):
    rows: int
    columns: int
    channels: int
    patch_slots: int = 0
    filter_slots: int = 0

    def store_channels(self, conv: ConvShape) -> int:
        """Returns the channels that go out through shared memory at a time."""
        return next(n for n in ((32, 16) if conv.float32 else (96, 64, 32, 48, 16)) if self.channels % n == 0)

    def patch(self, conv: ConvShape) -> tuple[int, int]:
        """Returns the rows and columns of the tile with its border. TMA needs each row to start on 128 bytes."""
        columns = self.columns + conv.taps[2] - 1
        return self.rows + 2, columns + -columns % (64 // conv.depth)

    def counts(self, conv: ConvShape) -> tuple[int, ...]:
        """Returns the number of tiles along batch, time, height, width, phase and channels."""
        batch, frames, height, width = conv.positions
        across = math.ceil(height / self.rows), math.ceil(width / self.columns)
        return batch, frames // conv.convolutions, *across, conv.phases**2, conv.out_channels // self.channels


@functools.lru_cache(maxsize=1024)
def choose_tiles(conv: ConvShape, norm_follows: bool) -> tuple[TileShape, float]:
    """Returns the best tiles and their cycles. A following norm costs a pass unless a tile spans all channels."""
    norm_pass = 4 * math.prod(conv.positions) * conv.phases**2 * conv.out_channels / MEMORY_BYTES_PER_CYCLE

    def cost(tiles: TileShape) -> float:
        return _cycles(conv, tiles) + (norm_pass if norm_follows and tiles.channels < conv.out_channels else 0)

    best = min(_candidates(conv), key=cost)
    return best, cost(best)


def _candidates(conv: ConvShape) -> Iterator[TileShape]:
    step = math.gcd(conv.out_channels, 32)
    for channels in range(step, 257, step):
        for pixels in (512, 384, 256, 128):
            sums = pixels * channels * (2 if conv.combines else 1)
            if conv.out_channels % channels or sums > 256 * _ACCUMULATOR_REGISTERS:
                continue
            for columns in (16, 8):
                yield from _with_rings(conv, TileShape(pixels // columns, columns, channels))


def _with_rings(conv: ConvShape, tiles: TileShape) -> list[TileShape]:
    """Returns `tiles` with the deepest ring buffers that fit, if any are deep enough to keep the consumers busy."""
    patch, filters = _load_bytes(conv, tiles)
    staging = 2 * tiles.rows * tiles.columns * tiles.channels if conv.combines else 4 * 64 * tiles.store_channels(conv)
    for filter_slots in 6, 5, 4, 3:
        room = _SHARED_MEMORY - (4 if conv.float32 else 2) * staging - 16 * tiles.channels - filter_slots * filters
        # Ideally the patches that the filters in flight belong to, and the one that is being read.
        patch_slots = min(room // patch, 1 + math.ceil(filter_slots / conv.taps[2]))
        if patch_slots >= max(2, filter_slots / (conv.taps[2] + 1) + 0.5):
            return [tiles._replace(patch_slots=patch_slots, filter_slots=filter_slots)]
    return []


def _load_bytes(conv: ConvShape, tiles: TileShape) -> tuple[int, int]:
    """Returns the bytes of a patch, and of one column of filters."""
    return math.prod(tiles.patch(conv)) * conv.depth * 2, conv.taps[1] * tiles.channels * conv.depth * 2


def _cycles(conv: ConvShape, tiles: TileShape) -> float:
    pixels, n = tiles.rows * tiles.columns, tiles.channels
    # One 64 x n x 16 instruction takes n / 2 cycles, unless reading its operands from shared memory takes longer.
    multiply = conv.taps[1] * conv.taps[2] * pixels // 64 * conv.depth // 16 * max(n / 2, 20 + n / 4)
    patch, filters = _load_bytes(conv, tiles)
    load = (patch + conv.taps[2] * filters) / _L2_BYTES_PER_CYCLE
    # The GPU runs at its power limit, so loads cost time even when they hide behind the arithmetic.
    convolution = conv.patches * (max(multiply, load) + 0.2 * load) + pixels * n / 256 * _EPILOGUE_CYCLES_PER_REGISTER
    tile = conv.convolutions * (convolution + 500)
    return math.ceil(math.prod(tiles.counts(conv)) / conv.cores) * tile


def pass_cycles(problem: Problem, frames: float, channels: int) -> float:
    """Estimates the cycles of a launch that reads and writes so many frames in all."""
    batch, _, height, width = problem.positions
    return LAUNCH_CYCLES + 2 * batch * frames * height * width * channels / MEMORY_BYTES_PER_CYCLE
