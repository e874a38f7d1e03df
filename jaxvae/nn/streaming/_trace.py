"""Traces a model with stand-ins for its layers, which leaves the code between them to be read."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from jaxvae.nn._layer import LISTENER, Activations, Layer, NotStreamable, Step, feed, is_plain_layer
from jaxvae.nn.streaming._listener import Listener
from jaxvae.nn.streaming._rules import LAYOUT_ONLY
from jaxvae.parallel.mesh import Layout, using

stand_in = core.Primitive("layer")
"""A call of a layer: the `index`-th on a video, or with None one on images. It is only ever traced."""
stand_in.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


class Trace(NamedTuple):
    program: Any
    result: Any
    """A pytree of shapes and dtypes."""


def trace(fn: Callable[..., Any], x: Any, name: str, results: Sequence[Any] | None = None) -> Trace:
    """`fn` on a clip shaped like `x`. The `results` of its calls on videos are by default those of a whole clip."""

    def on_a_copy(x: jax.Array) -> Any:
        (copy,) = nnx.clone([fn], graph=True)
        nodes = [node for _, node in nnx.iter_graph([copy], graph=True)]
        variables = [(node, node.get_raw_value()) for node in nodes if isinstance(node, nnx.Variable)]
        with _Tracing(copy, name, results) as listener:
            for module in (node for node in nodes if isinstance(node, nnx.Module) and callable(node)):
                if not is_plain_layer(module):
                    object.__setattr__(module, "__class__", _scoped(type(module)))
            y = copy(x)
            if changed := [variable for variable, value in variables if variable.get_raw_value() is not value]:
                raise NotStreamable(
                    f"{listener.name(changed[0])} cannot be streamed: each call writes to it. Call model.eval() first "
                    "if it is for training, and use no nnx.jit, nnx.remat or nnx.scan inside the model."
                )
        return y

    with using(layout=Layout(), implementation="reference", remat=False):
        return Trace(*jax.make_jaxpr(on_a_copy, return_shape=True)(jax.ShapeDtypeStruct(x.shape, x.dtype)))


class _Tracing(Listener):
    def __init__(self, root: Any, name: str, results: Sequence[Any] | None) -> None:
        super().__init__(root, name)
        self.results, self.calls = results, 0

    def on_video(self, layer: Layer, x: jax.Array) -> jax.Array:
        index, self.calls = self.calls, self.calls + 1
        y = self.results[index] if self.results else _shape_of(lambda: feed(layer, x, None, Step())[0])
        about = {"name": self.name(layer), "refusal": self.refusal(layer), "opaque": layer._takes_anything}
        return stand_in.bind(x, index=index, shape=y.shape, dtype=y.dtype, **about)

    def on_images(self, inputs: Any, run: Callable[[], Activations]) -> Activations:
        def result(y: Any) -> jax.Array:
            return stand_in.bind(*jax.tree.leaves(inputs), index=None, shape=y.shape, dtype=y.dtype)

        return Activations(*jax.tree.map(result, _shape_of(lambda: run()[:2])))


def _shape_of(run: Callable[[], Any]) -> Any:
    with LISTENER(None):
        return jax.eval_shape(run)


@functools.lru_cache(maxsize=256)
def _scoped(cls: type) -> type:
    """A subclass whose operations are traced in a scope with the module's name, for a refusal to quote."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if LISTENER.value is None:
            return cls.__call__(self, *args, **kwargs)
        with jax.named_scope(f"<{LISTENER.value.name(self)}>"):
            return cls.__call__(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


def fingerprint(program: Any) -> int:
    """Of a trace's arithmetic, whatever the number of frames."""
    return zlib.crc32(" ".join(_arithmetic(program.jaxpr)).encode())


def _arithmetic(jaxpr: Any) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(eqn.params))
        if not inner and eqn.primitive.name not in LAYOUT_ONLY:
            yield eqn.primitive.name
        yield from (str(np.asarray(x.val)) for x in eqn.invars if isinstance(x, core.Literal) and not np.ndim(x.val))
        for program in inner:
            yield from _arithmetic(program)
