"""How Winograd over two axes cuts a convolution into tiles."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.kernels.conv import winograd
from jaxvae.kernels.conv.problem import Problem

_COLUMNS = 4
"""Of a tile."""
_MAX_ELEMENTS = 2**31
"""Of the transformed input and the products together. More would set the peak of memory, and pass 32-bit offsets."""

Transformed = Float[Array, "product row tile channels"]


class Tiling(NamedTuple):
    """A problem's result as (sample, line, row, column), in tiles of `m` lines and four columns."""

    samples: int
    length: int
    rows: int
    width: int
    m: int
    tile: winograd.Tile

    @classmethod
    def of(cls, problem: Problem) -> "Tiling | None":
        """None where two axes do not apply, or would cost accuracy or much memory."""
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
        return tiling if tiling.positions * (problem.in_channels + problem.out_channels) <= _MAX_ELEMENTS else None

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
        """In one row, over all samples."""
        return self.samples * self.along * self.across

    @property
    def positions(self) -> int:
        """Of a transformed array."""
        return self.products * self.rows * self.tiles


def moved_bytes(problem: Problem, tiling: Tiling) -> float:
    """By the two passes, and in making the filters, which are four times the kernel's size."""
    positions, inputs, outputs = math.prod(problem.positions), problem.in_channels, problem.out_channels
    history = 4 * positions / tiling.length if tiling.is_video else 0
    joining = 2 * positions + history if problem.is_joined else 0
    measuring = positions if winograd.is_measured(problem) else 0
    filters = 2 * tiling.products * (3 if tiling.is_video else 1) * inputs * outputs
    before = measuring + positions + history + joining + tiling.positions
    after = tiling.positions + 1.5 * positions
    return 2 * (before * inputs + after * outputs + filters)
