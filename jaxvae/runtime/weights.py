"""Holds a model as a flat list of arrays, with whatever has been computed from those very arrays.

Flax takes milliseconds to flatten an autoencoder, and the device would wait meanwhile. So a model is flattened once,
and later calls only check that its modules have the same attributes. Nothing here keeps a weight alive.
"""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx
from jax.core import Tracer
from jaxtyping import PyTree

from jaxvae.compilation.program import Program, Signature
from jaxvae.parallel.mesh import contents, mutable_attributes

T = TypeVar("T")

PREPARED_BYTES = 2**29
"""The most prepared weights that outlast a call, in each direction. Larger models are slow enough not to need them."""

PreparedWeights = dict[str, weakref.WeakKeyDictionary[Program, list[jax.Array]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A model without its values. Equal models share one of these, so that it is quick to hash and compare."""

    signature: Signature
    settings: Hashable
    """The contents of its mutable attributes, of which the signature has only references."""

    @classmethod
    def of(cls, tree: PyTree) -> "Structure":
        leaves, treedef = jax.tree.flatten(tree)
        types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
        mutable = mutable_attributes(_modules_and_parts(tree)[0])
        signature = Signature(treedef, tuple((x.shape, x.dtype, None) for x in types))
        return _interned(signature, contents(tuple(mutable)) if mutable else ())


_interned = functools.lru_cache(64)(Structure)


class FlatModel(NamedTuple):
    """A model's structure and its arrays."""

    structure: Structure
    leaves: list[jax.Array]
    samples: list[jax.Array]
    """One leaf for each way in which the leaves are placed on devices."""
    cache: PreparedWeights
    """This is emptied as soon as one of the leaves is freed."""

    def prepared(self, program: Program, direction: str) -> list[jax.Array]:
        """Returns `program(leaves)`. The latest result of each direction is cached, until its program is dropped."""
        results = self.cache.get(direction, {}).get(program)  # type: ignore[call-overload]
        if results is None:
            self.cache.pop(direction, None)
            results = program(self.leaves)
            if sum(result.size * result.dtype.itemsize for result in results) <= PREPARED_BYTES:
                self.cache[direction] = weakref.WeakKeyDictionary({program: results})
        return results


def flatten(model: nnx.Module) -> FlatModel:
    """Returns the model as a list of arrays, from the cache if nothing in it has changed."""
    snapshot = _snapshots.get(id(model))
    if snapshot and (flat := snapshot.if_unchanged()):
        return flat
    _snapshots.pop(id(model), None)
    leaves = jax.tree.leaves(model)
    flat = FlatModel(Structure.of(model), leaves, leaves, {})
    # Only JAX's own arrays keep their values for as long as they live.
    if all(isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) for leaf in leaves):
        # If the old weights are still alive, they may be swapped back in again and again.
        is_swapped = snapshot is not None and (snapshot.is_swapped or snapshot.unchecked() is not None)
        _snapshots[id(model)] = _Snapshot(model, flat, is_swapped)
    return flat


def with_flattened(model: nnx.Module, use: Callable[[FlatModel], T]) -> T:
    """Returns `use(flatten(model))`, where `use` dispatches work to a device and has no other effect.

    Even the cached check takes a fifth of a tiny autoencoder's decode. So `use` first gets the model as it was last
    seen, and the check runs while the device works. If the model has changed, that result is dropped.
    """
    snapshot = _snapshots.get(id(model))
    # With several processes, one that ran twice would wait for the others for ever.
    if snapshot and not snapshot.is_swapped and jax.process_count() == 1 and (last_seen := snapshot.unchecked()):
        try:
            result = use(last_seen)
        except Exception:
            if snapshot.if_unchanged():
                raise
        else:
            if snapshot.if_unchanged():
                return result
            del result
    return use(flatten(model))


class _Snapshot:
    """Records the identity of everything in one model, by weak references."""

    def __init__(self, model: nnx.Module, flat: FlatModel, is_swapped: bool) -> None:
        self.is_swapped = is_swapped
        key, snapshots, (self._structure, leaves, _, cache) = id(model), _snapshots, flat
        self._model = weakref.ref(model, lambda _: snapshots.pop(key, None))
        self._leaves, self._cache = [weakref.ref(leaf, lambda _: cache.clear()) for leaf in leaves], cache
        self._samples = list({(leaf.sharding, leaf.committed): i for i, leaf in enumerate(leaves)}.values())

        modules, parts = _modules_and_parts(model)
        self._mutable = tuple(mutable_attributes(modules))
        self._modules = [weakref.ref(module) for module in modules]
        values = [value for module in modules for value in vars(module).values()]
        positions = {id(value): position for position, value in enumerate(values)}
        self._variables = [positions[id(part)] for part in parts if _is_plain_variable(part)]
        self._others = [positions[id(part)] for part in parts if not _is_plain_variable(part)]
        *rest, metadata = self._contents(modules)
        self._known = (*rest, list(map(dict, metadata)))
        # While these live, and the modules and the leaves do, nothing else can take on their identities.
        with_weights = set(map(id, (*modules, *parts)))
        self._static = [value for value in values if id(value) not in with_weights]

    def unchecked(self) -> FlatModel | None:
        """Returns the model as it was, unless one of its arrays has been freed."""
        leaves = _all_alive(self._leaves)
        return (
            None
            if leaves is None
            else FlatModel(self._structure, leaves, [leaves[i] for i in self._samples], self._cache)
        )

    def if_unchanged(self) -> FlatModel | None:
        modules = _all_alive(self._modules)
        try:
            return self.unchecked() if modules is not None and self._contents(modules) == self._known else None
        except (IndexError, AttributeError):  # A variable is no longer where it was.
            return None

    def _contents(self, modules: list[nnx.Module]) -> tuple[Any, ...]:
        """Returns all that flattening would read, without a loop in Python."""
        tables: list[dict[str, Any]] = list(map(vars, modules))
        values = list(itertools.chain(*map(dict.values, tables)))
        variables = list(map(values.__getitem__, self._variables))
        others, structure = jax.tree.flatten(list(map(values.__getitem__, self._others)))
        identities = list(map(id, itertools.chain(values, map(nnx.Variable.get_raw_value, variables), others)))
        names, types = list(itertools.chain(*tables)), list(map(type, variables))
        return (
            names,
            identities,
            types,
            structure,
            self._mutable and contents(self._mutable),
            list(map(nnx.Variable.get_metadata, variables)),
        )


_snapshots: dict[int, _Snapshot] = {}
"""These are keyed by `id`, since a subclass may define equality."""


def _all_alive(references: list[Any]) -> list[Any] | None:
    values = list(map(operator.call, references))
    return None if any(map(operator.is_, values, itertools.repeat(None))) else values


def _modules_and_parts(model: PyTree) -> tuple[list[nnx.Module], list[object]]:
    """Returns the modules, and those of their other children that hold arrays or could, such as variables and lists."""
    modules = []

    def is_part(node: object) -> bool:
        if isinstance(node, nnx.Module):
            modules.append(node)
        return not isinstance(node, nnx.Module)

    parts = jax.tree.leaves(model, is_leaf=is_part)
    return modules, [part for part in parts if jax.tree.leaves(part) or isinstance(part, list | dict | nnx.Variable)]


def _is_plain_variable(part: object) -> bool:
    return isinstance(part, nnx.Variable) and isinstance(part.get_raw_value(), jax.Array)
