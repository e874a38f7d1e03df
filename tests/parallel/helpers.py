"""Meshes, and a reader of compiled programs, for the tests of the parallel toolkit. Needs no torch."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def make_mesh(kind=AUTO, first=0, **axes):
    """A mesh of the given axis sizes over the devices from `first` on. `kind` is one axis type, or one for each."""
    devices = np.array(jax.devices()[first : first + math.prod(axes.values())]).reshape(tuple(axes.values()))
    return Mesh(devices, tuple(axes), axis_types=kind if isinstance(kind, tuple) else (kind,) * len(axes))


def random_mesh(rng):
    while True:
        axes = {name: rng.choice([1, 1, 2, 2, 3, 4, 5, 8]) for name in ("batch", "time", "height", "width")}
        if 1 < (devices := math.prod(axes.values())) <= 8:
            order = rng.sample([name for name in axes if axes[name] > 1], sum(n > 1 for n in axes.values()))
            return make_mesh(rng.choice([AUTO, EXPLICIT]), rng.randint(0, 8 - devices), **{n: axes[n] for n in order})


def seeds(quick, total):
    """The first `quick` always run, and the rest are marked as slow."""
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return [*range(quick), *later]


def per_device(function, mesh, in_specs, out_specs, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Collective(NamedTuple):
    """One array that a collective of a compiled program gives to a device."""

    kind: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)


_COLLECTIVE = re.compile(r" = (.+?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def collectives(compiled, kind=None):
    return [
        Collective(found, dtype, tuple(int(size) for size in sizes.split(",") if size))
        for results, found in _COLLECTIVE.findall(compiled.as_text())
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", results)
        if kind in (None, found)
    ]


def collective_kinds(function, *args):
    return {collective.kind for collective in collectives(jax.jit(function).lower(*args).compile())}
