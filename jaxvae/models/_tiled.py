"""Runs tiles in rounds: one tile for each device, as a batch, whose results are weighted and added into the output."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvae.models._chunks import run_chunks
from jaxvae.models._network import Finish, Fixed, Network
from jaxvae.models._programs import Program, Site, helper
from jaxvae.models._route import Route, Source, Use
from jaxvae.models._tiles import Grid, Group
from jaxvae.models._weights import Values, Weights
from jaxvae.models.schedule import Schedule
from jaxvae.parallel.mesh import Layout, Placement, constrain, using


def dealt(place: Placement, samples: float = math.inf) -> Layout:
    """As many of the devices as `samples` keep busy, splitting the batch. The mesh's other axes split the height."""
    names = tuple(name for names in place.layout.axes for name in names)

    def devices(axes: tuple[str, ...]) -> int:
        return math.prod(place.mesh.shape[name] for name in axes) if place.mesh else 1

    subsets = (axes for count in range(len(names) + 1) for axes in itertools.combinations(names, count))
    dealing = max((axes for axes in subsets if devices(axes) <= samples), key=devices)
    sharing = tuple(name for name in names if name not in dealing)
    return Layout((dealing, (), sharing, ()), (devices(dealing), 1, devices(sharing), 1))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The static part of a tiled call."""

    grid: Grid
    layout: Layout
    """Of a round."""
    network: Network
    """Its `copies` are the tiles of a round."""
    schedules: tuple[Schedule, ...]
    """For each of the grid's groups."""
    clamps: bool
    dtype: Any

    def round_shape(self, shape: tuple[int, ...], group: Group) -> tuple[int, ...]:
        return (self.network.copies * shape[0], *group.size[5 - len(shape) :], shape[-1])

    def total(self, result: Any) -> jax.ShapeDtypeStruct:
        """The sum into which rounds with such a `result` are added."""
        batch, size = result.shape[0] // self.network.copies, self.grid.out_size[5 - len(result.shape) :]
        return jax.ShapeDtypeStruct((batch, *size, result.shape[-1]), np.float32)


def run_tiles(tiling: Tiling, finish: Finish, fixed: Fixed, x: jax.Array) -> Any:
    """As one loop for each shape of tile, for use under a caller's `jit`, `grad` or `vmap`."""

    def whole(array: jax.Array) -> jax.Array:
        with using(layout=Layout()):
            return constrain(array)

    def one_round(group: Group, schedule: Schedule, tiles: Any) -> jax.Array:
        with using(layout=tiling.layout):
            return whole(
                run_chunks(tiling.network, schedule, fixed, _cut((group.size, tiling.dtype), x, tiles), None)[0]
            )

    def add_round(run: Callable[..., Any], group: Group, total: jax.Array, tiles: jax.Array) -> tuple[jax.Array, None]:
        return whole(_add(None, total, run(tiles), tiles, jnp.asarray(group.ramps), jnp.asarray(group.maps))), None

    x = whole(x)
    total: Any = None
    for group, schedule in zip(tiling.grid.groups(), tiling.schedules, strict=True):
        rounds, run = group.rounds(tiling.network.copies), jax.jit(functools.partial(one_round, group, schedule))
        total = _zeros(tiling.total(run.eval_shape(rounds[0]))) if total is None else total
        add = functools.partial(add_round, jax.checkpoint(run) if tiling.network.remat else run, group)
        total, _ = lax.scan(add, whole(total), rounds)
    return _finish((finish, tiling.clamps, tiling.dtype), total)


class _Part(NamedTuple):
    group: Group
    rounds: np.ndarray
    cut: Program
    route: Route
    add: Program


