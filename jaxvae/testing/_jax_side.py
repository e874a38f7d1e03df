"""Records what the modules of a Flax model take and give."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import modules
from jaxvae.nn import Layer
from jaxvae.testing._arrays import named_arrays


class FlaxCall(NamedTuple):
    """The first array that a module took, if any, and the first that it gave."""

    name: str
    input: np.ndarray | None
    output: np.ndarray


def record(model: nnx.Module, names: Collection[str], run: Callable[[Any], Any]) -> list[FlaxCall]:
    """Returns the calls of the modules `names` during `run(model)`, in the order in which they finish.

    It runs a copy of the model on one device, since the order of records is kept only there.
    """
    calls: list[FlaxCall] = []

    def keep(name: str, x: Any, y: Any) -> None:
        calls.append(FlaxCall(name, None if x is None else np.array(x, np.float32), np.array(y, np.float32)))

    with jax.set_mesh(None):
        graph, state = nnx.split(model)
        copy = nnx.merge(graph, jax.tree.map(_on_one_device, state))
        for name, (_, module) in modules(copy).items():
            if name in names and callable(module):
                _tap(module, functools.partial(keep, name))
        run(copy)
    jax.effects_barrier()
    return calls


def _on_one_device(weight: Any) -> Any:
    is_spread = isinstance(weight, jax.Array) and len(weight.sharding.device_set) > 1
    if not is_spread:
        return weight
    return weight.addressable_data(0) if weight.is_fully_replicated else jax.device_put(np.asarray(weight))


def _tap(module: Any, keep: Callable[[Any, Any], None]) -> None:
    """Changes the module's class in place, so that whoever holds it still finds its attributes."""
    cls: Any = type(module)
    only_advances = isinstance(module, Layer) and cls.__call__ is Layer.__call__
    tapped = _tapped_layer(cls, module._takes_anything) if only_advances else _tapped_module(cls)
    object.__setattr__(module, "__class__", tapped)
    module._send = lambda x, y: jax.debug.callback(keep, x, y, ordered=True)


def _report(module: Any, inputs: Any, outputs: Any) -> None:
    x, y = (next(iter(named_arrays(tree).values()), None) for tree in (inputs, outputs))
    if y is not None:
        module._send(x, y)


@functools.cache
def _tapped_module(cls: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = cls.__call__(self, *args, **kwargs)
        _report(self, (args, kwargs), outputs)
        return outputs

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


@functools.cache
def _tapped_layer(cls: Any, takes_anything: bool) -> type:
    """A layer with an `advance` of its own is not fused with its neighbours, so its output exists to be recorded."""

    def advance(self: Any, x: jax.Array, state: Any, step: Any) -> tuple[jax.Array, Any]:
        y, state = cls.advance(self, x, state, step)
        _report(self, x, y)
        return y, state

    return type(cls)(cls.__name__, (cls,), {"advance": advance, "_takes_anything": takes_anything})
