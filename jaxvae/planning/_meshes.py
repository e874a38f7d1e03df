"""Chooses how to arrange devices for a size."""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

# What a neighbour adds to a block's work, in latent rows: halos to receive and to compute on, mostly at finer scales.
_COST_OF_A_NEIGHBOUR = 0.5


def choose_axes(batch: int, height: int, width: int, devices: int) -> dict[str, int]:
    """Returns the split of a latent's batch, height and width that leaves the busiest device least work.

    Samples split at no cost; pictures split into blocks as near square as can be, which have the shortest borders. No
    block is thinner than one latent row, so a small picture may leave devices unused. Time is never split: that takes
    no memory off a device. Candidates are ranked by arithmetic, since compiling each one would take minutes.
    """

    def work(counts: tuple[int, ...]) -> tuple[float, int, int]:
        samples, rows, columns = counts
        sides = (size / n + _COST_OF_A_NEIGHBOUR * min(n - 1, 2) for size, n in ((height, rows), (width, columns)))
        return math.ceil(batch / samples) * math.prod(sides), math.prod(counts), columns

    options = itertools.product(*(range(1, min(size, devices) + 1) for size in (batch, height, width)))
    best = min((counts for counts in options if math.prod(counts) <= devices), key=work)
    return {name: count for name, count in zip(("batch", "height", "width"), best, strict=True) if count > 1}


def make_mesh(axes: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh | None:
    """Returns a mesh over the first of `devices`, or None if that is just the device that JAX uses anyway."""
    axes = {name: count for name, count in axes.items() if count > 1} or {"batch": 1}
    sizes, names, needed = tuple(axes.values()), tuple(axes), math.prod(axes.values())
    if needed == 1 and devices[0] == jax.devices()[0]:
        return None
    types = (AxisType.Auto,) * len(names)
    if list(devices[:needed]) == jax.devices():  # JAX can follow the wiring of a whole machine, but not of any part.
        return jax.make_mesh(sizes, names, types)
    return Mesh(np.reshape(devices[:needed], sizes), names, axis_types=types)