class TiledRoute:
    """The programs of a tiled call that is driven from the host. It is used like a `Route`."""

    def __init__(self, site: Site, tiling: Tiling, finish: Finish, weights: Weights, source: Source) -> None:
        self._whole, self._dealt, self._dtype = site.replicated, site.split_by(tiling.layout), source.dtype
        whole, dtype = self._whole, tiling.dtype
        x = whole.shapes(jax.ShapeDtypeStruct(source.shape, source.dtype))
        self._parts = []
        for group, schedule in zip(tiling.grid.groups(), tiling.schedules, strict=True):
            rounds = group.rounds(tiling.network.copies)
            batch = Source(tiling.round_shape(source.shape, group), dtype, on_host=False)
            route = Route(self._dealt, tiling.network, schedule, Finish(), weights, batch, dtype)
            total, tables = tiling.total(route.result), [whole.shapes(t) for t in (rounds[0], group.ramps, group.maps)]
            cut = helper(self._dealt, _cut, (group.size, dtype), x, tables[0])
            add = helper(whole, _add, None, whole.shapes(total), self._dealt.shapes(route.result), *tables, donated=0)
            self._parts.append(_Part(group, rounds, cut, route, add))
        self._zeros = helper(whole, _zeros, total)
        self._finish = helper(site, _finish, (finish, tiling.clamps, dtype), whole.shapes(total))
        self.result, self.state = self._finish.results, None

    def run(self, weights: Values, x: Any, state: None) -> tuple[Any, None]:
        x = self._whole.put(x.astype(self._dtype, copy=False) if isinstance(x, np.ndarray) else x)
        total = self._zeros()
        for group, rounds, cut, route, add in self._parts:
            prepared, tables = route.prepare(weights), self._whole.put((group.ramps, group.maps))
            for tiles in map(self._whole.put, rounds):
                y, _ = route.run(weights, cut(x, tiles), None, prepared)
                total = add(total, y, tiles, *tables)
            del prepared
        return self._finish(total), None

    def programs(self) -> Iterator[Program]:
        yield from (self._zeros, self._finish)
        for part in self._parts:
            yield from (part.cut, part.add, *part.route.programs())

    def uses(self, *, with_state: bool) -> Iterator[Use]:
        total = self._whole.shapes(self._zeros.results).bytes
        yield from (Use(program, 1, total) for program in (self._zeros, self._finish))
        for _, rounds, cut, route, add in self._parts:
            held = total + self._dealt.shapes((cut.results, route.result)).bytes
            yield from (Use(program, len(rounds), held) for program in (cut, add))
            for use in route.uses(with_state=True):
                yield Use(use.program, use.times * len(rounds), use.held + held)


def _cut(tile: tuple[tuple[int, ...], Any], x: jax.Array, tiles: jax.Array) -> jax.Array:
    """A round's tiles, one after another along the batch."""
    (size, dtype), absent = tile, 5 - x.ndim
    sizes = (len(x), *size[absent:], x.shape[-1])
    parts = lax.map(lambda tile: lax.dynamic_slice(x, _corner(tile[absent:3]), sizes), tiles)
    return parts.reshape(-1, *sizes[1:]).astype(dtype)


def _add(_: None, total: jax.Array, y: jax.Array, tiles: jax.Array, ramps: jax.Array, maps: jax.Array) -> jax.Array:
    absent = 5 - y.ndim

    def add_one(total: jax.Array, one: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        result, tile = one
        weight = ramps[tile[6]][:, None, None] * maps[tile[7]][None]
        weight = lax.broadcast_to_rank(weight[..., None], y.ndim)
        corner = _corner(tile[3 + absent : 6])
        added = lax.dynamic_slice(total, corner, result.shape) + weight * result.astype(total.dtype)
        return lax.dynamic_update_slice(total, added, corner), None

    with using(layout=Layout()):
        results = constrain(y).reshape(len(tiles), -1, *y.shape[1:])
    return lax.scan(add_one, total, (results, tiles))[0]


def _corner(start: jax.Array) -> tuple[Any, ...]:
    return (np.int32(0), *start, np.int32(0))


def _zeros(total: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros(total.shape, total.dtype)


def _finish(ending: tuple[Finish, bool, Any], total: jax.Array) -> Any:
    finish, clamps, dtype = ending
    return finish((jnp.clip(total, -1, 1) if clamps else total).astype(dtype))
