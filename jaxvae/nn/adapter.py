"""Any function or module as a `Layer`."""

from collections.abc import Callable

import jax

from jaxvae.nn.layer import Layer, NewVideo, NotStreamable, State, Step, Video
from jaxvae.parallel.mesh import holdable

__all__ = ["Adapter", "LayerLike", "NotStreamable", "as_layer"]

LayerLike = Callable[[jax.Array], jax.Array]


class Adapter(Layer):
    """Runs `fn`, which has an ordinary `__call__`, as a layer. It sees arrays of whatever rank come."""

    def __init__(self, fn: LayerLike) -> None:
        self.fn = holdable(fn)

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, NotStreamable, State]:
        return self.fn(x), None

    @property
    def _takes_anything(self) -> bool:
        return True


def as_layer(layer: LayerLike) -> Layer:
    """`layer`, or an adapter round it unless its `advance` is all that calling it does."""
    if not callable(layer):
        raise ValueError(f"{layer!r} cannot be part of a chain: it is neither a layer nor a function.")
    return layer if isinstance(layer, Layer) and type(layer).__call__ is Layer.__call__ else Adapter(layer)
