"""The tiles of diffusers' AutoencoderTiny, which are not blended as its other classes' are."""

import dataclasses
import itertools
from typing import Any, ClassVar

import numpy as np

from jaxvae.runtime.tiles import Tiles


@dataclasses.dataclass(frozen=True)
class OverlaidTiles(Tiles):
    """Row by row, each tile is laid over what is there already, fading in from its top and its left."""

    spares_one_tile: ClassVar[bool] = False

    def maps(self, rows: Any, columns: Any, overlaps: tuple[int, int]) -> dict[tuple[int, int], np.ndarray]:
        uncovered = np.ones((rows[-1][1], columns[-1][1]), np.float32)
        weights = {}
        for i, j in reversed(list(itertools.product(range(len(rows)), range(len(columns))))):
            opacity = np.outer(_fade_in(rows[i], overlaps[0]), _fade_in(columns[j], overlaps[1]))
            place = slice(*rows[i]), slice(*columns[j])
            weights[i, j] = uncovered[place] * opacity
            uncovered[place] -= weights[i, j]
        return weights


def _fade_in(span: tuple[int, int], overlap: int) -> np.ndarray:
    """From 0 at the overlap's first position to 1 at its last. A tile at the picture's edge has nothing under it."""
    start, stop = span
    if start == 0 or overlap < 2:
        return np.ones(stop - start, np.float32)
    return np.minimum(np.arange(stop - start, dtype=np.float32) / (overlap - 1), 1)
