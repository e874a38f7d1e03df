"""A model as a list of arrays, and what has been worked out from those very arrays.

Flax takes a millisecond to flatten an autoencoder, and the device waits meanwhile. So a model is flattened once, and
later calls only see that its modules have the same attributes. Nothing here keeps a weight alive.
"""

import itertools
import operator
import weakref
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.core import Tracer

# Flax's own readers of these are written in Python, and would take half of the time.
_VALUE, _METADATA = operator.attrgetter("_raw_value"), operator.attrgetter("_var_metadata")


class Flat(NamedTuple):
    structure: Any
    leaves: list[Any]
    kinds: list[Any]
    """A few of the leaves, which tell all that there is to know of where they lie."""
    derived: dict[Any, Any]
    """A place for what follows from the leaves. It is emptied as soon as one of them is freed."""
    identity: object = None
    """Stands for this model with these arrays, if it is remembered."""


def flatten(model: nnx.Module) -> Flat:
    memory = _MEMORIES.get(id(model))
    if memory and (flat := memory.recall()):
        return flat
    _MEMORIES.pop(id(model), None)
    leaves, structure = jax.tree.flatten(model)
    # Only JAX's own arrays keep their values for as long as they live.
    if not all(isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) for leaf in leaves):
        return Flat(structure, leaves, leaves, {})
    # Old weights that are still held may be swapped back in, again and again.
    is_fickle = memory is not None and (memory.is_fickle or memory.leaves() is not None)
    memory = _MEMORIES[id(model)] = _Memory(model, structure, leaves, is_fickle=is_fickle)
    return memory.flat(leaves)


def as_last_seen(model: nnx.Module) -> Flat | None:
    """What `flatten` gave last time, unchecked; or None if there is reason to think that it has changed."""
    memory = _MEMORIES.get(id(model))
    leaves = None if memory is None or memory.is_fickle else memory.leaves()
    return None if memory is None or leaves is None else memory.flat(leaves)


class _Memory:
    """Of one model with one set of arrays."""

    def __init__(self, model: nnx.Module, structure: Any, leaves: list[jax.Array], *, is_fickle: bool) -> None:
        self.is_fickle, self._identity = is_fickle, object()
        key, memories = id(model), _MEMORIES
        derived: dict[Any, Any] = {}
        self._model = weakref.ref(model, lambda _: memories.pop(key, None))
        self._leaves = [weakref.ref(leaf, lambda _: derived.clear()) for leaf in leaves]
        self._kinds = list({(leaf.sharding, leaf.committed): i for i, leaf in enumerate(leaves)}.values())
        self._structure, self._derived = structure, derived

        modules, parts = _modules_and_parts(model)
        self._modules = [weakref.ref(module) for module in modules]
        values = [value for module in modules for value in vars(module).values()]
        places = {id(value): place for place, value in enumerate(values)}
        self._variables = [places[id(part)] for part in parts if _is_plain_variable(part)]
        self._others = [places[id(part)] for part in parts if not _is_plain_variable(part)]
        *contents, metadata = self._contents(modules)
        self._known = (*contents, list(map(dict, metadata)))
        # While these live, and the modules and the leaves do, nothing else can take on their identities.
        weighty = set(map(id, (*modules, *parts)))
        self._static = [value for value in values if id(value) not in weighty]

    def leaves(self) -> list[jax.Array] | None:
        return _alive(self._leaves)

    def recall(self) -> Flat | None:
        """None if anything in the model has changed."""
        modules, leaves = _alive(self._modules), self.leaves()
        if modules is None or leaves is None:
            return None
        try:
            return self.flat(leaves) if self._contents(modules) == self._known else None
        except (IndexError, AttributeError):  # A variable is no longer where it was.
            return None

    def _contents(self, modules: list[Any]) -> tuple[Any, ...]:
        """All that flattening would read, without a loop in Python."""
        tables: list[Any] = list(map(vars, modules))
        values = list(itertools.chain(*map(dict.values, tables)))
        variables = list(map(values.__getitem__, self._variables))
        others, structure = jax.tree.flatten(list(map(values.__getitem__, self._others)))
        identities = list(map(id, itertools.chain(values, map(_VALUE, variables), others)))
        names, types = list(itertools.chain(*tables)), list(map(type, variables))
        return names, identities, types, structure, list(map(_METADATA, variables))

    def flat(self, leaves: list[jax.Array]) -> Flat:
        return Flat(self._structure, leaves, [leaves[i] for i in self._kinds], self._derived, self._identity)


_MEMORIES: dict[int, _Memory] = {}
"""By `id`, since a subclass may define equality."""


def _alive(references: list[Any]) -> list[Any] | None:
    """None unless they all are."""
    values = list(map(operator.call, references))
    return None if any(map(operator.is_, values, itertools.repeat(None))) else values


def _modules_and_parts(model: nnx.Module) -> tuple[list[nnx.Module], list[Any]]:
    """The parts are the modules' other children, such as variables, in the order of their leaves."""
    modules = []

    def is_part(node: Any) -> bool:
        if isinstance(node, nnx.Module):
            modules.append(node)
        return not isinstance(node, nnx.Module)

    parts = jax.tree.leaves(model, is_leaf=is_part)
    bookkeeping = {id(vars(module).get("_pytree__state")) for module in modules}  # Flax's, which holds no arrays.
    return modules, [part for part in parts if id(part) not in bookkeeping]


def _is_plain_variable(part: Any) -> bool:
    return isinstance(part, nnx.Variable) and isinstance(_VALUE(part), jax.Array)
