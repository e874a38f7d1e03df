"""Intercepts the calls of layers in a user's model, and traces the code between them with placeholders for each."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from jax.extend import core
from jaxtyping import PyTree

from jaxvae.nn._layer import INTERCEPTOR, Activations, Layer, NotStreamable, Step, feed, is_plain_layer
from jaxvae.parallel.mesh import Layout, using

placeholder = core.Primitive("layer")
"""A primitive, never run, for the `index`-th call of a layer on a video, or with None one on images."""
placeholder.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


_LAYOUT_ONLY = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "sharding_constraint", "squeeze", "transpose"}
)
"""The primitives of which `jax.numpy` uses more or fewer when an axis has one entry."""


class Interceptor:
    """Takes over the calls of layers inside a `with` block, and names the modules under `root`, which is at `path`."""

    def __init__(self, root: object, path: str) -> None:
        self._paths = {
            id(node): ".".join(str(part) for part in (path, *steps[1:]) if part not in ("", "fn"))
            for steps, node in nnx.iter_graph([root], graph=True)
        }

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def on_images(self, inputs: PyTree, run: Callable[[], Activations]) -> Activations:
        with INTERCEPTOR(None):
            return run()

    def path(self, node: object) -> str:
        return self._paths.get(id(node), "")

    def name(self, node: object) -> str:
        return describe(self.path(node), type(node).__name__)

    def refusal(self, layer: Layer) -> str | None:
        """Returns the error message for the first of `layer` and those in it that cannot be streamed, if any."""
        if reason := layer._stream_refusal():
            return f"{self.name(layer)} cannot be streamed: {reason}."
        return next(filter(None, map(self.refusal, _inner_layers(layer))), None)

    def __enter__(self) -> Self:
        self._exit = contextlib.ExitStack()
        self._exit.enter_context(INTERCEPTOR(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()
        vars(self).clear()  # JAX's caches keep an interceptor as part of their keys, but must not keep its tracers.

    # Interceptors of one kind are equal, so that they share JAX's cached traces of functions that call no layer.

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


class Trace(NamedTuple):
    program: core.ClosedJaxpr
    result: PyTree
    """The shapes and dtypes of the model's results."""


def trace(
    fn: Callable[..., PyTree],
    x: jax.Array | jax.ShapeDtypeStruct,
    name: str,
    results: Sequence[jax.ShapeDtypeStruct] | None = None,
) -> Trace:
    """Traces `fn` on a clip shaped like `x`. Its layers give `results`, by default those of a whole clip."""

    def on_a_copy(x: jax.Array) -> Any:
        (copy,) = nnx.clone([fn], graph=True)
        nodes = [node for _, node in nnx.iter_graph([copy], graph=True)]
        variables = [(node, node.get_raw_value()) for node in nodes if isinstance(node, nnx.Variable)]
        with _TracingInterceptor(copy, name, results) as interceptor:
            for module in (node for node in nodes if isinstance(node, nnx.Module) and callable(node)):
                if not is_plain_layer(module):
                    object.__setattr__(module, "__class__", _scoped(type(module)))
            y = copy(x)
            if changed := [variable for variable, value in variables if variable.get_raw_value() is not value]:
                raise NotStreamable(
                    f"{interceptor.name(changed[0])} cannot be streamed: each call writes to it. Call model.eval() "
                    "first if it is for training, and use no nnx.jit, nnx.remat or nnx.scan inside the model."
                )
        return y

    with using(layout=Layout(), implementation="reference", remat=False):
        return Trace(*jax.make_jaxpr(on_a_copy, return_shape=True)(jax.ShapeDtypeStruct(x.shape, x.dtype)))


class _TracingInterceptor(Interceptor):
    def __init__(self, root: object, name: str, results: Sequence[jax.ShapeDtypeStruct] | None) -> None:
        super().__init__(root, name)
        self.results, self.calls = results, 0

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        index, self.calls = self.calls, self.calls + 1
        y = self.results[index] if self.results else _shape_of(lambda: feed(layer, x, None, Step())[0])
        about = {"name": self.name(layer), "refusal": self.refusal(layer), "opaque": layer._takes_anything}
        return placeholder.bind(x, index=index, shape=y.shape, dtype=y.dtype, **about)

    def on_images(self, inputs: PyTree, run: Callable[[], Activations]) -> Activations:
        def result(y: jax.ShapeDtypeStruct) -> jax.Array:
            return placeholder.bind(*jax.tree.leaves(inputs), index=None, shape=y.shape, dtype=y.dtype)

        return Activations(*jax.tree.map(result, _shape_of(lambda: run()[:2])))


def _shape_of(run: Callable[[], PyTree]) -> PyTree:
    with INTERCEPTOR(None):
        return jax.eval_shape(run)


@functools.lru_cache(maxsize=256)
def _scoped(cls: type) -> type:
    """Returns a subclass whose operations are traced in a scope with the module's name, for a refusal to quote.

    The source line would not do: for one of Flax's layers, it lies inside Flax and is the same for every instance.
    """

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if INTERCEPTOR.value is None:
            return cls.__call__(self, *args, **kwargs)
        with jax.named_scope(f"<{INTERCEPTOR.value.name(self)}>"):
            return cls.__call__(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


def fingerprint(program: core.ClosedJaxpr) -> int:
    """Returns a checksum of a trace's arithmetic that does not depend on the number of frames."""
    return zlib.crc32(" ".join(_arithmetic(program.jaxpr)).encode())


def _arithmetic(jaxpr: core.Jaxpr) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(eqn.params))
        if not inner and eqn.primitive.name not in _LAYOUT_ONLY:
            yield eqn.primitive.name
        yield from (str(np.asarray(x.val)) for x in eqn.invars if isinstance(x, core.Literal) and not np.ndim(x.val))
        for program in inner:
            yield from _arithmetic(program)


def describe(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else kind


def _inner_layers(module: nnx.Module) -> Iterator[Layer]:
    """Yields the layers held directly or in containers. A module with its own `__call__` is checked when called."""
    for child in vars(module).values():
        if is_plain_layer(child):
            yield child
        elif isinstance(child, nnx.Module) and not callable(child):
            yield from _inner_layers(child)
