"""Tile sizes for the Hopper convolution, chosen by a model of where its time goes."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

# An H100 multiprocessor, per clock cycle.
_L2_BYTES_PER_CYCLE = 32
_EPILOGUE_CYCLES_PER_REGISTER = 12
_SHARED_MEMORY = 227 * 1024 - 4 * 1024  # less barriers, alignment and the compiler's scratch
_ACCUMULATOR_REGISTERS = 192  # of the 232 that each thread of the two multiplying warpgroups gets
MEMORY_BYTES_PER_CYCLE = 1700
"""Of the whole card, at the clock that it holds under load."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A dense convolution with stride 1, as the kernel sees it."""

    positions: tuple[int, int, int, int]
    taps: tuple[int, int, int]
    in_channels: int
    out_channels: int
    """A multiple of 16."""
    cores: int
    phases: int = 1
    """Per side: 2 for folded upsampling, whose four kernels write interleaved outputs."""
    banks: int = 1
    """Frame t uses the filters of bank t % banks: Winograd's products in one launch."""
    combines: bool = False
    """One tile takes all the banks, and combines their products into frames."""
    halos: bool = False

    @property
    def depth(self) -> int:
        """Input channels per load. Its bytes are the width of the swizzle."""
        return 16 if self.in_channels <= 16 else 32

    @property
    def patches(self) -> int:
        """Per convolution of a tile: one for each time tap and slice of channels."""
        return self.taps[0] * math.ceil(self.in_channels / self.depth)

    @property
    def convolutions(self) -> int:
        """Per tile."""
        return self.banks if self.combines else 1


class Tiles(NamedTuple):
    rows: int
    columns: int
    channels: int
    patch_slots: int = 0
    filter_slots: int = 0

    @property
    def store_channels(self) -> int:
        """Channels that go out through shared memory at a time."""
        return next(n for n in (96, 64, 32, 48, 16) if self.channels % n == 0)

    def patch(self, job: Job) -> tuple[int, int]:
        """Rows and columns of the tile with its border. The copy engine needs each row to start on 128 bytes."""
        columns = self.columns + job.taps[2] - 1
        return self.rows + 2, columns + -columns % (64 // job.depth)

    def counts(self, job: Job) -> tuple[int, ...]:
        """Tiles along batch, time, height, width, phase and channels."""
        batch, frames, height, width = job.positions
        across = math.ceil(height / self.rows), math.ceil(width / self.columns)
        return batch, frames // job.convolutions, *across, job.phases**2, job.out_channels // self.channels


@functools.lru_cache(maxsize=1024)
def choose_tiles(job: Job, norm_follows: bool) -> tuple[Tiles, float]:
    """The best tiles and their estimated cycles. A following norm costs a pass unless a tile spans all channels."""
    norm_pass = 4 * math.prod(job.positions) * job.phases**2 * job.out_channels / MEMORY_BYTES_PER_CYCLE

    def cost(tiles: Tiles) -> float:
        return _cycles(job, tiles) + (norm_pass if norm_follows and tiles.channels < job.out_channels else 0)

    best = min(_candidates(job), key=cost)
    return best, cost(best)


def _candidates(job: Job) -> Iterator[Tiles]:
    step = math.gcd(job.out_channels, 32)
    for channels in range(step, 257, step):
        for pixels in (512, 384, 256, 128):
            sums = pixels * channels * (2 if job.combines else 1)
            if job.out_channels % channels or sums > 256 * _ACCUMULATOR_REGISTERS:
                continue
            for columns in (16, 8):
                yield from _with_rings(job, Tiles(pixels // columns, columns, channels))


def _with_rings(job: Job, tiles: Tiles) -> list[Tiles]:
    """`tiles` with the deepest rings that fit, if any keep the multipliers fed."""
    patch, filters = _load_bytes(job, tiles)
    staging = 2 * tiles.rows * tiles.columns * tiles.channels if job.combines else 4 * 64 * tiles.store_channels
    for filter_slots in 6, 5, 4, 3:
        room = _SHARED_MEMORY - 2 * staging - 16 * tiles.channels - filter_slots * filters
        # Ideally the patches that the filters in flight belong to, and the one that is being read.
        patch_slots = min(room // patch, 1 + math.ceil(filter_slots / job.taps[2]))
        if patch_slots >= max(2, filter_slots / (job.taps[2] + 1) + 0.5):
            return [tiles._replace(patch_slots=patch_slots, filter_slots=filter_slots)]
    return []


def _load_bytes(job: Job, tiles: Tiles) -> tuple[int, int]:
    """Of a patch, and of one column of filters."""
    return math.prod(tiles.patch(job)) * job.depth * 2, job.taps[1] * tiles.channels * job.depth * 2


def _cycles(job: Job, tiles: Tiles) -> float:
    pixels, n = tiles.rows * tiles.columns, tiles.channels
    # One 64 x n x 16 instruction takes n / 2 cycles, unless reading its operands from shared memory takes longer.
    multiply = job.taps[1] * job.taps[2] * pixels // 64 * job.depth // 16 * max(n / 2, 20 + n / 4)
    patch, filters = _load_bytes(job, tiles)
    load = (patch + job.taps[2] * filters) / _L2_BYTES_PER_CYCLE
    # The card runs at its power limit, so loads cost time even when they hide behind the arithmetic.
    convolution = job.patches * (max(multiply, load) + 0.2 * load) + pixels * n / 256 * _EPILOGUE_CYCLES_PER_REGISTER
    tile = job.convolutions * (convolution + 500)
    return math.ceil(math.prod(tiles.counts(job)) / job.cores) * tile
