"""Moves planned rows between devices by `ppermute`. Everything here runs per device, inside `shard_map`."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvae.parallel.windows._window import Rows, WindowPlan


class SplitAxis(NamedTuple):
    """An array dimension and the mesh axes that split it (none, on one device)."""

    axis: int
    names: tuple[str, ...]


def fetch(x: jax.Array, along: SplitAxis, rows: Sequence[Rows], history: jax.Array | None = None) -> jax.Array | None:
    """Gives device `d` the rows `rows[d]` of the array whose block is `x`; None if no rows are asked for.

    Negative rows come from the first device's `history`. Each distance between owner and reader takes one
    `ppermute`, which carries only the rows that somebody needs.
    """
    if not rows[0]:
        return None
    axis, devices = along.axis, len(rows)

    def locate(row: int, reader: int) -> tuple[tuple[bool, int], int]:
        """Returns a row's route (whether it is history, and how many devices away), and its index at the owner."""
        if row < 0:
            assert history is not None
            return (True, -reader), row + history.shape[axis]
        owner, index = divmod(row, x.shape[axis])
        return (False, owner - reader), index

    places = [[None if row is None else locate(row, d) for row in wanted] for d, wanted in enumerate(rows)]
    routes: dict[tuple[bool, int], dict[int, set[int]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for reader, wanted in enumerate(places):
        for route, index in filter(None, wanted):
            routes[route][reader].add(index)

    pool: list[jax.Array] = []
    positions: list[dict[object, int]] = [{} for _ in rows]
    for route, readers in sorted(routes.items()):
        old, distance = route
        source = history if old and history is not None else x
        piece, carried = _transfer(source, along, devices, distance, readers)
        offset = sum(part.shape[axis] for part in pool)
        for reader, indices in carried.items():
            positions[reader] |= {(route, index): offset + i for i, index in enumerate(indices)}
        pool.append(piece)

    zero = sum(part.shape[axis] for part in pool)
    tables = [[positions[d].get(place, zero) for place in wanted] for d, wanted in enumerate(places)]
    # The common halo: one delivery, used whole. `ppermute` gives zeros to the devices that it skips.
    if len(pool) == 1 and distance != 0 and all(tables[d] == list(range(zero)) for d in readers):
        return pool[0]
    if any(zero in table for table in tables):
        pool.append(jnp.zeros_like(x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :])))
    return _pick(jnp.concatenate(pool, axis), along, tables)


def to_first_device(rows: Rows, devices: int) -> list[Rows]:
    """Returns the request by which `fetch` gives `rows` to the first device, and as many rows of zeros to the rest."""
    return [rows] + [(None,) * len(rows)] * (devices - 1)


def fetch_together(
    arrays: Sequence[jax.Array],
    along: SplitAxis,
    rows: Sequence[Rows],
    combine: Callable[..., jax.Array],
    history: jax.Array | None = None,
) -> jax.Array | None:
    """Does `fetch(combine(*arrays), ...)`, but runs `combine`, which must treat rows alike, on the wanted rows only."""
    if not rows[0]:
        return None
    block = arrays[0].shape[along.axis]
    kept = sorted({row % block for wanted in rows for row in wanted if row is not None and row >= 0}) or [0]

    def renumber(row: int | None) -> int | None:
        return row if row is None or row < 0 else row // block * len(kept) + kept.index(row % block)

    edges = combine(*(_pick(x, along, [kept]) for x in arrays))
    return fetch(edges, along, [tuple(map(renumber, wanted)) for wanted in rows], history)


def window_parts(
    x: jax.Array, along: SplitAxis, plan: WindowPlan, history: jax.Array | None = None
) -> tuple[jax.Array | None, jax.Array, jax.Array | None]:
    """Returns this device's window as (before, body, after), not yet concatenated."""
    body = None if plan.body is None else fetch(x, along, plan.body, history)
    return fetch(x, along, plan.before, history), x if body is None else body, fetch(x, along, plan.after, history)


def whole_window(x: jax.Array, along: SplitAxis, plan: WindowPlan, history: jax.Array | None = None) -> jax.Array:
    return jnp.concatenate([part for part in window_parts(x, along, plan, history) if part is not None], along.axis)


def _transfer(
    x: jax.Array, along: SplitAxis, devices: int, distance: int, readers: dict[int, set[int]]
) -> tuple[jax.Array, dict[int, Sequence[int]]]:
    """Sends each reader its rows from the device `distance` further on. Returns them with each reader's indices."""
    if distance == 0:
        span = range(min(map(min, readers.values())), max(map(max, readers.values())) + 1)
        return lax.slice_in_dim(x, span.start, span.stop, axis=along.axis), dict.fromkeys(readers, span)
    width = max(map(len, readers.values()))
    carried = {reader: sorted(indices) for reader, indices in readers.items()}
    sent = {reader + distance: indices + indices[-1:] * (width - len(indices)) for reader, indices in carried.items()}
    idle = next(iter(sent.values()))
    piece = _pick(x, along, [sent.get(owner, idle) for owner in range(devices)])
    return _permute(piece, along.names, [(reader + distance, reader) for reader in readers]), {**carried}


def _permute(x: jax.Array, names: tuple[str, ...], pairs: list[tuple[int, int]]) -> jax.Array:
    """Does `ppermute`, but with devices numbered in the order of `names`, as blocks are, and not in the mesh's."""
    if len(names) == 1:
        return lax.ppermute(x, names, pairs)
    in_mesh_order = tuple(sorted(names, key=jax.sharding.get_abstract_mesh().axis_names.index))
    grid = np.arange(lax.axis_size(names)).reshape([lax.axis_size(name) for name in in_mesh_order])
    number = grid.transpose([in_mesh_order.index(name) for name in names]).ravel().tolist()
    return lax.ppermute(x, in_mesh_order, [(number[source], number[target]) for source, target in pairs])


def _pick(x: jax.Array, along: SplitAxis, tables: Sequence[Sequence[int]]) -> jax.Array:
    """Returns the rows `tables[d]` of `x` on device `d`, by plain slices if all devices agree on a few runs."""
    if any(table != tables[0] for table in tables):
        indices = jnp.asarray(np.array(tables, np.int32))[lax.axis_index(along.names)]
        return jnp.take(x, indices, along.axis, mode="clip")
    runs = [[row for _, row in run] for _, run in itertools.groupby(enumerate(tables[0]), lambda p: p[1] - p[0])]
    if len(runs) > 8:
        return jnp.take(x, np.array(tables[0], np.int32), along.axis, mode="clip")
    return jnp.concatenate([lax.slice_in_dim(x, run[0], run[-1] + 1, axis=along.axis) for run in runs], along.axis)
