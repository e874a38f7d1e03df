"""Parts of a sharded model that need the whole picture."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxvae.parallel.mesh._closures import is_node, partial_as_module
from jaxvae.parallel.mesh._layout import Layout, constrain, using
from jaxvae.parallel.mesh._partitioner import SAFE_SCOPE


def unsplit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a sharded model, wraps a layer or function that needs the whole picture.

    Its arguments are gathered, it runs whole on every device with the same weights, and its results are split again.
    A wrapped module is a module too, with the original as `.fn`.
    """
    if is_node(partial_as_module(fn)):
        return Unsplit(fn)

    @functools.wraps(fn, updated=())
    def whole(*args: Any, **kwargs: Any) -> Any:
        return _on_whole_arrays(fn, args, kwargs)

    return whole


class Unsplit(nnx.Module):
    """What `unsplit` makes of a module."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = partial_as_module(fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _on_whole_arrays(self.fn, args, kwargs)


def _on_whole_arrays(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with using(layout=Layout()), jax.named_scope(SAFE_SCOPE):
        args, kwargs = _constrain_all((args, kwargs))
        result = _constrain_all(fn(*args, **kwargs))
    return _constrain_all(result)


def _constrain_all(tree: Any) -> Any:
    return jax.tree.map(lambda x: constrain(x) if isinstance(x, jax.Array) else x, tree, is_leaf=is_node)
