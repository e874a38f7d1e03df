"""A call's weights: their shapes, their values, and the results of the work that depends on them alone."""

import weakref
from typing import Any, NamedTuple

import jax

from jaxvae.models._flat import Flat
from jaxvae.models._programs import Program, Shapes, Site

KEPT_BYTES = 2**29
"""The most prepared weights that outlast a call, in each direction. Larger models are slow enough not to need them."""


class Values(NamedTuple):
    arrays: list[jax.Array]
    derived: dict[Any, Any]
    """Lasts for as long as the model has these very arrays."""

    def prepared(self, program: Program, direction: str) -> list[jax.Array]:
        """`program(arrays)`. The latest of each direction is kept, until its program is dropped."""
        results = self.derived.get(direction, {}).get(program)
        if results is None:
            self.derived.pop(direction, None)
            results = program(self.arrays)
            if sum(result.size * result.dtype.itemsize for result in results) <= KEPT_BYTES:
                self.derived[direction] = weakref.WeakKeyDictionary({program: results})
        return results


class Weights(NamedTuple):
    """`Fixed` as a list, which is much quicker to pass to a program than a model is."""

    structure: Any
    shapes: Shapes

    @classmethod
    def of(cls, site: Site, model: Any, leaves: list[Any], condition: Any) -> tuple["Weights", list[Any]]:
        """From a flattened model's structure and leaves. Also gives the list."""
        more, structure = jax.tree.flatten(condition)
        arrays = [*leaves, *more]
        return cls(jax.tree_util.treedef_tuple([model, structure]), site.shapes(arrays)), arrays

    @classmethod
    def placed(cls, site: Site, model: Flat, condition: Any) -> tuple["Weights", Values]:
        """With the arrays on every device of `site`."""
        leaves = model.leaves if site.holds(model.kinds) else site.put(model.leaves)
        if condition is not None:
            weights, arrays = cls.of(site, model.structure, leaves, site.put(condition))
            return weights, Values(arrays, {})
        known = model.derived.get(site)
        if known is None:
            known = model.derived[site] = cls.of(site, model.structure, leaves, None)[0]
        return known, Values(leaves, model.derived)
