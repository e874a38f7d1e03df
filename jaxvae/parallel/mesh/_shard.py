"""Runs somebody's own model on a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxvae.parallel.mesh._entry import Placement
from jaxvae.parallel.mesh._layout import Layout, Split, constrain, using


def shard(
    model: Callable[..., Any],
    mesh: Mesh | None = None,
    *,
    split: Split | None = None,
    implementation: str | None = None,
    remat: bool = False,
) -> Callable[..., Any]:
    """Returns a function that calls `model` compiled, with its `jaxvae.nn` layers splitting their work over `mesh`.

    The model sees whole arrays, so the code between its layers is ordinary JAX. Among arguments and results, 5-D
    arrays are split as videos and 4-D ones as images; other arrays are replicated, and what is not an array is
    static. Changes to the model's variables, such as batch statistics and random streams, are kept.

    Args:
        model: A Flax NNX module, one of its methods, or a function that takes any modules as arguments.
        mesh: By default the one set by `jax.set_mesh`.
        split: The mesh axes for "batch", "time", "height" and "width", if they are not named so.
        implementation: The convolution's back end; by default the fastest that applies.
        remat: Recompute each `Residual` block in the backward pass.
    """
    owner = getattr(model, "__self__", None)
    fn, bound = (model.__func__, (owner,)) if isinstance(owner, nnx.Module) else (model, ())  # type: ignore[attr-defined]
    if isinstance(model, nnx.Module):
        fn, bound = type(model).__call__, (model,)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten(((*bound, *args), kwargs), is_leaf=_is_module)
        modules = [leaf if _is_module(leaf) else None for leaf in leaves]
        arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
        others = tuple(None if _is_module(leaf) or _is_array(leaf) else leaf for leaf in leaves)
        graph, state = nnx.split(modules)
        place = Placement.find(mesh, split, (arrays, state))
        operands = place.replicate(state), place.put(arrays)
        static = fn, treedef, graph, others
        result, changed = place.call(_apply, static, *operands, implementation=implementation, remat=remat)
        if changed:
            nnx.update(modules, changed)
        return result

    return sharded


def unsplit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a sharded model, wraps a layer or function that needs the whole picture.

    Its arguments are gathered, it runs whole on every device with the same weights, and its results are split again.
    """

    def constrain_all(tree: Any) -> Any:
        return jax.tree.map(lambda x: constrain(x) if isinstance(x, jax.Array) else x, tree, is_leaf=_is_module)

    @functools.wraps(fn, updated=())
    def whole(*args: Any, **kwargs: Any) -> Any:
        with using(layout=Layout()):
            args, kwargs = constrain_all((args, kwargs))
            result = constrain_all(fn(*args, **kwargs))
        return constrain_all(result)

    return whole


def _is_module(x: Any) -> bool:
    return isinstance(x, nnx.Module | nnx.Rngs)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _apply(static: tuple[Any, ...], state: Any, arrays: list[Any]) -> tuple[Any, Any]:
    fn, treedef, graph, others = static
    before = {path: variable.get_raw_value() for path, variable in nnx.to_flat_state(state)}
    modules = nnx.merge(graph, state, copy=True)
    leaves = [next((x for x in three if x is not None), None) for three in zip(modules, arrays, others, strict=True)]
    args, kwargs = jax.tree.unflatten(treedef, leaves)
    result = fn(*args, **kwargs)
    after = nnx.to_flat_state(nnx.state(modules))
    return result, nnx.from_flat_state([(p, v) for p, v in after if v.get_raw_value() is not before.get(p)])
