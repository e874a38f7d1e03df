"""What takes over the calls of layers while somebody's `__call__` runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
from flax import nnx

from jaxvae.nn._layer import LISTENER, Activations, Layer, is_plain_layer


class Listener:
    """Listens inside a `with` block, and knows the names of the modules under `root`, whose own path is `path`."""

    def __init__(self, root: Any, path: str) -> None:
        self._paths = {
            id(node): ".".join(str(part) for part in (path, *steps[1:]) if part not in ("", "fn"))
            for steps, node in nnx.iter_graph([root], graph=True)
        }

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def on_images(self, inputs: Any, run: Callable[[], Activations]) -> Activations:
        with LISTENER(None):
            return run()

    def path(self, node: Any) -> str:
        return self._paths.get(id(node), "")

    def name(self, node: Any) -> str:
        return describe(self.path(node), type(node).__name__)

    def refusal(self, layer: Layer) -> str | None:
        """Names the first layer, of `layer` and those in it, that knows that it cannot be streamed."""
        if reason := layer._stream_refusal():
            return f"{self.name(layer)} cannot be streamed: {reason}."
        return next(filter(None, map(self.refusal, _inner_layers(layer))), None)

    def __enter__(self) -> Self:
        self._exit = contextlib.ExitStack()
        self._exit.enter_context(LISTENER(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()
        vars(self).clear()  # JAX's caches keep a listener as part of their keys, but must not keep its tracers.

    # Listeners of one kind are equal, so that they share JAX's cached traces of functions that call no layer.

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


def _inner_layers(module: nnx.Module) -> Iterator[Layer]:
    """Those held directly or in containers. A module with a `__call__` of its own is studied when it is called."""
    for child in vars(module).values():
        if is_plain_layer(child):
            yield child
        elif isinstance(child, nnx.Module) and not callable(child):
            yield from _inner_layers(child)


def describe(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else kind
