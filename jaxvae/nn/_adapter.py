"""Adapts any function or module to the `Layer` interface."""

from collections.abc import Callable

import jax
from flax import nnx

from jaxvae.kernels.conv.pointwise import swiglu
from jaxvae.nn._layer import INTERCEPTOR, Epilogue, Layer, NewVideo, State, Step, Video, is_plain_layer, is_whole
from jaxvae.nn.streaming import advance
from jaxvae.parallel.mesh import partial_as_module, refuse_frozen_weights

LayerLike = Callable[[jax.Array], jax.Array]


class Adapter(Layer):
    """Runs `fn`, which has an ordinary `__call__`, as a layer. It sees arrays of whatever rank come.

    In chunks it is exact, or raises `NotStreamable`, as `jaxvae.stream` does.
    """

    def __init__(self, fn: LayerLike) -> None:
        self.fn = partial_as_module(fn)

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        if is_whole(step):
            with INTERCEPTOR(None):
                refuse_frozen_weights(self.fn, x)
        return advance(self.fn, x, state, step, holder=self)

    @property
    def _lag(self) -> int | None:
        return None if any(isinstance(node, Layer) for _, node in nnx.iter_graph([self.fn], graph=True)) else 0

    @property
    def _takes_anything(self) -> bool:
        return True

    def _as_epilogue(self) -> Epilogue | None:
        if type(self) is not Adapter:  # A subclass may do more.
            return None
        return Epilogue("silu") if self.fn is jax.nn.silu else Epilogue("swiglu") if self.fn is swiglu else None


def as_layer(layer: LayerLike) -> Layer:
    """Returns `layer` if calling it does nothing but its `advance`, and otherwise an adapter round it."""
    if not callable(layer):
        raise ValueError(f"{layer!r} cannot be part of a chain: it is neither a layer nor a function.")
    return layer if is_plain_layer(layer) else Adapter(layer)
