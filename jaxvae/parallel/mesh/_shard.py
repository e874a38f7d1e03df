"""Runs somebody's own model on a mesh, as `nnx.jit` round `Placement.enter`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxvae.compilation.jax_internals import is_tracing
from jaxvae.parallel.mesh._closures import expose, is_node
from jaxvae.parallel.mesh._entry import Placement
from jaxvae.parallel.mesh._frozen import refuse_frozen_weights
from jaxvae.parallel.mesh._layout import Split
from jaxvae.parallel.mesh._slots import fill, is_array, is_read_only, lent, slots_of

_TRACED_NUMBERS = ((int, float, complex), (float, complex), ())
"""The types of Python number that are traced, in the order tried: a function may need a value, as for a shape."""


def shard(
    model: Callable[..., Any],
    mesh: Mesh | None = None,
    *,
    split: Split | None = None,
    implementation: str | None = None,
    remat: bool = False,
) -> Callable[..., Any]:
    """`nnx.jit` on a mesh: returns a function that calls `model` compiled, with its layers splitting their work.

    The model sees whole arrays, so the code between its `jaxvae.nn` layers is ordinary JAX. Among arguments and
    results, 5-D arrays are split as videos and 4-D ones as images; other arrays and all variables are replicated.
    Whatever the call changes in a module, optimiser, metric or random stream is kept. Python numbers are traced,
    unless the function needs their values; booleans and all other arguments are static.

    Args:
        model: A Flax NNX module, one of its methods, or any function. Modules in a partial or a closure are followed
            as arguments are. Weights that cannot be followed, such as those in a plain object, are an error.
        mesh: By default the one set by `jax.set_mesh`, or else the one that the weights or the input lie on.
        split: The mesh axes for "batch", "time", "height" and "width", if they are not named so. Any other axis
            keeps the split that the arguments arrive with.
        implementation: The convolution's back end; by default the fastest that applies.
        remat: Recompute each `Residual` block in the backward pass.

    >>> conv = nn.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0))
    >>> y = jaxvae.shard(conv, jax.make_mesh((4,), ("height",)))(jnp.ones((1, 16, 6, 3)))
    >>> y.shape, y.addressable_shards[0].data.shape
    ((1, 16, 6, 8), (1, 4, 6, 8))
    """
    if not callable(model):
        raise ValueError(f"model is a {type(model).__name__}, which cannot be called. Pass a module or a function.")
    choices = (("implementation", implementation), ("remat", bool(remat)))
    failed: set[Any] = set()

    def sharded(*args: Any, **kwargs: Any) -> Any:
        callee = jax.tree.leaves(fn := expose(model), is_leaf=is_node)
        arguments = jax.tree.map(expose, (args, kwargs), is_leaf=is_node)
        leaves, treedef = jax.tree.flatten((fn, *arguments), is_leaf=is_node)

        def traced(numbers: tuple[type, ...]) -> tuple[bool, ...]:
            return tuple(is_array(x) or (i >= len(callee) and type(x) in numbers) for i, x in enumerate(leaves))

        *attempts, final = dict.fromkeys(map(traced, _TRACED_NUMBERS))
        for mask in attempts:
            if (treedef, mask) not in failed:
                try:
                    return _run(treedef, leaves, mask, mesh, split, choices)
                except jax.errors.JaxRuntimeError:
                    raise
                except Exception:  # A tracer in the place of a number fails in many ways. Other errors come again.
                    failed.add((treedef, mask))
        try:
            return _run(treedef, leaves, final, mesh, split, choices)
        except Exception:
            failed.clear()
            raise

    return sharded


class _StaticArguments(NamedTuple):
    """The static part of a call. Of its nodes, values and constants, each leaf is in one and None in the others."""

    treedef: Any
    constants: tuple[Any, ...]
    types: tuple[type, ...]
    """Of the constants, since 1, 1.0 and True are equal."""
    place: Placement
    choices: tuple[tuple[str, Any], ...]


def _run(treedef: Any, leaves: list[Any], traced: Sequence[bool], mesh: Any, split: Split | None, choices: Any) -> Any:
    values = [x if is_traced else None for x, is_traced in zip(leaves, traced, strict=True)]
    constants = tuple(None if is_traced or is_node(x) else x for x, is_traced in zip(leaves, traced, strict=True))
    copies = {id(x): nnx.clone(x, graph=True) for x in leaves if is_node(x) and is_tracing() and is_read_only(x)}
    nodes = [copies.get(id(x), x) if is_node(x) else None for x in leaves]
    slots, read_only = slots_of(nodes), slots_of(list(copies.values()))
    weights = [slot.get() for slot in slots]

    place = Placement.find(mesh, split, (values, weights), inputs=values)
    call = _StaticArguments(treedef, constants, tuple(map(type, constants)), place, choices)
    values = [place.put(x) if is_array(x) else x for x in values]
    with lent(slots, place.replicate(weights)):
        result = place.call(_compiled, call, nodes, values)
        if any(slot.get() is not None for slot in read_only):
            raise ValueError(
                "This call changes variables of a module that your own jit, grad or vmap closes over, so the change "
                "would be lost. Pass the module as an argument of nnx.jit, nnx.grad or nnx.vmap."
            )
    return result


def _apply(call: _StaticArguments, nodes: list[Any], values: list[Any]) -> Any:
    """Slots that the call leaves unchanged come back empty, so that weights are neither copied nor moved."""
    slots = slots_of(nodes)
    outcome: dict[str, Any] = {}

    def body(values: list[Any], weights: list[Any]) -> tuple[Any, Any]:
        fill(slots, weights)
        leaves = map(_first_given, nodes, values, call.constants)
        fn, args, kwargs = jax.tree.unflatten(call.treedef, leaves)
        refuse_frozen_weights(fn, *args, **kwargs)
        results, outcome["treedef"] = jax.tree.flatten(fn(*args, **kwargs), is_leaf=is_node)
        outcome["nodes"] = [x if is_node(x) else None for x in results]
        outcome["slots"] = slots_of([nodes, outcome["nodes"]])
        before = {slot.key: weight for slot, weight in zip(slots, weights, strict=True)}
        changed = [None if slot.get() is before.get(slot.key) else slot.get() for slot in outcome["slots"]]
        return [None if is_node(x) else x for x in results], changed

    arrays, changed = call.place.enter(body, modules=nodes, **dict(call.choices))(
        values, [slot.get() for slot in slots]
    )
    fill(outcome["slots"], changed)
    return jax.tree.unflatten(outcome["treedef"], map(_first_given, outcome["nodes"], arrays))


_compiled = nnx.jit(_apply, static_argnums=0, graph=True, graph_updates=True)


def _first_given(*options: Any) -> Any:
    return next((x for x in options if x is not None), None)
