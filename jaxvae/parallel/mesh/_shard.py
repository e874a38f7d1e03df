"""Runs a user's own model on a mesh with `shard`, and parts of it on the whole picture with `unsplit`."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import errors, nnx
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxvae.compilation.jax_internals import is_tracing
from jaxvae.parallel.mesh._closures import (
    Node,
    contents,
    expose,
    is_node,
    mutable_attributes,
    partial_as_module,
    refuse_frozen_weights,
)
from jaxvae.parallel.mesh._entry import Placement
from jaxvae.parallel.mesh._layout import Layout, Split, constrain, using
from jaxvae.parallel.mesh._partitioner import SAFE_SCOPE, safe_flax_convolutions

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
    """Compiles a model as `nnx.jit` does, but on a mesh, so that its `jaxvae.nn` layers split their work.

    The model sees whole arrays, so the code between its layers is ordinary JAX. Among arguments and results, 5-D arrays
    are split as videos and 4-D ones as images; other arrays and all variables are replicated. Whatever the call changes
    in a module, optimiser, metric or random stream is kept. Python numbers are traced, unless the function needs their
    values; booleans and all other arguments are static. Several threads may share a module that their calls neither
    change nor return.

    Args:
        model: A Flax NNX module, one of its methods, or any function. Modules in a partial or a closure are followed as
            arguments are. Weights that cannot be followed, such as those in a plain object, are an error.
        mesh: By default the one set by `jax.set_mesh`, or else the one that the weights or the input lie on.
        split: The mesh axes for "batch", "time", "height" and "width", if they are not named so. Any other axis keeps
            the split that the arguments arrive with.
        implementation: The convolution's back end; by default the fastest that applies.
        remat: Whether to recompute each `Residual` block in the backward pass.

    Examples:
        >>> conv = nn.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0))
        >>> y = jaxvae.shard(conv, jax.make_mesh((4,), ("height",)))(jnp.ones((1, 16, 6, 3)))
        >>> y.shape, y.addressable_shards[0].data.shape
        ((1, 16, 6, 8), (1, 4, 6, 8))
    """
    if not callable(model):
        raise ValueError(f"model is a {type(model).__name__}, which cannot be called. Pass a module or a function.")
    run = functools.partial(_run, mesh=mesh, split=split, implementation=implementation, remat=bool(remat))
    failed: set[tuple[PyTreeDef, tuple[bool, ...]]] = set()

    def sharded(*args: PyTree, **kwargs: PyTree) -> PyTree:
        callee = jax.tree.leaves(fn := expose(model), is_leaf=is_node)
        arguments = jax.tree.map(expose, (args, kwargs), is_leaf=is_node)
        leaves, treedef = jax.tree.flatten((fn, *arguments), is_leaf=is_node)

        def traced(numbers: tuple[type, ...]) -> tuple[bool, ...]:
            return tuple(_is_array(x) or (i >= len(callee) and type(x) in numbers) for i, x in enumerate(leaves))

        *attempts, final = dict.fromkeys(map(traced, _TRACED_NUMBERS))
        for mask in attempts:
            if (treedef, mask) not in failed:
                try:
                    return run(treedef, leaves, mask)
                except jax.errors.JaxRuntimeError:
                    raise
                except Exception:  # A tracer in the place of a number fails in many ways. Other errors come again.
                    failed.add((treedef, mask))
        try:
            return run(treedef, leaves, final)
        except Exception:
            failed.clear()
            raise

    return sharded


class _StaticArguments(NamedTuple):
    """The part of a call that is compiled in. Each leaf is a Flax node, a traced value or a constant."""

    treedef: PyTreeDef
    settings: Hashable
    """The contents of the modules' mutable attributes."""
    constants: tuple[Hashable, ...]
    types: tuple[type, ...]
    """The constants' types, which tell 1, 1.0 and True apart."""
    place: Placement
    implementation: str | None
    remat: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Updates:
    """Describes the Flax nodes that a call changed or returned, so that they can be rebuilt outside `jit`."""

    is_changed: tuple[bool, ...]
    """One flag for each leaf of the arguments."""
    graph: nnx.GraphDef[tuple[list[Node | None], list[Node | None]]]
    state: PyTreeDef
    origins: tuple[int | None, ...]
    """The index of each leaf of `state` among the weights that went in, or None if the call computed it."""
    results: PyTreeDef


