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


class Flat(NamedTuple):
    structure: Any
    leaves: list[Any]
    kinds: list[Any]
    """A few of the leaves, which tell all that there is to know of where they lie."""
    derived: dict[Any, Any]
    """A place for what follows from the leaves. It is emptied as soon as one of them is freed."""


def flatten(model: nnx.Module) -> Flat:
    memory = _MEMORIES.get(id(model))
    if memory and (flat := memory.recall()):
        return flat
    _MEMORIES.pop(id(model), None)
    leaves, structure = jax.tree.flatten(model)
    # Only JAX's own arrays keep their values for as long as they live.
    if not all(isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) for leaf in leaves):
        return Flat(structure, leaves, leaves, {})
    memory = _MEMORIES[id(model)] = _Memory(model, structure, leaves)
    return memory.flat(leaves)


class _Memory:
    """Of one model with one set of arrays."""

    def __init__(self, model: nnx.Module, structure: Any, leaves: list[jax.Array]) -> None:
        key, memories = id(model), _MEMORIES
        derived: dict[Any, Any] = {}
        self._model = weakref.ref(model, lambda _: memories.pop(key, None))
        self._leaves = [weakref.ref(leaf, lambda _: derived.clear()) for leaf in leaves]
        self._kinds = list({(leaf.sharding, leaf.committed): i for i, leaf in enumerate(leaves)}.values())
        self._structure, self._derived = structure, derived

        modules, parts = _modules_and_parts(model)
        self._modules = [weakref.ref(module) for module in modules]
        self._names, values = _attributes(modules)
        self._identities = list(map(id, values))
        places = {identity: place for place, identity in enumerate(self._identities)}
        self._places = [places[id(part)] for part in parts]
        self._parts_structure: Any = jax.tree.structure(parts)
        # While the other values live, nothing else can take on their identities.
        weighty = set(map(id, (*modules, *parts)))
        self._static = [value for value in values if id(value) not in weighty]

    def recall(self) -> Flat | None:
        """None if anything in the model has changed."""
        modules = list(map(operator.call, self._modules))
        if any(map(operator.is_, modules, itertools.repeat(None))):
            return None
        names, values = _attributes(modules)
        if names != self._names or list(map(id, values)) != self._identities:
            return None
        leaves, structure = jax.tree.flatten([values[place] for place in self._places])
        is_same = all(map(operator.is_, leaves, map(operator.call, self._leaves)))
        return self.flat(leaves) if is_same and self._parts_structure == structure else None

    def flat(self, leaves: list[jax.Array]) -> Flat:
        return Flat(self._structure, leaves, [leaves[i] for i in self._kinds], self._derived)


_MEMORIES: dict[int, _Memory] = {}
"""By `id`, since a subclass may define equality."""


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


def _attributes(modules: list[Any]) -> tuple[list[str], list[Any]]:
    """The names and the values of them all, without a loop in Python."""
    tables: list[Any] = list(map(vars, modules))
    return list(itertools.chain(*tables)), list(itertools.chain(*map(dict.values, tables)))