def _run(
    treedef: PyTreeDef,
    leaves: list[Any],
    traced: Sequence[bool],
    mesh: Mesh | None,
    split: Split | None,
    **options: Any,
) -> PyTree:
    """Makes one call. Unlike `nnx.jit`, it leaves unchanged weights where they are, and unchanged nodes untouched."""
    values = [x if is_traced else None for x, is_traced in zip(leaves, traced, strict=True)]
    constants = tuple(None if is_traced or is_node(x) else x for x, is_traced in zip(leaves, traced, strict=True))
    copies = {id(x): nnx.clone(x, graph=True) for x in leaves if is_node(x) and is_tracing() and _is_read_only(x)}
    with nnx.update_context(shard):
        with nnx.split_context(shard) as splitter:
            graph, state = splitter.split([copies.get(id(x), x) if is_node(x) else None for x in leaves])
        weights = jax.tree.leaves(state)
        place = Placement.find(mesh, split, (values, weights), inputs=values)
        nodes = nnx.iter_graph([x for x in leaves if is_node(x)], graph=True)
        settings = contents(tuple(mutable_attributes(node for _, node in nodes if isinstance(node, nnx.Module))))
        call = _StaticArguments(treedef, settings, constants, tuple(map(type, constants)), place, **options)
        values = [place.put(x) if _is_array(x) else x for x in values]
        arrays, (updates, computed) = place.call(_compiled, call, graph, values, place.replicate(state))
        if any(id(x) in copies for x in itertools.compress(leaves, updates.is_changed)):
            raise ValueError(
                "This call changes variables of a module that your own jit, grad or vmap closes over, so the change "
                "would be lost. Pass the module as an argument of nnx.jit, nnx.grad or nnx.vmap."
            )
        new_weights = (x if i is None else weights[i] for x, i in zip(computed, updates.origins, strict=True))
        with nnx.merge_context(shard, False) as merger:
            _, nodes = merger.merge(updates.graph, jax.tree.unflatten(updates.state, new_weights))
    return jax.tree.unflatten(updates.results, map(_first_given, nodes, arrays))


@functools.partial(jax.jit, static_argnums=0)
def _compiled(
    call: _StaticArguments, graph: nnx.GraphDef[list[Node | None]], values: list[PyTree], state: nnx.State
) -> PyTree:
    def body(values: list[PyTree], state: nnx.State) -> tuple[PyTree, PyTree]:
        with nnx.merge_context(shard, True) as merger:
            nodes = merger.merge(graph, state)
        before = list(map(_snapshot, nodes))
        fn, args, kwargs = jax.tree.unflatten(call.treedef, map(_first_given, nodes, values, call.constants))
        with safe_flax_convolutions(nodes):
            refuse_frozen_weights(fn, *args, **kwargs)
            results, treedef = jax.tree.flatten(fn(*args, **kwargs), is_leaf=is_node)
        is_changed = tuple(map(operator.ne, before, map(_snapshot, nodes)))
        changed = [node if flag else None for node, flag in zip(nodes, is_changed, strict=True)]
        with nnx.split_context(shard) as splitter:
            new_graph, new_state = splitter.split((changed, [x if is_node(x) else None for x in results]))
        indices = {id(x): i for i, x in enumerate(jax.tree.leaves(state))}
        weights, structure = jax.tree.flatten(new_state)
        updates = _Updates(is_changed, new_graph, structure, tuple(indices.get(id(x)) for x in weights), treedef)
        computed = [None if id(x) in indices else x for x in weights]
        return [None if is_node(x) else x for x in results], (updates, computed)

    return call.place.enter(body, implementation=call.implementation, remat=call.remat)(values, state)


def _snapshot(node: Node | None) -> object:
    """Returns a value that differs once the node's structure has changed, or one of its arrays has been replaced."""
    graph, state = nnx.split([node], graph=True)
    return graph, list(map(id, jax.tree.leaves(state)))


def _is_read_only(node: Node) -> bool:
    """Returns whether the caller's own transform closes over `node`, in which case Flax lets nothing write to it."""
    try:
        for _, part in nnx.iter_graph(node, graph=True):
            if isinstance(part, nnx.Variable):
                part.set_raw_value(part.get_raw_value())
            for name, value in vars(part).items() if isinstance(part, nnx.Pytree) else ():
                if any(map(_is_array, jax.tree.leaves(value, is_leaf=is_node))):
                    setattr(part, name, value)
    except errors.TraceContextError:
        return True
    return False


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _first_given(*options: PyTree) -> PyTree:
    return next((x for x in options if x is not None), None)


def unsplit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a part of a sharded model that needs the whole picture.

    Its arguments are gathered, it runs whole on every device with the same weights, and its results are split again.

    Args:
        fn: A function or a module. A wrapped module is a module too, with the original as `.fn`.
    """
    if is_node(partial_as_module(fn)):
        return Unsplit(fn)
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: _on_whole_arrays(fn, args, kwargs))


class Unsplit(nnx.Module):
    """A module that `unsplit` has wrapped."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = partial_as_module(fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _on_whole_arrays(self.fn, args, kwargs)


def _on_whole_arrays(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with using(layout=Layout()), jax.named_scope(SAFE_SCOPE):
        args, kwargs = _constrain_all((args, kwargs))
        result = _constrain_all(fn(*args, **kwargs))
    return _constrain_all(result)


def _constrain_all(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: constrain(x) if isinstance(x, jax.Array) else x, tree, is_leaf=is_node)
